"""The norm and the scaling of many gradients, in few calls."""

import operator
from collections.abc import Iterable

import torch
from torch import nn
from torch._utils import _flatten_dense_tensors

# Mapping these over the tensors is several times quicker than a comprehension.
_GRAD, _DTYPE, _IS_SPARSE = map(operator.attrgetter, ("grad", "dtype", "is_sparse"))
_SMALL, _LARGE = 2**10, 2**18


def of(parameters: Iterable[nn.Parameter]) -> list[torch.Tensor]:
    return [each for each in map(_GRAD, parameters) if each is not None]


def scale(gradients: list[torch.Tensor], factor: float) -> None:
    if factor != 1 and gradients:
        torch._foreach_mul_(gradients, factor)


def _regrouped_for_a_cpu(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor costs a call there, so the small ones are joined.

    The norm of a very large one is taken in parts, which round less.
    """
    sizes = list(map(torch.Tensor.numel, gradients))
    if max(sizes) <= _SMALL:
        return [_flatten_dense_tensors(gradients)]
    small: list[torch.Tensor] = []
    parts: list[torch.Tensor] = []
    for gradient, size in zip(gradients, sizes, strict=True):
        if size <= _SMALL:
            small.append(gradient)
        else:
            parts += [gradient] if size <= _LARGE else gradient.flatten().split(_LARGE)
    return [*parts, _flatten_dense_tensors(small)] if small else parts


def norms(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Vectors on the gradients' device, which together have the norm of the gradients."""
    if any(map(_IS_SPARSE, gradients)):
        gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    dtypes, vectors = set(map(_DTYPE, gradients)), []
    for dtype in sorted(dtypes, key=str):
        group = gradients if len(dtypes) == 1 else [g for g in gradients if g.dtype == dtype]
        parts = _regrouped_for_a_cpu(group) if group[0].is_cpu else group
        wide = torch.promote_types(dtype, torch.float32)
        vectors.append(torch.stack(torch._foreach_norm(parts, 2, dtype=wide)))
    return vectors
