"""DistributedDataParallel, for passes that may leave out any parameter or have no data at all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn


class _NoGradient(torch.autograd.Function):
    """Reaches parameters in backward, and gives them nothing."""

    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        context.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * context.count


class _LossModule(nn.Module):
    """What DDP wraps: the trained parameters alone, so it syncs no buffer and renames nothing."""

    def __init__(self, trained: Sequence[nn.Parameter], sparse: Sequence[nn.Module]) -> None:
        super().__init__()
        # DDP learns of a sparse gradient from the first layer that holds the parameter.
        self.sparse = nn.ModuleList(sparse)
        self.trained = nn.ParameterList(trained)

    def forward(self, loss: Callable[[], Any]) -> Any:
        return loss()


class Reduction:
    """Averages the gradients of `trained` over the ranks, overlapped with the last backward.

    DDP waits for every parameter. After the real backward, a second one reaches those that the
    first did not, which needs neither find_unused_parameters nor its collective.
    """

    def __init__(
        self, model: nn.Module, trained: Sequence[nn.Parameter], waiting: Callable[[bool], None]
    ) -> None:
        self._trained, self._waiting = list(trained), waiting
        self._sparse = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and layer.sparse
            and layer.weight.requires_grad
        ]
        self._pending: set[int] = set()
        self.used: set[int] = set()
        # Hooks on the graph's nodes leave nothing on the user's parameters.
        self._nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in trained]
        self._hooks = [
            node.register_prehook(
                functools.partial(_note, index, self._pending, self.used, waiting)
            )
            for index, node in enumerate(self._nodes)
        ]
        waiting(True)
        self._ddp = nn.parallel.DistributedDataParallel(
            _LossModule(trained, self._sparse), gradient_as_bucket_view=True
        )
        waiting(False)

    def covers(self, trained: Sequence[nn.Parameter]) -> bool:
        return list(map(id, trained)) == list(map(id, self._trained))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def finish(self, loss: Callable[[], Any], backward: Callable[[Any], None]) -> None:
        """Run a step's last pass. Earlier passes go around DDP, and only accumulate."""

        def local_loss() -> Any:
            self._waiting(False)
            return loss()

        self._waiting(True)  # DDP's second forward broadcasts its final buckets
        result = self._ddp(local_loss)
        for layer in self._sparse:
            if layer.weight.grad is None:
                layer.weight.grad = _empty_rows(layer.weight)
        self._pending.update(range(len(self._trained)))
        backward(result)
        if self._pending:
            _NoGradient.apply(*(self._trained[index] for index in self._pending)).backward()


def _note(
    index: int,
    pending: set[int],
    used: set[int],
    waiting: Callable[[bool], None],
    gradients: tuple[torch.Tensor | None],
) -> None:
    """A function, not a method: the node must hold nothing that holds the node."""
    if gradients[0] is not None:
        used.add(index)
    if index in pending:
        pending.remove(index)
        if not pending:
            waiting(True)


def _empty_rows(weight: torch.Tensor) -> torch.Tensor:
    rows = torch.empty(1, 0, dtype=torch.long, device=weight.device)
    values = weight.new_empty(0, weight.shape[1])
    return torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=True)
