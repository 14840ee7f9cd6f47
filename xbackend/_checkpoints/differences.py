"""What a load cannot carry over: settings that differ between the file and the model."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from xbackend._checkpoints.contents import Weights
from xbackend._checkpoints.convert.conversion import padding_rows
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.checkpoints import Layer
from xbackend._params import names


def of_settings(where: str, here: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    """A setting that only one side records is passed over, as later releases may record more."""
    return [
        f"{where}: {setting} is {value} here, {stored[setting]} in the file"
        for setting, value in here.items()
        if setting in stored and stored[setting] != value
    ]


def titles(first: Layer, second: Layer) -> list[str]:
    """What to call two unlike layers. One class can compute several kinds."""
    if first["type"] != second["type"]:
        return [first["type"], second["type"]]
    return [f"{each['type']} ({each['kind'] or 'of another kind'})" for each in (first, second)]


def of_weights(
    source: Weights,
    target: Weights,
    loaded: Collection[str],
    crosses: bool,
    hooked: Collection[str],
) -> Iterator[str]:
    """How the layers that get the `loaded` arrays differ from those that saved them."""
    touched = names.by_layer(loaded)
    for path, layer in target.layers.items():
        if (other := source.layers.get(path)) and (not path or path in touched):
            where = path or "the model"
            # A parametrised layer has no kind, and its load hook takes the plain layer's state.
            adapts = layer["kind"] is None and path in hooked
            if not crosses and not adapts and layer["kind"] != other["kind"]:
                yield "{}: a {} here, a {} in the file".format(where, *titles(layer, other))
            yield from of_settings(where, layer["settings"], other["settings"])

    matched = names.NameMatcher(loaded).match(source.tensors)
    for key, first_key in source.ties.items():
        name, first = matched.get(key), matched.get(first_key)
        if name and first and target.tensors.get(name) is not target.tensors.get(first):
            yield f"{name}: tied to {first} in the file, but not here"

    # A file of the model's own framework that records no layers says nothing about hooks.
    for path, layer in target.layers.items() if source.layers or crosses else ():
        here, stored = layer.get("hooks", []), source.layers.get(path, {}).get("hooks", [])
        if here != stored and path in touched:
            yield (
                f"{path or 'the model'}: the link hooks are {', '.join(here) or 'none'} here, "
                f"{', '.join(stored) or 'none'} in the file"
            )


def of_padding_rows(target: Weights, loaded: Mapping[str, HostArray]) -> Iterator[str]:
    """For arrays that come from the other backend."""
    for path, row in padding_rows(target):
        for name in names.under(loaded, names.join(path, "weight")):
            if loaded[name][row : row + 1].any():
                yield (
                    f"{name}: the padding row {row} is not zero, and PyTorch returns that row "
                    "where Chainer returns zeros"
                )
