"""The gradient of a step with `shares`, added in their order. DDP's all-reduce has its own."""

from collections.abc import Collection, Mapping

import torch
from torch import nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from xbackend._backends.torch_backend.reducer import sparse_layers
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.protocols.training import UPDATE
from xbackend._distributed.total import Total


class ShareSum:
    """`used` has the `id` of each parameter that has got a gradient in this process."""

    def __init__(
        self,
        layers: Collection[nn.Module],
        trained: Mapping[str, nn.Parameter],
        communicator: Communicator,
    ) -> None:
        by_dtype: dict[torch.dtype, list[nn.Parameter]] = {}
        for parameter in trained.values():
            by_dtype.setdefault(parameter.dtype, []).append(parameter)
        self._groups = [(x, Total(communicator, UPDATE, in_order=True)) for x in by_dtype.values()]
        self._sparse = {id(layer.weight) for layer in sparse_layers(layers)}
        self._ranks = communicator.size
        self.used: set[int] = set()

    @torch.no_grad()
    def collect(self) -> None:
        """Take a share's whole gradient. Autograd may have added to it in several parts."""
        for parameters, total in self._groups:
            total.add(self._taken(parameters))

    def _taken(self, parameters: list[nn.Parameter]) -> torch.Tensor:
        pieces = []
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                pieces.append(torch.zeros_like(parameter))
            else:
                pieces.append(gradient.to_dense() if gradient.is_sparse else gradient)
                parameter.grad = None
                self.used.add(id(parameter))
        # With this padding, the exchange needs no copy of the whole.
        padding = pieces[0].new_zeros(-sum(map(torch.Tensor.numel, pieces)) % self._ranks)
        return _flatten_dense_tensors([*pieces, padding])

    @torch.no_grad()
    def finish(self) -> None:
        for parameters, total in self._groups:
            pieces = _unflatten_dense_tensors(total.result(), parameters)
            for parameter, piece in zip(parameters, pieces, strict=True):
                if id(parameter) in self._sparse:
                    piece = piece.to_sparse(1)
                elif piece.stride() != parameter.stride():  # Fused optimizers need them equal.
                    piece = torch.empty_like(parameter).copy_(piece.view(parameter.shape))
                parameter.grad = piece
