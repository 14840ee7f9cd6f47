"""Brings a file's paths into line with a model's: `rename=`, wrappers, and Chainer's numbering."""

import dataclasses
from collections.abc import Mapping

from xbackend._checkpoints.contents import Weights
from xbackend._params import names
from xbackend.errors import StateError, UnsupportedTypeError


def rules_of(rename: Mapping[str, str] | None) -> dict[str, str]:
    """The user's `rename`, checked, and with its prefixes as dotted paths."""
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(each, str) for pair in rename.items() for each in pair
    ):
        raise UnsupportedTypeError(
            f"rename is {rename!r}. Pass a dict from the file's prefixes to the model's, "
            "such as {'enc': 'encoder'}."
        )
    return {_dotted(old): _dotted(new) for old, new in rename.items()}


class Renamer:
    """Gives each key of `source` the name that it has in `target`.

    `orders` has, for each list in the model, its members' names in the order of the file's numbers.
    """

    def __init__(
        self,
        source: Weights,
        target: Weights,
        rename: Mapping[str, str] | None,
        orders: Mapping[str, list[str]],
    ) -> None:
        self._rules = rules_of(rename)
        self._source, self._orders = source, orders
        self._used: set[str] = set()
        # The file's numbers in each container, each with the file's path of that member.
        self.numbers: dict[str, dict[int, str]] = {}
        self._matcher = names.NameMatcher(target.names, [self._moved(key) for key in source.names])

    def _apply_rule(self, key: str) -> tuple[str, list[str]]:
        """The renamed head of `key`, by the longest prefix that fits, and the rest."""
        fitting = [
            (old, each.removeprefix(old))
            for each in ((key, names.without_any_wrapper(key)) if self._rules else ())
            for old in (*names.parents(each), each)
            if old in self._rules
        ]
        self._used.update(old for old, _ in fitting)
        old, rest = min(fitting, key=lambda match: len(match[1]), default=(None, key))
        return "" if old is None else self._rules[old], [part for part in rest.split(".") if part]

    def _moved(self, key: str) -> str:
        path, rest = self._apply_rule(key)
        for at, part in enumerate(rest, 1):
            order = self._orders.get(path, [])
            filed = key.rsplit(".", len(rest) - at)[0] if order and part.isdecimal() else None
            if filed and filed not in self._source.named_links:
                self.numbers.setdefault(path, {})[int(part)] = filed
                # A number beyond the model's links must not land on one of them.
                part = order[int(part)] if int(part) < len(order) else f"(link {part})"
            path = names.join(path, part)
        return path

    def name(self, key: str) -> str:
        return self._matcher.without_wrappers(self._moved(key))

    def weights(self, *, whole: bool = True) -> tuple[Weights, dict[str, str]]:
        """Return the source under its new names, and the file's key for each of them.

        Each rule of `rename` must apply somewhere, if the source is the `whole` file.
        """
        source = self._source
        keys: dict[str, str] = {}
        for key in source.names:
            if (first := keys.setdefault(name := self.name(key), key)) != key:
                raise StateError(
                    f"The state has {name} twice, as {first} and as {key}. "
                    "Keep them apart with rename={...}."
                )
        if whole and (unused := [old for old in self._rules if old not in self._used]):
            raise StateError(
                f"rename: nothing in the file is under {unused[0]!r}. Its keys are the file's "
                f"prefixes, whole components of names such as {names.listing(keys.values())}."
            )
        new = {key: name for name, key in keys.items()}
        # Where two layers land on one path, the one that was moved there wins.
        paths = sorted(source.layers, key=lambda path: self.name(path) != path)
        layers = {self.name(path): source.layers[path] for path in paths}
        metadata = None
        if source.metadata is not None:
            # `name` drops wrappers only before the last component, so each path gets a dummy one.
            moved = {old: self.name(names.join(old, "_"))[:-2] for old in source.metadata}
            paths = sorted(moved, key=lambda old: moved[old] != old)
            metadata = {moved[old]: source.metadata[old] for old in paths}
        return dataclasses.replace(source.renamed(new, layers), metadata=metadata), keys


def _dotted(prefix: str) -> str:
    return prefix.replace("/", ".").strip(".")
