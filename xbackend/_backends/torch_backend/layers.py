"""The `Layers` protocol for PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from xbackend._backends.layer_classes import LayerClasses
from xbackend._backends.torch_backend import models, state_dicts
from xbackend._core.backend import saved_arrays
from xbackend._core.state import Stateful
from xbackend._params.names import EXTRA_STATE

_KINDS: dict[type, str] = {
    **dict.fromkeys(
        (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList), "container"
    ),
    nn.ParameterDict: "container",
    nn.Linear: "linear",
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), "convolution"),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), "deconvolution"),
    nn.Embedding: "embedding",
    **dict.fromkeys(
        (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm), "batch_norm"
    ),
    nn.LayerNorm: "layer_norm",
    nn.GroupNorm: "group_norm",
    nn.LSTMCell: "lstm_cell",
    **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), "recurrent"),
}
_SETTINGS = {
    "convolution": ("stride", "dilation", "groups", "padding_mode"),
    "deconvolution": ("stride", "padding", "dilation", "groups", "output_padding"),
    "embedding": ("padding_idx", "max_norm", "scale_grad_by_freq"),
    "batch_norm": ("eps", "momentum"),
    "layer_norm": ("eps",),
    "group_norm": ("eps", "num_groups"),
    "recurrent": ("num_layers", "dropout"),
}
# A Chainer list is taken to start with at most this many functions that the PyTorch list lacks.
_MOST_UNSEEN_FUNCTIONS = 8
_CLASSES = LayerClasses(nn.Module, "torch", _KINDS)


def _family(layer: nn.Module) -> str | None:
    """The layer's kind, with all recurrent stacks as one. A lazy layer is what it will become."""
    cls = _CLASSES.nearest_built_in(layer)
    return _KINDS.get(getattr(cls, "cls_to_become", None) or cls)


def _plain(setting: Any) -> Any:
    if isinstance(setting, torch.Tensor):
        return setting.tolist()
    return list(setting) if isinstance(setting, tuple) else setting


def _padding(layer: Any) -> Any:
    if layer.padding == "valid":
        return [0] * len(layer.kernel_size)
    if layer.padding != "same":
        return _plain(layer.padding)
    totals = [gap * (size - 1) for gap, size in zip(layer.dilation, layer.kernel_size, strict=True)]
    return "same" if any(total % 2 for total in totals) else [total // 2 for total in totals]


def _describe(layer: Any) -> dict[str, Any]:
    kind = _family(layer)
    settings = {name: _plain(getattr(layer, name)) for name in _SETTINGS.get(kind or "", ())}
    if kind == "convolution":
        settings.update(padding=_padding(layer), cover_all=False)
    elif kind == "deconvolution":
        settings.update(outsize=None)
    elif kind == "recurrent":
        direction = "bidirectional_" if layer.bidirectional else ""
        kind = None if layer.proj_size else direction + layer.mode.lower()
    return {**_CLASSES.describe(layer), "kind": kind, "settings": settings}


def describe(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {prefix[:-1]: _describe(layer) for prefix, layer in models.walk(model)}


@dataclass(frozen=True)
class _ExtraState:
    layer: nn.Module

    def state_dict(self) -> Any:
        return self.layer.get_extra_state()

    def load_state_dict(self, state: Any) -> None:
        self.layer.set_extra_state(state)


def object_owners(model: nn.Module) -> dict[str, Stateful]:
    return {
        prefix + EXTRA_STATE: _ExtraState(layer)
        for prefix, layer in models.walk(model)
        if type(layer).get_extra_state is not nn.Module.get_extra_state
        and not isinstance(layer, torch.jit.ScriptModule)
    }


def added_state(model: nn.Module) -> tuple[dict[str, Any], dict[str, Any] | None]:
    return state_dicts.added_state(model)


def load_hooks(model: nn.Module) -> state_dicts.LoadHooks | None:
    hooks = state_dicts.LoadHooks(model)
    return hooks if hooks.paths else None


def _declared(layer: Any) -> dict[str, tuple[int | None, ...]]:
    kind = _family(layer)
    if kind == "linear":
        return {"weight": (layer.out_features, None), "bias": (layer.out_features,)}
    if kind in ("convolution", "deconvolution"):
        out = layer.out_channels
        channels = (None, out // layer.groups) if layer.transposed else (out, None)
        return {"weight": (*channels, *layer.kernel_size), "bias": (out,)}
    vectors = ("weight", "bias", "running_mean", "running_var") if kind == "batch_norm" else ()
    return dict.fromkeys(vectors, (None,))


def declared_shapes(model: nn.Module) -> dict[str, tuple[int | None, ...]]:
    return {
        prefix + name: shape
        for prefix, layer in models.walk(model)
        for name, shape in _declared(layer).items()
    }


def link_orders(model: nn.Module) -> dict[str, Callable[[list[int]], list[list[str]]]]:
    return {
        prefix[:-1]: functools.partial(_orders, layer)
        for prefix, layer in models.walk(model)
        if "".join(layer._modules.keys()).isdecimal() and _has_state(layer)
    }


def _orders(layer: nn.Module, numbers: list[int]) -> list[list[str]]:
    """The ways in which a Chainer file may number the members of `layer`, likeliest first.

    The file's list was a Sequential or a ChainList. Only links get a number, and a member that has
    no state may have been a link or a plain function.
    """
    members = list(layer._modules.keys())
    stateful = [name for name in members if _has_state(layer._modules[name])]
    ways = []
    for links in filter(None, (stateful, members)):
        both = [_as_filed(links, members.index(links[0])), links]
        ways += both if isinstance(layer, nn.Sequential) else both[::-1]
    if numbers and len(numbers) == len(stateful) and numbers[-1] < len(members):
        # Whichever members were links, a Sequential's file numbers the first few in order and the
        # rest in reverse. Number 0 is always the first link, so it is never reversed. If n
        # functions come before the first link, then n + 1 links are in order.
        most = members.index(stateful[0]) + 1 + _MOST_UNSEEN_FUNCTIONS
        for ordered in range(1 if numbers[0] == 0 else 0, min(most + 1, len(stateful))):
            filed = dict(zip(numbers, stateful[:ordered] + stateful[ordered:][::-1], strict=True))
            ways.append([filed.get(n, f"(link {n})") for n in range(numbers[-1] + 1)])
    return ways


def _as_filed(links: list[str], first_position: int) -> list[str]:
    """chainer.Sequential files each new link behind the position of its first one."""
    filed: list[str] = []
    for name in links:
        filed.insert(first_position + 1, name)
    return filed


def _has_state(layer: nn.Module | None) -> bool:
    return layer is not None and bool(saved_arrays(models, layer))


def _comparable(layer: nn.Module, output: Any) -> Any:
    family = _family(layer)
    if family == "recurrent" and isinstance(output, tuple):
        return output[1][0] if isinstance(output[1], tuple) else output[1]
    return output[0] if family == "lstm_cell" and isinstance(output, tuple) else output


@contextlib.contextmanager
def observing(model: nn.Module, record: Callable[[str, Any], None]) -> Iterator[None]:
    def hook(path: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        record(path, _comparable(layer, output))

    with contextlib.ExitStack() as undo:
        for prefix, layer in models.walk(model):
            undo.callback(setattr, layer, "training", layer.training)
            if not isinstance(layer, torch.jit.ScriptModule):  # TorchScript takes no hooks.
                observe = functools.partial(hook, prefix[:-1])
                undo.enter_context(layer.register_forward_hook(observe))
        model.eval()
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        undo.enter_context(torch.backends.cudnn.flags(enabled=False))
        undo.enter_context(torch.enable_grad())
        yield


def gradients(loss: torch.Tensor, parameters: list[nn.Parameter]) -> list[torch.Tensor | None]:
    if not parameters or not loss.requires_grad:
        return [None] * len(parameters)
    found = torch.autograd.grad(loss, parameters, allow_unused=True)
    return [None if gradient is None else gradient.to_dense() for gradient in found]
