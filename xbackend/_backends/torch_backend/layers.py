"""The `Layers` protocol for PyTorch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from xbackend._backends.torch_backend import models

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
_EXTRA_STATE = "_extra_state"


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("torch.") and issubclass(cls, nn.Module)


def _family(layer: nn.Module) -> str | None:
    """A user's subclass counts as the nearest class of PyTorch's own."""
    for cls in type(layer).__mro__:
        if _is_built_in(cls):
            return _KINDS.get(getattr(cls, "cls_to_become", None) or cls)
    return None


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
    cls = type(layer)
    return {"type": cls.__name__, "built_in": _is_built_in(cls), "kind": kind, "settings": settings}


def describe(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {prefix[:-1]: _describe(layer) for prefix, layer in models.walk(model)}


def objects(model: nn.Module) -> dict[str, Any]:
    return {
        prefix + _EXTRA_STATE: layer.get_extra_state()
        for prefix, layer in models.walk(model)
        if type(layer).get_extra_state is not nn.Module.get_extra_state
    }


def assign_objects(model: nn.Module, values: dict[str, Any]) -> None:
    for prefix, layer in models.walk(model):
        if prefix + _EXTRA_STATE in values:
            layer.set_extra_state(values[prefix + _EXTRA_STATE])


def hidden_state(model: nn.Module) -> list[str]:
    found = []
    for prefix, layer in models.walk(model):
        if type(layer)._save_to_state_dict is not nn.Module._save_to_state_dict:
            saved: dict[str, Any] = {}
            layer._save_to_state_dict(saved, "", True)
            known = {*layer._parameters, *layer._buffers, _EXTRA_STATE}
            found += [prefix + name for name in saved if name not in known]
    return found


def link_orders(model: nn.Module) -> list[dict[str, list[str]]]:
    """The twin of a Sequential may be a list, and that of a stateless module a link."""
    ways = []
    for stateless_too, sequential in itertools.product([False, True], [True, False]):
        orders = {}
        for prefix, layer in models.walk(model):
            names = list(layer._modules)
            if isinstance(layer, nn.Sequential | nn.ModuleList) and "".join(names).isdecimal():
                links = [n for n in names if stateless_too or _has_state(layer._modules[n])]
                if sequential and isinstance(layer, nn.Sequential) and links:
                    links = _as_filed(links, names.index(links[0]))
                orders[prefix[:-1]] = links
        if orders not in ways:
            ways.append(orders)
    return ways


def _as_filed(links: list[str], first_position: int) -> list[str]:
    """chainer.Sequential files each new link behind the position of its first one."""
    filed: list[str] = []
    for name in links:
        filed.insert(first_position + 1, name)
    return filed


def _has_state(layer: nn.Module | None) -> bool:
    return layer is not None and bool(models.parameters(layer) or models.buffers(layer))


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
            undo.enter_context(layer.register_forward_hook(functools.partial(hook, prefix[:-1])))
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
