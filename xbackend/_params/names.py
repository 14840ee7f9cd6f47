"""Dotted parameter names: prefixes, either framework's spelling, and what wrappers add to them."""

import collections
from collections.abc import Collection, Iterable, Iterator

from xbackend.errors import UnsupportedTypeError

EXTRA_STATE = "_extra_state"  # the last component under which PyTorch saves `get_extra_state()`

_SPELLINGS = (
    ("weight", "W", "gamma"),
    ("bias", "b", "beta"),
    ("running_mean", "avg_mean"),
    ("running_var", "avg_var"),
    ("num_batches_tracked", "N"),
)
_NEUTRAL = {spelling: group[0] for group in _SPELLINGS for spelling in group}
_WRAPPERS = ("module", "_orig_mod")
_NAMES_SHOWN = 8


def neutral(name: str) -> str:
    """`name` with its last component in PyTorch's spelling."""
    path, dot, last = name.rpartition(".")
    return path + dot + _NEUTRAL.get(last, last)


def as_prefixes(prefixes: str | Iterable[str]) -> list[str]:
    found = list(prefixes) if isinstance(prefixes, Iterable) else [prefixes]
    if not all(isinstance(prefix, str) for prefix in found):
        raise UnsupportedTypeError(
            f"Got a {type(prefixes).__qualname__} where prefixes of names belong. "
            "Pass a string such as 'encoder', or a list of strings."
        )
    return [prefixes] if isinstance(prefixes, str) else found


def is_under(name: str, prefix: str) -> bool:
    """Match whole components, so that `layers.1` excludes `layers.10`."""
    prefix = prefix.rstrip(".")
    return not prefix or name.startswith(prefix + ".") or neutral(name) == neutral(prefix)


def under(names: Collection[str], prefix: str) -> list[str]:
    """The names that `prefix` selects. A whole name selects no other spelling of itself."""
    return [prefix] if prefix in names else [name for name in names if is_under(name, prefix)]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def parents(name: str) -> Iterator[str]:
    """The paths of the layers that hold `name`, from the root's, which is empty, downwards."""
    yield ""
    yield from (name[:end] for end, character in enumerate(name) if character == ".")


def by_layer(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each layer's path, the names inside it, keyed by what that layer calls them."""
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        for path in parents(name):
            found[path][name[len(path) + 1 :] if path else name] = name
    return found


def without_any_wrapper(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def outer_wrappers(keys: Collection[str]) -> Iterator[str]:
    """Each run of wrappers that all the keys start with, the shortest first."""
    outer = ""
    yield outer
    for part in next(iter(keys), "").split(".")[:-1]:
        outer += f"{part}."
        if part not in _WRAPPERS or not all(key.startswith(outer) for key in keys):
            return
        yield outer


class NameMatcher:
    """Finds which of a model's names a stored key means."""

    def __init__(self, names: Iterable[str], keys: Collection[str] = ()) -> None:
        """`keys` are all of the state's; they show whether a wrapper held the whole model."""
        self._names = set(names)
        self._by_neutral: dict[str, list[str]] = {}
        self._paths: set[str] = set()
        for name in self._names:
            self._by_neutral.setdefault(neutral(name), []).append(name)
            self._paths.update(parents(name))
        self._outer = ""
        if self._paths.intersection(_WRAPPERS):  # The model has a child with a wrapper's name.
            self._outer = max(outer_wrappers(keys), key=lambda outer: self._count(keys, outer))

    def _count(self, keys: Iterable[str], outer: str) -> int:
        """How many of the model's names the keys reach, once `outer` is taken off them."""
        reached = {neutral(self.without_wrappers(key.removeprefix(outer))) for key in keys}
        return len(reached & self._by_neutral.keys())

    def without_wrappers(self, key: str) -> str:
        """Drop `module` and `_orig_mod` from `key`, except where the model has such a child."""
        *path, last = key.removeprefix(self._outer).split(".")
        # Keeping a component is tried before dropping it, and a known name ends the search.
        candidates: list[tuple[str, ...]] = [()]
        for component in path:
            kept = [(*each, component) for each in candidates]
            if component in _WRAPPERS:
                kept = [each for each in kept if ".".join(each) in self._paths] + candidates
            candidates = list(dict.fromkeys(kept))
        names = [".".join((*each, last)) for each in candidates]
        return next((name for name in names if neutral(name) in self._by_neutral), names[0])

    def match(self, keys: Iterable[str]) -> dict[str, str]:
        """The model's name for each key that has one. Two keys may mean the same name."""
        bare = {key: self.without_wrappers(key) for key in keys}
        exact = self._names.intersection(bare.values())
        found = {}
        for key, name in bare.items():
            respelt = [
                each for each in self._by_neutral.get(neutral(name), []) if each not in exact
            ]
            if name in exact:
                found[key] = name
            elif len(respelt) == 1:
                found[key] = respelt[0]
        return found


def given_twice(name: str, first_key: str, second_key: str) -> str:
    return f"{name}: the state has it twice, as {first_key} and as {second_key}"


def listing(names: Collection[str]) -> str:
    """The first few names, for an error message."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return (", ".join(list(names)[:_NAMES_SHOWN]) or "nothing") + more
