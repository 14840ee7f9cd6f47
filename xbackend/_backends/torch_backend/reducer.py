"""DistributedDataParallel, for steps that may leave out any parameter or have no data at all."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from xbackend._backends.torch_backend import distributed
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.protocols.training import UPDATE
from xbackend.errors import ArgumentError


class NoGradient(torch.autograd.Function):
    """Reaches tensors in backward, and gives them nothing."""

    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
        context.count = len(tensors)
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * context.count


def _mark_ready(parameters: Sequence[nn.Parameter]) -> None:
    """Tell DDP that their gradients are final. The program's hooks, which get None, are muted."""
    hooks = [(live, {**live}) for each in parameters if (live := each._backward_hooks)]
    for each, _ in hooks:
        each.clear()
    try:
        with torch.enable_grad():
            NoGradient.apply(*parameters).backward()
    finally:
        for each, before in hooks:
            each.update(before)


class _Parameters(nn.Module):
    """What DDP wraps: the trained parameters alone, so it syncs no buffer and renames nothing."""

    def __init__(self, trained: Sequence[nn.Parameter], sparse: Sequence[nn.Module]) -> None:
        super().__init__()
        # DDP learns of a sparse gradient from the first layer that holds the parameter.
        self.sparse = nn.ModuleList(sparse)
        self.trained = nn.ParameterList(trained)

    def forward(self, function: Callable[[], None]) -> None:
        function()


def sparse_layers(layers: Collection[nn.Module]) -> list[nn.Module]:
    kinds = nn.Embedding | nn.EmbeddingBag
    return [x for x in layers if isinstance(x, kinds) and x.sparse and x.weight.requires_grad]


class Reducer:
    """Averages the gradients of `trained` over the ranks, overlapped with the last backward.

    DDP waits for every parameter, so `finish` marks those that the pass did not reach. Its own
    find_unused_parameters cannot see into a reentrant checkpoint.
    """

    def __init__(
        self,
        layers: Collection[nn.Module],
        trained: Mapping[str, nn.Parameter],
        communicator: Communicator,
    ) -> None:
        self._trained, self._communicator = trained, communicator
        sparse, parameters = sparse_layers(layers), list(trained.values())
        self._sparse = {id(layer.weight): layer.weight for layer in sparse}
        if any(each.is_cuda for each in self._sparse.values()):
            raise ArgumentError(
                "NCCL cannot sum the sparse gradient of an embedding. Make it with sparse=False."
            )
        # No pass reaches this one, so DDP blocks in `finish` alone, where the watchdog keeps time.
        self._gate = nn.Parameter(parameters[0].new_zeros(1))
        with communicator.waiting(UPDATE):
            self._ddp = nn.parallel.DistributedDataParallel(
                _Parameters([self._gate, *parameters], sparse),
                process_group=distributed.watched_group(),
                gradient_as_bucket_view=True,
                init_sync=False,  # The Updater has made the weights equal.
            )
            # DDP lays out its buckets in the order of its first backward pass, and a sum rounds
            # by its place in them. This pass has one order, so a resumed run has the same bits.
            self.forward(lambda: None, is_last=True)
            for parameter in [*reversed(parameters), self._gate]:
                _mark_ready([parameter])
            self.forward(lambda: None, is_last=False)
        for parameter in parameters:
            parameter.grad = None

    def forward(self, function: Callable[[], None], *, is_last: bool) -> None:
        """Run a forward pass. The backward pass after the last one reduces, and others only add."""
        with torch.enable_grad(), contextlib.nullcontext() if is_last else self._ddp.no_sync():
            self._ddp(function)
        for weight in self._sparse.values() if is_last else ():
            if weight.grad is None:  # DDP needs a sparse gradient even where there is none.
                weight.grad = _no_rows(weight)

    def finish(self, missed: Sequence[nn.Parameter]) -> None:
        with self._communicator.waiting(UPDATE, final=False), self.explaining():
            _mark_ready([*missed, self._gate])

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """DDP's own error for a gradient of the wrong layout names no parameter."""
        try:
            yield
        except RuntimeError as error:
            for name, each in self._trained.items():
                if each.grad is not None and each.grad.is_sparse != (id(each) in self._sparse):
                    raise ArgumentError(
                        f"The gradient of {name} is {'sparse' if each.grad.is_sparse else 'dense'}"
                        ", and the ranks can sum a sparse one only for an Embedding(sparse=True) "
                        "whose weight nothing else uses. Use sparse=False."
                    ) from error
            raise


def _no_rows(weight: torch.Tensor) -> torch.Tensor:
    rows = torch.empty(1, 0, dtype=torch.long, device=weight.device)
    values = weight.new_empty(0, weight.shape[1])
    return torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=True)
