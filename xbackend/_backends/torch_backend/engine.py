"""The `Engines` protocol for PyTorch: one replica in each process."""

import contextlib
import functools
import math
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from xbackend._backends.torch_backend import arrays, models
from xbackend._backends.torch_backend.group import TorchGroup
from xbackend._backends.torch_backend.parallel import Reduction
from xbackend._core.devices import Device
from xbackend._core.training_protocols import Compose, Forward, Pass
from xbackend.errors import ArgumentError

_LAZY = nn.parameter.UninitializedTensorMixin
_HALF = (torch.float16, torch.bfloat16)


def detach(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def copy_of(value: torch.Tensor) -> torch.Tensor:
    return value.detach().clone()


def differ(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    if all(before.is_cpu for before, _ in pairs):
        return [not torch.equal(before, after) for before, after in pairs]
    return torch.stack([(before != after).any() for before, after in pairs]).tolist()  # one wait


def _without_parallel_wrappers(model: nn.Module) -> nn.Module:
    """The engine does their work. `torch.compile` stays, unless one of them is inside it."""
    while isinstance(model, models.PARALLEL_WRAPPERS):
        model = model.module
    if isinstance(getattr(model, "_orig_mod", None), models.PARALLEL_WRAPPERS):
        warnings.warn(
            "The Updater does the work of the parallel wrapper inside torch.compile, so the model "
            "runs uncompiled. Compile the bare model instead.",
            stacklevel=5,
        )
        return models.unwrap(model)
    return model


def _backward(result: tuple[torch.Tensor, float] | None) -> None:
    if result is not None and result[0].requires_grad:
        loss, factor = result
        loss.backward(torch.ones_like(loss) * factor)


def _norm_operand(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return values.float() if values.dtype in _HALF else values


class TorchEngine:
    def __init__(
        self,
        model: nn.Module,
        device: Device,
        precision: str,
        size: int,
        waiting: Callable[[bool], None],
    ) -> None:
        self._model = _without_parallel_wrappers(model)
        self.replicas = [models.unwrap(model)]
        self._device_type, self._precision = device.type, precision
        self._size, self._waiting = size, waiting
        self._reduction: Reduction | None = None
        self._gradients: list[torch.Tensor] = []
        self.refresh()

    def refresh(self) -> None:
        """There is no other replica. Walk the model, once a step, in case it has changed."""
        self._layers = list(self.replicas[0].named_modules())
        first_names: dict[int, tuple[str, nn.Parameter]] = {}
        for prefix, layer in self._layers:
            for name, each in layer._parameters.items():
                if each is not None and not isinstance(each, _LAZY):
                    first_names.setdefault(id(each), (f"{prefix}.{name}".lstrip("."), each))
        self._parameters = dict(first_names.values())
        self.may_have_buffers = any(layer._buffers for _, layer in self._layers)
        self.trained = {name: each for name, each in self._parameters.items() if each.requires_grad}

    def _tensors(self) -> list[torch.Tensor]:
        buffers = [
            each
            for _, layer in self._layers
            for name, each in layer._buffers.items()
            if not (each is None or isinstance(each, _LAZY))
            and name not in layer._non_persistent_buffers_set
        ]
        return [*self._parameters.values(), *buffers]

    def stamp(self) -> object:
        return [(each.data_ptr(), each._version) for each in self._tensors()]

    def digest(self) -> int:
        # Integer sums of the bits do not depend on the order of addition.
        bits = (each.detach().contiguous().view(-1).view(torch.uint8) for each in self._tensors())
        sums = [
            each.view(torch.int16 if len(each) % 2 == 0 else torch.uint8).sum() for each in bits
        ]
        return zlib.crc32(arrays.to_numpy(torch.stack(sums)).tobytes())

    def _call(self, forward: Forward) -> Any:
        if self._precision == "float32":
            return forward(self._model)
        with torch.autocast(self._device_type, getattr(torch, self._precision)):
            return forward(self._model)

    def gradients(self, passes: Sequence[Pass], compose: Compose) -> list[bytes] | None:
        self._gradients = []
        for parameter in self._parameters.values():
            parameter.grad = None
        losses = [functools.partial(self._call, forward) for _, forward in passes]
        with torch.enable_grad():
            if self._size > 1 and self.trained:
                return self._reduced(losses, compose)
            for loss in losses:
                _backward(loss())
        compose([name for name, parameter in self.trained.items() if parameter.grad is None])
        return None

    def _reduced(self, losses: Sequence[Callable[[], Any]], compose: Compose) -> list[bytes] | None:
        trained = list(self.trained.values())
        if self._reduction is None or not self._reduction.covers(trained):
            self._drop_reduction()
            self._reduction = Reduction(self.replicas[0], trained, self._waiting)
        used = self._reduction.used
        used.clear()
        versions = [each._version for each in trained]
        try:
            for loss in losses[:-1]:
                _backward(loss())
            self._reduction.last_pass(losses[-1] if losses else lambda: None, _backward)
            self._warn_of_writes(versions)
            unused = [name for index, name in enumerate(self.trained) if index not in used]
            return self._reduction.finish(compose(unused))
        except BaseException:
            self._drop_reduction()  # DDP cannot start a step while one is unfinished
            raise

    def _warn_of_writes(self, versions: list[int]) -> None:
        for (name, parameter), version in zip(self.trained.items(), versions, strict=True):
            if parameter._version != version:
                warnings.warn(
                    f"The model writes to its parameter {name} as it runs, as max_norm does. If "
                    "that depends on the data, the replicas drift apart: write between steps.",
                    stacklevel=1,
                )

    def _drop_reduction(self) -> None:
        if self._reduction is not None:
            self._reduction.close()
            self._reduction = None

    def gradient_norm(self, unused: Collection[str]) -> float | None:
        for name in unused:
            self.trained[name].grad = None
        self._gradients = [
            grad for each in self.trained.values() if (grad := each.grad) is not None
        ]
        if not self._gradients:
            return None
        norms = torch._foreach_norm([_norm_operand(each) for each in self._gradients])
        return math.hypot(*torch.stack(norms).tolist()) * self._size  # DDP has divided by it

    def scale_gradients(self, factor: float) -> None:
        if self._gradients:
            torch._foreach_mul_(self._gradients, factor * self._size)
        self._gradients = []

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(layer, layer.training) for layer in self._model.modules()]
        self._model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self._model.train(modes[0][1])  # layers may override it
            for layer, training in modes:
                layer.training = training

    def infer(self, replica: int, forward: Forward) -> None:
        self._call(forward)


def _share_unsaved_buffers(model: nn.Module, group: TorchGroup) -> None:
    """They are no part of the state that the Updater shares, but may be random."""
    unsaved = {
        prefix + name: buffer
        for prefix, layer in models.walk(model)
        for name in layer._non_persistent_buffers_set
        if (buffer := layer._buffers.get(name)) is not None and not isinstance(buffer, _LAZY)
    }
    first = group.from_rank_0({name: each.detach().cpu() for name, each in unsaved.items()})
    for name, buffer in unsaved.items():
        theirs = first.get(name)
        if theirs is not None and theirs.shape == buffer.shape and not theirs.equal(buffer.cpu()):
            buffer.data = theirs.to(buffer)


def make_engine(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    devices: Sequence[Device],
    precision: str,
    group: TorchGroup | None,
    waiting: Callable[[bool], None],
) -> TorchEngine:
    (device,) = devices
    if precision == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise ArgumentError(f"{device} has no bfloat16. Use precision='float16' or 'float32'.")
    moves = any(arrays.device_of(each) != device for each in model.parameters())
    models.move(models.unwrap(model), device)
    if moves and optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())  # sends the state after the parameters
    size = 1 if group is None else torch.distributed.get_world_size()
    if group is not None:
        waiting(True)
        _share_unsaved_buffers(model, group)
    return TorchEngine(model, device, precision, size, waiting)
