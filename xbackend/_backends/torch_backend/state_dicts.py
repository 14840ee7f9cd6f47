"""The code that a PyTorch model runs in `state_dict` and `load_state_dict`.

xbackend names an array by its attribute path, without wrappers. The `key` that a state dict has for
it keeps the wrappers, and a hook may change it altogether.
"""

import collections
import contextlib
import copy
import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from xbackend._backends.torch_backend import arrays, models
from xbackend._core.backend import saved_arrays
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.checkpoints import HookedLoad
from xbackend._params import names


class _Keys:
    """Translates between names and keys, as far as wrappers make them differ."""

    def __init__(self, model: nn.Module) -> None:
        self._key_paths = dict(self._walk(model, "", ""))
        self._name_paths = {key: name for name, key in self._key_paths.items()}

    def _walk(self, layer: nn.Module, name: str, key: str) -> Iterator[tuple[str, str]]:
        while models.unwrap(layer) is not layer:
            wrapper, layer = next(iter(layer._modules.items()))
            key = names.join(key, wrapper)
        yield name, key
        for part, child in layer._modules.items():
            if child is not None:
                yield from self._walk(child, names.join(name, part), names.join(key, part))

    @staticmethod
    def _moved(text: str, paths: Mapping[str, str]) -> str:
        *_, path = (each for each in (*names.parents(text), text) if each in paths)
        return names.join(paths[path], text[len(path) :].removeprefix("."))

    def key(self, name: str) -> str:
        return self._moved(name, self._key_paths)

    def name(self, key: str) -> str:
        return self._moved(key, self._name_paths)


def _has_data(value: Any) -> bool:
    is_shaped = torch.is_tensor(value) and not nn.parameter.is_lazy(value)
    return is_shaped and not models.why_unwritable(value)


def _view(value: Any) -> Hashable:
    """Equal for a tensor and its detached copy."""
    if not _has_data(value):
        return id(value)
    return value.data_ptr(), value.dtype, value.shape, value.stride()


def _memory(value: Any) -> int:
    """The storage's identity, since a tensor subclass may have no address."""
    return value.untyped_storage()._cdata if _has_data(value) and value.numel() else id(value)


def added_state(model: nn.Module) -> tuple[dict[str, Any], dict[str, Any] | None]:
    state, keys = model.state_dict(), _Keys(model)
    held = saved_arrays(models, model)
    known = {*held, *map(_view, held.values()), *map(_memory, held.values())}
    added = {
        keys.name(key): value
        for key, value in state.items()
        if known.isdisjoint([keys.name(key), _view(value), _memory(value)])
        and not key.endswith(names.EXTRA_STATE)
    }
    # A wrapper comes before the layer that it wraps, so the layer's entry is the one that stays.
    metadata = {keys.name(key): each for key, each in getattr(state, "_metadata", {}).items()}
    return added, metadata


def _load_code(layer: nn.Module) -> set[str]:
    """The packages whose code the layer runs in a load.

    xbackend itself does what PyTorch's lazy layers and normalisations do, so those do not count.
    """
    code = [layer.load_state_dict, layer._load_from_state_dict]
    code += [getattr(each, "hook", each) for each in layer._load_state_dict_pre_hooks.values()]
    code += layer._load_state_dict_post_hooks.values()
    if not isinstance(layer, torch.jit.ScriptModule):
        code.append(layer.set_extra_state)  # It may rely on the layer's weights being in.
    modules = [getattr(each, "__module__", None) or "" for each in code]
    return {each.partition(".")[0] for each in modules if not each.startswith("torch.nn.modules.")}


def _host_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.detach().to("cpu", copy=True) if _has_data(tensor) else None


def _on_host(value: torch.Tensor, target: torch.Tensor) -> HostArray:
    return models.host_bits(value) if value.dtype == target.dtype else arrays.to_numpy(value)


class _Load:
    """One call of `load_state_dict`, watched at the point where each layer copies its values."""

    def __init__(
        self, model: nn.Module, state: Mapping[str, Any], spellings: Mapping[str, str]
    ) -> None:
        self._model, self._spellings, self._keys = model, spellings, _Keys(model)
        self._given_as = {id(value): name for name, value in state.items()}
        uses = collections.Counter(layer for _, layer in models.walk(model))
        self._shared = {layer for layer, count in uses.items() if count > 1}
        self._missing: list[str] = []
        self._unexpected: list[str] = []
        self.result = HookedLoad()

    def _watch(self, path: str, layer: nn.Module, state: dict[str, Any], *hook_args: Any) -> None:
        prefix, _, _, missing, unexpected, _ = hook_args
        if layer is self._model:
            self._missing, self._unexpected = missing, unexpected
        # A layer that is used in several places has a watcher for each.
        if layer in self._shared and self._keys.name(prefix[:-1]) != path:
            return
        own = {**layer._parameters, **layer._buffers, names.EXTRA_STATE: None}
        for local, current in own.items():
            name, key = names.join(path, local), prefix + local
            if key not in state and prefix + self._spellings.get(name, local) in state:
                state[key] = state.pop(prefix + self._spellings[name])
            if key not in state or (current is not None and state[key] is current):
                self.result.absent.add(name)
            elif torch.is_tensor(current) and _has_data(value := state[key]):
                # PyTorch takes an array of one element for a scalar.
                as_scalar = models.shape_of(current) == () and value.shape == (1,)
                self.result.arrays[name] = _on_host(value[0] if as_scalar else value, current)
                if (given_as := self._given_as.get(id(value), name)) != name:
                    self.result.renamed[name] = given_as

    def run(self, state: dict[str, Any]) -> None:
        load = self._model.load_state_dict
        arguments = inspect.signature(load).parameters.values()
        takes_strict = any(x.name == "strict" or x.kind is x.VAR_KEYWORD for x in arguments)
        with contextlib.ExitStack() as cleanup:
            for prefix, layer in models.walk(self._model):
                hooks, key = layer._load_state_dict_pre_hooks, object()
                hooks[key] = functools.partial(self._watch, prefix[:-1], layer)
                cleanup.callback(hooks.pop, key, None)
            try:
                returned = load(state, strict=False) if takes_strict else load(state)
            except Exception as error:
                self.result.error = error
                return
        name = self._keys.name
        self.result.missing = set(map(name, getattr(returned, "missing_keys", self._missing)))
        unexpected = getattr(returned, "unexpected_keys", self._unexpected)
        self.result.unexpected = list(dict.fromkeys(map(name, unexpected)))


def _exported_keys(model: nn.Module, exported: dict[str, Any], keys: _Keys) -> dict[str, str]:
    """The key under which `exported` has each array, if it has that very array, and only once."""
    held = saved_arrays(models, model)
    renamed = collections.defaultdict(list)
    for key, value in exported.items():
        if keys.name(key) not in held:
            renamed[_view(value)].append(key)
    found = {}
    for name, value in held.items():
        if _view(exported.get(keys.key(name))) == _view(value):
            found[name] = keys.key(name)
        elif renamed[_view(value)]:
            found[name] = renamed[_view(value)].pop(0)
    further = {_memory(exported[key]) for unused in renamed.values() for key in unused}
    return {name: key for name, key in found.items() if _memory(held[name]) not in further}


def _write(model: nn.Module, state: dict[str, Any]) -> None:
    """Write without hooks. The caller refuses an array of another shape afterwards."""
    held, layers = saved_arrays(models, model), dict(models.walk(model))
    for name, value in state.items():
        if name not in held:
            layers[name.removesuffix(names.EXTRA_STATE)].set_extra_state(value)
    fitting = [x for x in state if x in held and models.shape_of(held[x]) in (None, state[x].shape)]
    models.assign(model, {name: models.host_bits(state[name]) for name in fitting})


class LoadHooks:
    """Its state is the layers' attributes, with a copy on the host of their tensors' values."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        layers = {prefix[:-1]: layer for prefix, layer in models.walk(model)}
        code = {path: found for path, layer in layers.items() if (found := _load_code(layer))}
        self.paths = list(code)
        self.out_of_reach: set[str] = set()
        # PyTorch's own hooks, such as weight_norm's, keep to their layer. Others may not.
        if code and all(found == {"torch"} for found in code.values()):
            held = saved_arrays(models, model)
            inside = [name for name in held if not code.keys().isdisjoint(names.parents(name))]
            reached = {_memory(held[name]) for name in inside}
            self.out_of_reach = {name for name in held if _memory(held[name]) not in reached}

    def state_dict(self) -> Any:
        containers = []
        tensors: dict[int, torch.Tensor] = {}
        for layer in self._model.modules():
            inner = [each for each in vars(layer).values() if isinstance(each, dict | list | set)]
            containers += [(each, copy.copy(each)) for each in (vars(layer), *inner)]
            held = [*layer._parameters.values(), *layer._buffers.values(), *vars(layer).values()]
            tensors |= {id(each): each for each in held if torch.is_tensor(each)}
        saved = saved_arrays(models, self._model)
        for name in self.out_of_reach:
            tensors.pop(id(saved[name]), None)
        # `.data` keeps the shape and the memory that a tensor has now, even if a hook resizes it.
        return containers, [
            (each, type(each), each.data, _host_copy(each))
            for each in tensors.values()
            if _has_data(each) or nn.parameter.is_lazy(each)
        ]

    def load_state_dict(self, state: Any) -> None:
        containers, tensors = state
        for container, content in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, cls, data, values in tensors:
            # Some tensors cannot be written, such as expanded ones, and so have not changed.
            if values is not None and not torch.equal(data.cpu(), values):
                data.copy_(values)
            if _view(tensor) != _view(data):
                tensor.data, tensor.__class__ = data, cls

    def load(
        self,
        state: Mapping[str, Any],
        *,
        as_held: bool,
        metadata: Mapping[str, Any] | None,
        spellings: Mapping[str, str],
    ) -> HookedLoad:
        model = self._model
        exported, keys, held = model.state_dict(), _Keys(model), saved_arrays(models, model)
        key_of = _exported_keys(model, exported, keys)
        # The load hooks expect what the save hooks make. So an array that those change or leave
        # out is written first, and the load hooks get what the save hooks make of it.
        extra_states = {prefix + names.EXTRA_STATE for prefix, _ in models.walk(model)}
        direct = {
            name: value
            for name, value in state.items()
            if (name in held and name not in key_of)
            or (name in extra_states and keys.key(name) not in exported)
            if as_held
        }
        given: Any = collections.OrderedDict()
        if direct:
            _write(model, direct)
            memory = {_memory(held[name]) for name in direct if name in held}
            for key, value in model.state_dict().items():
                if keys.name(key) in direct or _memory(value) in memory:
                    given[key] = value
        for name, value in state.items():
            if name not in direct:
                key = key_of.get(name) or keys.key(name)
                spelling = spellings.get(name) if key == keys.key(name) else None
                given[names.join(key.rpartition(".")[0], spelling) if spelling else key] = value
        given._metadata = getattr(exported, "_metadata", {}) if as_held and metadata is None else {}
        for path, entry in (metadata or {}).items():
            # This entry, which an earlier load can leave behind, would replace the parameters.
            kept = {key: value for key, value in entry.items() if key != "assign_to_params_buffers"}
            given._metadata[keys.key(path)] = kept

        load = _Load(model, state, spellings)
        load.run(given)
        if direct and load.result.error is None:
            _write(model, direct)  # The way through the hooks may have rounded the values.
        load.result.arrays |= {
            name: _on_host(direct[name], held[name]) for name in direct if name in held
        }
        load.result.absent -= direct.keys()
        load.result.missing -= direct.keys()
        return load.result
