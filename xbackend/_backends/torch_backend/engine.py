"""The `Engine` protocol for PyTorch: one replica in each process."""

import contextlib
import itertools
import math
import sys
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from xbackend._backends.torch_backend import arrays, gradients, models, multi_tensor
from xbackend._backends.torch_backend.gradients import version_of
from xbackend._backends.torch_backend.inventory import Inventory
from xbackend._backends.torch_backend.reducer import Reducer
from xbackend._core.devices import Device
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.protocols.training import UPDATE, Report
from xbackend.errors import ArgumentError

_NOTHING = contextlib.nullcontext()


def _without_parallel_wrappers(model: nn.Module) -> nn.Module:
    """The engine does their work. `torch.compile` stays, unless one of them is inside it."""
    while isinstance(model, models.PARALLEL_WRAPPERS):
        model = model.module
    if isinstance(getattr(model, "_orig_mod", None), models.PARALLEL_WRAPPERS):
        warnings.warn(
            "The Updater does the work of the parallel wrapper inside torch.compile, so the model "
            "runs uncompiled. Compile the bare model instead.",
            stacklevel=4,
        )
        return models.unwrap(model)
    return model


def _refuse_sharded(model: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    if any(isinstance(layer, kinds) for layer in model.modules()):
        raise ArgumentError(
            "The model is sharded with FSDP (fully_shard), which combines the gradients by itself, "
            "and the Updater keeps a whole model on each device. Pass the model unsharded, with a "
            "ZeroRedundancyOptimizer if memory is short; or use ctc_loss in a loop of your own."
        )


def _seed(like: torch.Tensor, factor: Any) -> torch.Tensor | None:
    if isinstance(factor, torch.Tensor):
        return factor.to(like).reshape(like.shape)
    return None if factor == 1 else torch.full_like(like, factor)  # Autograd supplies the 1.


class TorchEngine:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        devices: Sequence[Device],
        precision: str,
        communicator: Communicator,
    ) -> None:
        (device,) = devices
        _refuse_sharded(model)
        if precision == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
            raise ArgumentError(f"{device} has no bfloat16. Use precision='float16' or 'float32'.")
        moves = any(arrays.device_of(each) != device for each in model.parameters())
        models.move(models.unwrap(model), device)
        for optimizer in optimizers:
            if moves and optimizer.state:
                # Loading sends the optimizer's state to the device of its parameters.
                optimizer.load_state_dict(optimizer.state_dict())
        self._model = _without_parallel_wrappers(model)
        self.replicas = [models.unwrap(model)]
        self._device_type, self._precision = device.type, precision
        self._communicator = communicator
        self._inventory = Inventory(self.replicas[0])
        self._reducer: Reducer | None = None
        self._prepared_for: tuple[object, object] = None, None
        self._is_evaluating = False

    @property
    def trained(self) -> Mapping[str, nn.Parameter]:
        return self._inventory.trained

    def refresh(self) -> None:
        if not self._inventory.is_current():
            self._inventory = Inventory(self.replicas[0])

    def buffers(self, replica: int) -> dict[str, Any]:
        return self._inventory.buffers()

    def write_buffers(self, replica: int, values: Mapping[str, Any]) -> None:
        self._inventory.write_buffers(values)

    def buffer_owner(self, replica: int, name: str) -> nn.Module:
        return self._inventory.owner(name)

    def normalization_buffers(self) -> set[str]:
        return self._inventory.normalization_buffers()

    def _shared_buffers(self, ignored: Collection[str]) -> list[Any]:
        return [each for name, each in self.buffers(0).items() if name not in ignored]

    def stamp(self, ignored: Collection[str]) -> object:
        parameters = self._inventory.parameters
        return (
            list(map(version_of, parameters)),
            list(map(torch.Tensor.data_ptr, parameters)),
            multi_tensor.versions(self._shared_buffers(ignored)),
        )

    def edits(self, stamp: object, ignored: Collection[str]) -> list[Any]:
        return [False, 0] if self.stamp(ignored) == stamp else [True, self.digest(ignored)]

    def digest(self, ignored: Collection[str]) -> int:
        buffers = self._shared_buffers(ignored)
        tensors = [each for each in (*self._inventory.parameters, *buffers) if each is not None]
        # Integer sums of the bits do not depend on the order of addition.
        sums = [
            bits.view(torch.int16 if len(bits) % 2 == 0 else torch.uint8).sum()
            for bits in map(multi_tensor.as_bytes, tensors)
        ]
        return zlib.crc32(repr(multi_tensor.fetch(sums)).encode())

    def needs_reducer(self) -> bool:
        return self._communicator.size > 1

    def _prepare(self, stepped: Collection[int]) -> None:
        trained = list(self.trained.values())
        self._stepped = [each for each in trained if id(each) in stepped]
        self._not_stepped = [each for each in trained if id(each) not in stepped]
        self._stepped_norm = gradients.Norm(self._stepped)
        if self._reducer is not None and not self._reducer.covers(trained):
            self.abandon()
        if self._reducer is None and trained and self.needs_reducer():
            self._reducer = Reducer(self.replicas[0], self.trained, self._communicator)
        self._prepared_for = self._inventory, stepped

    def clear_gradients(self, stepped: Collection[int]) -> None:
        if self._prepared_for[0] is not self._inventory or self._prepared_for[1] is not stepped:
            self._prepare(stepped)
        for parameter in self._inventory.parameters:
            parameter.grad = None
        self._after_backward: list[int] = []
        if self._reducer is not None:
            self._reducer.start_step()
            self._versions = list(map(version_of, self.trained.values()))

    def running(self, replica: int) -> contextlib.AbstractContextManager[nn.Module]:
        is_plain = self._precision == "float32" and self._reducer is None
        if is_plain and torch.is_grad_enabled() != self._is_evaluating:
            return contextlib.nullcontext(self._model)
        return self._with_modes()

    @contextlib.contextmanager
    def _with_modes(self) -> Iterator[nn.Module]:
        autocast: contextlib.AbstractContextManager[Any] = _NOTHING
        if self._precision != "float32":
            autocast = torch.autocast(self._device_type, getattr(torch, self._precision))
        reducer = None if self._is_evaluating else self._reducer
        with (
            torch.set_grad_enabled(not self._is_evaluating),
            autocast,
            reducer.visible_to_the_compiler() if reducer else _NOTHING,
        ):
            yield self._model

    def _gradient_stamp(self) -> list[int]:
        return list(map(version_of, gradients.of(self.trained.values())))

    def has_stray_gradient(self, replica: int) -> bool:
        return self._gradient_stamp() != self._after_backward

    def backward(
        self, replica: int, terms: Sequence[tuple[torch.Tensor, Any]], *, last: bool
    ) -> None:
        roots, seeds = [], []
        for term, factor in terms:
            if term.requires_grad:
                roots.append(term)
                seeds.append(_seed(term, factor))
        if last and self._reducer is not None:
            self._reducer.backward(roots, seeds)
        elif roots:
            torch.autograd.backward(roots, seeds)
        if not last:
            self._after_backward = self._gradient_stamp()

    def end_backward(self) -> None:
        """With no other rank to wait for, the norm can be fetched together with the losses."""
        if self._reducer is None:
            self._norms, self._gradient_count = self._stepped_norm.parts()
        else:
            self._reducer.end_backward()
            self._norms = []

    def fetch(self, values: Sequence[Any]) -> list[list[float]]:
        fetched = multi_tensor.fetch([*values, *self._norms])
        self._norm = math.hypot(*itertools.chain(*fetched[len(values) :]))
        return fetched[: len(values)]

    def unused(self) -> int:
        if self._reducer is not None:
            return self._reducer.unused
        if self._gradient_count == len(self.trained):
            return 0
        return sum(1 << at for at, each in enumerate(self.trained.values()) if each.grad is None)

    def exchange(self, report: Report) -> tuple[list[Report], float]:
        if self._reducer is None:
            return self._communicator.gather(report, UPDATE), self._norm
        self._warn_of_writes()
        with self._communicator.waiting(UPDATE):
            self._reducer.finish(report)
            # The buckets' norm would be quicker, but their layout changes after the first step,
            # so a resumed run would round it differently.
            reports, norms = self._reducer.receive(self._stepped_norm.parts()[0])
        # DDP has divided the sum by the number of ranks.
        norm = math.hypot(*norms) * self._communicator.size
        return reports or self._communicator.gather(report, UPDATE), norm

    def _warn_of_writes(self) -> None:
        versions = list(map(version_of, self.trained.values()))
        if versions == self._versions:
            return
        for name, now, before in zip(self.trained, versions, self._versions, strict=True):
            if now != before:
                warnings.warn(
                    f"The model writes to its parameter {name} as it runs, as max_norm does. If "
                    "that depends on the data, the replicas drift apart: write between steps.",
                    stacklevel=1,
                )

    def finish_gradients(self, unused: int, factor: float, clip: float) -> None:
        factor *= self._communicator.size
        if factor * clip != 1:
            # The buckets are fewer than their views.
            buckets = self._reducer.buckets() if self._reducer and not self._not_stepped else []
            gradients.scale(buckets or gradients.of(self._stepped), factor * clip)
        if self._not_stepped:
            gradients.scale(gradients.of(self._not_stepped), factor)
        if unused:
            for index, parameter in enumerate(self.trained.values()):
                if unused >> index & 1:
                    parameter.grad = None

    def abandon(self) -> None:
        """DDP cannot start a step while one is unfinished, so the next step makes a new one."""
        if self._reducer is not None:
            self._reducer.close()
        self._reducer, self._prepared_for = None, (None, None)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(layer, layer.training) for layer in self._model.modules()]
        self._model.eval()
        self._is_evaluating = True
        try:
            with torch.no_grad():
                yield
        finally:
            self._is_evaluating = False
            self._model.train(modes[0][1])  # layers may override it
            for layer, training in modes:
                layer.training = training
