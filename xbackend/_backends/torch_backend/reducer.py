"""DistributedDataParallel, for steps that may leave out any parameter or have no data at all."""

import operator
import pickle
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import nn

from xbackend._backends.torch_backend import arrays, distributed, loaders
from xbackend._backends.torch_backend.arrivals import Arrivals
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.protocols.training import UPDATE
from xbackend.errors import ArgumentError

_BUCKET = operator.attrgetter("grad._base")


class _NoGradient(torch.autograd.Function):
    """Reaches parameters in backward, and gives them nothing."""

    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        context.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * context.count


class _Parameters(nn.Module):
    """What DDP wraps: the trained parameters alone, so it syncs no buffer and renames nothing."""

    def __init__(self, trained: Sequence[nn.Parameter], sparse: Sequence[nn.Module]) -> None:
        super().__init__()
        # DDP learns of a sparse gradient from the first layer that holds the parameter.
        self.sparse = nn.ModuleList(sparse)
        self.trained = nn.ParameterList(trained)

    def forward(self) -> None:
        """DDP needs a forward pass to expect a backward pass. The real one runs outside it."""


class _Mailbox:
    """A parameter whose gradient carries a short message from each rank.

    A rank fills its own row and leaves the others 0, so DDP's all-reduce gathers them. That saves
    a round trip a step, which on a small model is a tenth of the step.
    """

    _WORDS = 1024  # Each has 16 bits, which survive DDP's division in float32.
    _TOO_LONG = 0xFFFF

    def __init__(self, communicator: Communicator, device: torch.device) -> None:
        self._rank, self._shape = communicator.rank, (communicator.size, 1 + self._WORDS)
        self.parameter = nn.Parameter(torch.zeros(self._shape, dtype=torch.float32, device=device))
        self._device = arrays.device_of(self.parameter)

    def gradient(self, message: bytes) -> torch.Tensor:
        words = np.frombuffer(message + b"\0" * (len(message) % 2), "<u2")
        rows = np.zeros(self._shape, np.float32)
        if len(words) > self._WORDS:
            rows[self._rank, 0] = self._TOO_LONG
        else:
            rows[self._rank, 0], rows[self._rank, 1 : 1 + len(words)] = len(message), words
        self.parameter.grad = None
        return loaders.upload(torch.from_numpy(rows), self._device)

    def messages(self, gradient: HostArray) -> list[bytes]:
        """None at all if one was too long."""
        rows = (gradient.reshape(self._shape) * self._shape[0] + 0.5).astype("<u2")
        lengths = rows[:, 0].tolist()
        if self._TOO_LONG in lengths:
            return []
        return [row.tobytes()[2 : 2 + length] for row, length in zip(rows, lengths, strict=True)]


class Reducer:
    """Averages the gradients of `trained` over the ranks, overlapped with the last backward.

    DDP waits for every parameter. After the real backward, a second one reaches the mailbox and
    the parameters that the first did not, so find_unused_parameters is not needed.
    """

    def __init__(
        self, model: nn.Module, trained: Mapping[str, nn.Parameter], communicator: Communicator
    ) -> None:
        self._trained, self._communicator = list(trained.values()), communicator
        self._sparse = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and layer.sparse
            and layer.weight.requires_grad
        ]
        if any(layer.weight.is_cuda for layer in self._sparse):
            raise ArgumentError(
                "NCCL cannot sum the sparse gradient of an embedding. Make it with sparse=False."
            )
        self._names, self._arrivals = list(trained), Arrivals(self._trained)
        self._mailbox = _Mailbox(communicator, self._trained[0].device)
        self._missed: list[int] | None = None  # It is None until the last backward pass.
        # This has a bit for each parameter that got no gradient in any pass of the step.
        self.unused = 0
        self._buckets: list[torch.Tensor] = []
        with communicator.waiting(UPDATE, final=False):
            self._ddp = nn.parallel.DistributedDataParallel(
                _Parameters([self._mailbox.parameter, *self._trained], self._sparse),
                process_group=distributed.watched_group(),
                gradient_as_bucket_view=True,
                init_sync=False,  # The Updater knows which rank's weights to follow.
            )

    def covers(self, trained: Sequence[nn.Parameter]) -> bool:
        return list(map(id, trained)) == list(map(id, self._trained))

    def close(self) -> None:
        self._arrivals.close()

    def visible_to_the_compiler(self) -> AbstractContextManager[None]:
        """`torch.compile` then splits its graph at the buckets, so that they overlap with it."""
        return self._ddp._inside_ddp_forward()

    def start_step(self) -> None:
        """Before its second step, DDP broadcasts the final order of its buckets.

        It moves any gradients into them, where `Arrivals` could not tell one from another, so this
        must come while there are none.
        """
        if not self._ddp._has_rebuilt_buckets:
            waiting = self._communicator.waiting(UPDATE, final=False)
            with waiting, torch.enable_grad(), self._ddp.no_sync():
                self._ddp()

    def backward(self, roots: Sequence[torch.Tensor], seeds: Sequence[Any]) -> None:
        """The step's last backward pass, which reduces the gradients. Others only accumulate."""
        with torch.enable_grad():
            self._ddp()
        # DDP needs a sparse gradient even where there is none.
        empty = {id(each.weight): each.weight for each in self._sparse if each.weight.grad is None}
        for weight in empty.values():
            weight.grad = _empty_rows(weight)
        self._arrivals.before_backward()
        if roots:
            self._run_backward(roots, seeds)
        unchanged, self._missed = self._arrivals.after_backward(roots)
        self.unused = sum(
            1 << index
            for index in unchanged
            if self._trained[index].grad is None or id(self._trained[index]) in empty
        )

    def _run_backward(self, roots: Sequence[torch.Tensor], seeds: Sequence[Any]) -> None:
        try:
            torch.autograd.backward(roots, seeds)
        except RuntimeError:
            self._check_layouts()
            raise

    def _check_layouts(self) -> None:
        sparse = {id(layer.weight) for layer in self._sparse}
        for name, parameter in zip(self._names, self._trained, strict=True):
            if parameter.grad is not None and parameter.grad.is_sparse != (id(parameter) in sparse):
                raise ArgumentError(
                    f"The gradient of {name} is {'dense' if id(parameter) in sparse else 'sparse'}"
                    ", and the ranks can sum a sparse one only for an Embedding(sparse=True) whose "
                    "weight nothing else uses. Use sparse=False."
                )

    def end_backward(self) -> None:
        """A rank whose last share was skipped, or that had none, still takes part."""
        if self._missed is None:
            self.backward([], [])

    def finish(self, report: Any) -> None:
        """Send the rest of the gradients, and the report with them."""
        roots, seeds = [self._mailbox.parameter], [self._mailbox.gradient(pickle.dumps(report))]
        if self._missed:
            with torch.enable_grad():
                roots.append(_NoGradient.apply(*(self._trained[at] for at in self._missed)))
            seeds.append(None)
        self._missed = None
        self._run_backward(roots, seeds)

    def buckets(self) -> list[torch.Tensor]:
        """After `finish`: flat tensors that hold every gradient, or none while that is not so.

        DDP lays them out for good in its second step.
        """
        if not self._buckets and self._ddp._has_rebuilt_buckets and not self._sparse:
            bases = {id(each): each for each in map(_BUCKET, self._trained)}
            self._buckets = [] if id(None) in bases else list(bases.values())
        return self._buckets

    def receive(self, tensors: list[torch.Tensor]) -> tuple[list[Any], list[float]]:
        """The reports, unless one was too long, and the numbers in `tensors`, with one wait."""
        letters = self._mailbox.parameter.grad.flatten()
        fetched = arrays.to_numpy(torch.cat([letters, *map(torch.flatten, tensors)]))
        messages = self._mailbox.messages(fetched[: len(letters)])
        return list(map(pickle.loads, messages)), fetched[len(letters) :].tolist()


def _empty_rows(weight: torch.Tensor) -> torch.Tensor:
    rows = torch.empty(1, 0, dtype=torch.long, device=weight.device)
    values = weight.new_empty(0, weight.shape[1])
    return torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=True)
