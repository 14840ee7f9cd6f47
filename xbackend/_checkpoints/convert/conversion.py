"""Works out how each array of a model is made from a source of either framework."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from xbackend._checkpoints.contents import Stored, Weights
from xbackend._checkpoints.convert import counterparts, layouts
from xbackend._checkpoints.convert.layouts import Transform
from xbackend._core import registry
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.checkpoints import Layer
from xbackend._params import names
from xbackend.errors import StateError

_OPEN = {None, "container"}  # These kinds say nothing of how a layer uses its arrays.


@dataclass
class Translation:
    """How each array of the target is made from the source, or why it cannot be.

    `transforms` and `refusals` are keyed by the target's names, and `used` holds the source's.
    """

    crosses: bool  # whether the source is of the other backend
    transforms: dict[str, Transform] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    respelt: set[str] = field(default_factory=set)  # names that matched in another spelling
    registered: list[str] = field(default_factory=list)  # layers that a user's function made
    ambiguities: list[str] = field(default_factory=list)
    has_failed: bool = False  # whether a user's function raised


def translate(source: Weights, target: Weights, wanted: Collection[str]) -> Translation:
    """`source` must be renamed to the target's paths. Only layers with a `wanted` name convert."""
    if source.backend is not None:
        return _Translator(source, target, wanted).run()
    # The file names no framework, so take the one whose layout accounts for more of the model.
    other = next(name for name in registry.FRAMEWORKS if name != target.backend)
    native = translate(dataclasses.replace(source, backend=target.backend), target, wanted)
    crossed = translate(dataclasses.replace(source, backend=other), target, wanted)
    if crossed.has_failed:  # So the names are not the other framework's, unless they must be.
        return crossed if native.respelt or not native.transforms else native
    lead = len(crossed.transforms) - len(native.transforms)
    if lead > 0 or (lead == 0 and native.respelt):
        return crossed
    # `W` matches `weight` by spelling alone, which must not let in a layer that cannot convert.
    for name in native.respelt:
        if name in crossed.refusals:
            native.refusals[name] = crossed.refusals[name]
    if crossed.registered:
        native.ambiguities.append(
            f"{names.listing(crossed.registered)}: loaded by name, without register_layer's "
            "function, as the file does not say which framework wrote it; use a file of save"
        )
    return native


def _lineage(layer: Layer) -> list[str]:
    return [layer["type"], *layer.get("bases", ())]


def _within(path: str, transform: Transform) -> Transform:
    """A layer's own transform, in the whole model's names."""
    return Transform(
        tuple(names.join(path, name) for name in transform.sources),
        transform.build,
        transform.for_gradients and (lambda: _within(path, transform.gradient())),
    )


def _zero_row(row: int, values: HostArray) -> HostArray:
    values = values.copy()
    values[row : row + 1] = 0
    return values


class _Translator:
    def __init__(self, source: Weights, target: Weights, wanted: Collection[str]) -> None:
        self._source, self._target, self._wanted = source, target, wanted
        self._from, self._into = source.backend or "", target.backend or ""
        self._unmatched = dict.fromkeys(target.names)
        self._given_by_layer = names.by_layer(source.array_names)
        self._own_by_layer = names.by_layer(target.array_names)
        self._result = Translation(crosses=self._from != self._into)

    def run(self) -> Translation:
        result = self._result
        if result.crosses:
            for path, layer in self._target.layers.items():
                self._convert_layer(path, layer)
        left = [key for key in dict.fromkeys(self._source.names) if key not in result.used]
        for key, name in names.NameMatcher(self._unmatched).match(left).items():
            if name in result.transforms:
                first = result.transforms[name].sources[0]
                result.refusals[name] = names.given_twice(name, first, key)
            result.transforms[name] = Transform((key,))
            result.used.add(key)
            if key.rpartition(".")[2] != name.rpartition(".")[2]:
                result.respelt.add(name)
        if result.crosses and layouts.IGNORES_PADDING_ROW.get(self._from):
            self._clear_padding_rows()
        return result

    def _convert_layer(self, path: str, layer: Layer) -> None:
        other = self._source.layers.get(path)
        lineage = _lineage(layer)
        pair = counterparts.find(
            {self._into: lineage, **({self._from: _lineage(other)} if other else {})}
        )
        alike = layer["kind"] is not None and (other or layer)["kind"] == layer["kind"]
        transform_for = layouts.TRANSFORMS[self._into].get(layer["kind"])
        if pair and not any(pair.into.values()):
            pair, alike = None, True
        if not pair and alike and not transform_for:
            return  # Its arrays match by name.
        own = {x: name for x, name in self._own_by_layer[path].items() if name in self._unmatched}
        given = self._given_by_layer[path]
        if not own or not given:
            return
        holds_arrays = any("." not in local for local in (*self._own_by_layer[path], *given))
        if not pair and not holds_arrays and {layer["kind"], (other or layer)["kind"]} <= _OPEN:
            return  # It only has layers inside, as nn.TransformerEncoderLayer does.
        transforms = {
            local: transform
            for local in own
            if (transform := transform_for and transform_for(layer["kind"], local))
            and all(source in given for source in transform.sources)
        }
        where = path or "the model"
        # A file without types may hold the built-in counterpart or the registered one. If its
        # names suit both, the layer is refused.
        built_in = lineage[-1] if layer["built_in"] or layer["kind"] != "container" else None
        if pair and alike and other is None and pair.types[self._into] == built_in:
            usual = {*transforms, *names.NameMatcher(own).match(given).values()} == set(own)
            if usual and self._accepts(pair, given):
                self._refuse(
                    own,
                    given,
                    f"{where}: the file does not say whether this is a {pair.types[self._from]}. "
                    f"Register that with a subclass of {layer['type']} that only it pairs with.",
                )
                return
            pair = None if usual else pair
        if pair:
            self._convert_pair(path, pair, own, given)
        elif alike:
            self._adopt(path, own, transforms)
        else:
            title = registry.FRAMEWORKS[self._from].title
            fault = f"is no exact twin of {title}'s {other['type']}" if other else None
            self._refuse(
                own,
                given,
                f"{where}: {layer['type']} {fault or f'has no twin in {title}'}. "
                "Use layers that convert, or declare the pair with register_layer.",
            )

    def _arrays(self, given: dict[str, str]) -> dict[str, Stored]:
        tensors = self._source.tensors
        return {local: tensors[name] for local, name in given.items() if name in tensors}

    def _accepts(self, pair: counterparts.LayerPair, given: dict[str, str]) -> bool:
        if (convert := pair.into[self._into]) is None:
            return False
        try:
            counterparts.UserConversion(convert, self._arrays(given), "")
        except StateError:
            return False
        return True

    def _adopt(self, path: str, own: dict[str, str], transforms: dict[str, Transform]) -> None:
        for local, transform in transforms.items():
            self._result.transforms[own[local]] = whole = _within(path, transform)
            self._result.used.update(whole.sources)
            del self._unmatched[own[local]]

    def _mark_handled(self, own: dict[str, str], given: dict[str, str]) -> None:
        self._result.used.update(given.values())
        for name in own.values():
            self._unmatched.pop(name, None)

    def _refuse(self, own: dict[str, str], given: dict[str, str], why: str) -> None:
        self._result.refusals.update(dict.fromkeys(own.values(), why))
        self._mark_handled(own, given)

    def _convert_pair(
        self, path: str, pair: counterparts.LayerPair, own: dict[str, str], given: dict[str, str]
    ) -> None:
        label = f"{path or 'the model'}: the to_{self._into} of {pair.types[self._into]}"
        if (convert := pair.into[self._into]) is None:
            self._refuse(own, given, f"{label} was not given. Pass it to register_layer.")
            return
        if any(name in self._wanted for name in own.values()):
            try:
                conversion = counterparts.UserConversion(convert, self._arrays(given), label)
            except StateError as error:
                self._result.has_failed = True
                self._refuse(own, given, str(error))
                return
            transforms = conversion.transforms()
            if unknown := [local for local in transforms if local not in own]:
                why = f"returned {names.listing(unknown)}; the layer has {names.listing(own)}"
                self._refuse(own, given, f"{label} {why}.")
                return
            self._adopt(path, own, transforms)
            self._result.registered.append(path or "the model")
        self._mark_handled(own, given)

    def _clear_padding_rows(self) -> None:
        """The source never reads an embedding's padding row and the target does, so zero it."""
        ties = self._source.ties
        for path, row in padding_rows(self._target):
            if self._source.layers.get(path, {}).get("settings", {}).get("padding_idx") != row:
                continue
            for name in names.under(self._result.transforms, names.join(path, "weight")):
                transform = self._result.transforms[name]
                if transform.sources and not {*ties, *ties.values()} & set(transform.sources):
                    self._result.transforms[name] = Transform(
                        transform.sources, functools.partial(_zero_row, row), transform.gradient
                    )


def padding_rows(weights: Weights) -> Iterator[tuple[str, int]]:
    for path, layer in weights.layers.items():
        row = layer["settings"].get("padding_idx")
        if row is not None and row >= 0:
            yield path, row
