"""The norm and the scaling of many gradients, in few calls."""

import operator
from collections.abc import Iterable, Sequence

import torch
from torch import nn

# Mapping these over the tensors is several times quicker than a comprehension.
gradient_of, version_of = operator.attrgetter("grad"), operator.attrgetter("_version")
_SMALL, _LARGE = 2**12, 2**18
_FEW = 4  # Up to this many numbers are quicker to read one by one than to stack.


def of(parameters: Iterable[nn.Parameter]) -> list[torch.Tensor]:
    return [each for each in map(gradient_of, parameters) if each is not None]


def scale(gradients: list[torch.Tensor], factor: float) -> None:
    if factor != 1 and gradients:
        torch._foreach_mul_(gradients, factor)


class Norm:
    """Takes the norm of the gradients of `parameters`, in an order that only they decide.

    On a CPU each tensor costs a call, so the small ones that can be joined are. The norm of a very
    large one is taken in parts there, which round less.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        alike: dict[object, list[nn.Parameter]] = {}
        self._others: list[nn.Parameter] = []
        for each in parameters:
            if each.is_cpu and each.ndim and each.numel() <= _SMALL:
                alike.setdefault((each.dtype, each.shape[1:]), []).append(each)
            else:
                self._others.append(each)
        self._alike = list(alike.values())

    def parts(self) -> tuple[list[torch.Tensor], int]:
        """Small tensors on the device that together have that norm, and the gradient count."""
        gradients = of(self._others)
        count = len(gradients)
        for parameters in self._alike:
            small = of(parameters)
            count += len(small)
            try:
                gradients += [torch.cat(small)] if len(small) > 1 else small
            except RuntimeError:  # One of them is sparse, or its `data` has a new shape.
                gradients += small
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for each in gradients:
            dense = each.coalesce().values() if each.is_sparse else each
            parts = by_dtype.setdefault(dense.dtype, [])
            if dense.is_cpu and dense.numel() > _LARGE:
                parts += dense.flatten().split(_LARGE)
            else:
                parts.append(dense)
        norms: list[torch.Tensor] = []
        for dtype, parts in by_dtype.items():
            wide = None if dtype is torch.float32 else torch.promote_types(dtype, torch.float32)
            own = torch._foreach_norm(parts, 2, dtype=wide)
            norms += own if len(own) <= _FEW else [torch.stack(own)]
        return norms, count
