"""The `Engine` protocol for PyTorch: one replica in each process."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from xbackend._backends.torch_backend import arrays, models, multi_tensor
from xbackend._backends.torch_backend.reducer import Reducer
from xbackend._backends.torch_backend.share_sum import ShareSum
from xbackend._core.devices import Device
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.protocols.training import Round
from xbackend.errors import ArgumentError

_LARGE = 2**18  # A CPU's norm of more float32 values than this rounds badly, so it takes parts.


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


def _has_bfloat16(gpu: Device) -> bool:
    """By default PyTorch counts its emulation too, in which a V100 or a T4 crawls."""
    with torch.cuda.device(gpu.index):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def _is_ordinary(buffer: torch.Tensor | None) -> bool:
    return buffer is None or not (
        is_lazy(buffer) or buffer.is_quantized or models.why_unwritable(buffer)
    )


def _gradients(parameters: Iterable[nn.Parameter]) -> list[torch.Tensor]:
    return [gradient for each in parameters if (gradient := each.grad) is not None]


class _GradientHooks:
    """Note which parameters backward reaches, and drop what a share of weight 0 gives them."""

    def __init__(self) -> None:
        self.reached: set[int] = set()
        self.used: set[int] = set()  # A custom Function may reach a parameter with no gradient.
        self.only_if: torch.Tensor | None = None

    def note(self, index: int, gradients: tuple[Any]) -> tuple[torch.Tensor] | None:
        self.reached.add(index)
        if (gradient := gradients[0]) is None:
            return None
        self.used.add(index)
        if self.only_if is None:
            return None
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            gradient.values().masked_fill_(~self.only_if, 0)
            return (gradient,)
        return (torch.where(self.only_if, gradient, 0),)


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
        if precision == "bfloat16" and device.type == "cuda" and not _has_bfloat16(device):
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
        self._reducer: Reducer | None = None
        self._sum: ShareSum | None = None
        self._hooks, self._handles, self._nodes = _GradientHooks(), list[Any](), list[Any]()
        self._is_evaluating = False
        self.refresh()

    def refresh(self) -> None:
        """A tied parameter or a shared layer is listed under its first name."""
        layers, parameters, slots, seen = {}, {}, {}, set[int]()
        for prefix, layer in models.walk(self.replicas[0]):
            if id(layer) in seen:
                continue
            seen.add(id(layer))
            layers[prefix] = layer
            for name, each in layer._parameters.items():
                if each is not None and id(each) not in seen:
                    seen.add(id(each))
                    parameters[prefix + name] = each
            for name, each in layer._buffers.items():
                if _is_ordinary(each):
                    slots[prefix + name] = layer._buffers, name
        self.layers, self.parameters, self._slots = [layers], parameters, slots
        self.trained = {
            name: each
            for name, each in self.parameters.items()
            if each.requires_grad and not is_lazy(each)
        }

    def settle(self) -> None:
        """There is no copy to tell of the program's changes."""

    def buffers(self, replica: int) -> dict[str, Any]:
        """A buffer may be None. One that the forward pass has deleted is left out."""
        return {name: held[key] for name, (held, key) in self._slots.items() if key in held}

    def write_buffers(
        self, replica: int, values: Mapping[str, Any], borrowed: Collection[str] = ()
    ) -> None:
        live, in_place = self.buffers(replica), []
        for name, value in values.items():
            if name not in borrowed and multi_tensor.can_overwrite(live.get(name), value):
                in_place.append((live[name], value))
            else:
                held, key = self._slots[name]
                held[key] = None if value is None else value.clone()
        multi_tensor.copy_into(in_place)

    def needs_reducer(self) -> bool:
        return self._communicator.size > 1

    def start_step(self, stepped: Collection[int], in_order: bool = False) -> None:
        self._stepped = stepped
        for parameter in self.parameters.values():
            parameter.grad = None
        hooked = [id(each.variable) for each in self._nodes]
        if in_order or hooked != list(map(id, self.trained.values())):
            self.abandon()
        self._sum = None
        if in_order:
            self._sum = ShareSum(self.layers[0].values(), self.trained, self._communicator)
        elif self._reducer is None and self.trained and self.needs_reducer():
            self._reducer = Reducer(self.layers[0].values(), self.trained, self._communicator)
            self._add_hooks()
        self._hooks.used.clear()

    def _add_hooks(self) -> None:
        """They are on the graph's nodes, and so leave nothing on the user's parameters."""
        with torch.enable_grad():
            self._nodes = [get_gradient_edge(each).node for each in self.trained.values()]
        self._handles = [
            node.register_prehook(functools.partial(self._hooks.note, index))
            for index, node in enumerate(self._nodes)
        ]

    def run(self, passes: Round, conclude: Callable[[], None] | None) -> None:
        if (reducer := self._reducer) is None:
            passes.forward(0)
            passes.backward(0)
        else:
            reducer.forward(lambda: passes.forward(0), is_last=conclude is not None)
            self._hooks.reached.clear()
            with reducer.explaining():
                passes.backward(0)
            if conclude is not None:
                trained = enumerate(self.trained.values())
                reducer.finish([each for at, each in trained if at not in self._hooks.reached])
        if self._sum is not None:
            self._sum.collect()
            if conclude is not None:
                self._sum.finish()
        if conclude is not None:
            conclude()

    @contextlib.contextmanager
    def running(self, replica: int) -> Iterator[nn.Module]:
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(not self._is_evaluating))
            if self._precision != "float32":
                dtype = getattr(torch, self._precision)
                modes.enter_context(torch.autocast(self._device_type, dtype))
            yield self._model

    def gradient_stamp(self, replica: int) -> object:
        return [each._version for each in _gradients(self.trained.values())]

    def backward(
        self, replica: int, terms: Sequence[tuple[torch.Tensor, Any]], only_if: Any = None
    ) -> None:
        roots = [(term, factor) for term, factor in terms if term.requires_grad]
        seeds = [
            factor.to(term).reshape(term.shape)
            if torch.is_tensor(factor)
            else torch.full_like(term, factor)
            for term, factor in roots
        ]
        if only_if is not None and not self._nodes:
            self._add_hooks()
        self._hooks.only_if = None if only_if is None else only_if.reshape(()) != 0
        try:
            torch.autograd.backward([term for term, _ in roots], seeds)
        finally:
            self._hooks.only_if = None

    def _divisor(self) -> int:
        """DDP leaves the mean over the ranks."""
        return 1 if self._reducer is None else self._communicator.size

    def norm(self) -> torch.Tensor:
        parts: list[torch.Tensor] = []
        for each in _gradients([x for x in self.trained.values() if id(x) in self._stepped]):
            each = each.coalesce().values() if each.is_sparse else each
            each = each.float() if each.itemsize < 4 else each  # Half precision would overflow.
            parts += (
                each.flatten().split(_LARGE) if each.numel() > _LARGE and each.is_cpu else [each]
            )
        return nn.utils.get_total_norm(parts, foreach=True).double() * self._divisor()

    def unused(self) -> int:
        trained = enumerate(self.trained.values())
        # A sum over the ranks gives every parameter a gradient.
        if self._reducer is not None:
            return sum(1 << at for at, _ in trained if at not in self._hooks.used)
        if self._sum is not None:
            return sum(1 << at for at, each in trained if id(each) not in self._sum.used)
        return sum(1 << at for at, each in trained if each.grad is None)

    def finish_gradients(self, unused: int, factor: float, clip: float) -> None:
        groups: dict[tuple[bool, torch.dtype], list[torch.Tensor]] = {}
        for index, parameter in enumerate(self.trained.values()):
            if unused >> index & 1:
                parameter.grad = None
            elif (gradient := parameter.grad) is not None:
                key = id(parameter) in self._stepped, gradient.dtype
                groups.setdefault(key, []).append(gradient)
        for (is_stepped, dtype), gradients in groups.items():
            if (scale := factor * self._divisor() * (clip if is_stepped else 1)) != 1:
                # A plain number would be made into a tensor once for each gradient.
                wide = torch.promote_types(dtype, torch.float32)
                torch._foreach_mul_(gradients, torch.tensor(scale, dtype=wide, device="cpu"))

    def abandon(self) -> None:
        """DDP cannot start a step while one is unfinished, so the next step makes a new one."""
        for handle in self._handles:
            handle.remove()
        self._reducer, self._sum, self._handles, self._nodes = None, None, [], []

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
