"""Dotted parameter names: prefixes, either framework's spelling, and wrappers' leftovers."""

from collections.abc import Collection, Iterable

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
    return [prefixes] if isinstance(prefixes, str) else list(prefixes)


def is_under(name: str, prefix: str) -> bool:
    """Match whole components, so that `layers.1` excludes `layers.10`."""
    prefix = prefix.rstrip(".")
    return not prefix or name.startswith(prefix + ".") or neutral(name) == neutral(prefix)


class NameMatcher:
    """Finds which of a model's names a stored key means."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._by_neutral: dict[str, list[str]] = {}
        self._paths: set[str] = set()
        for name in self._names:
            self._by_neutral.setdefault(neutral(name), []).append(name)
            parts = name.split(".")
            self._paths.update(".".join(parts[:end]) for end in range(1, len(parts)))

    def without_wrappers(self, key: str) -> str:
        """Drop `module` and `_orig_mod` from `key`, except where the model has such a child."""
        *path, last = key.split(".")
        # Keeping a component is tried before dropping it, and a known name ends the search.
        candidates: list[tuple[str, ...]] = [()]
        for component in path:
            kept = [(*each, component) for each in candidates]
            if component in _WRAPPERS:
                kept = [each for each in kept if ".".join(each) in self._paths] + candidates
            candidates = list(dict.fromkeys(kept))
        names = [".".join((*each, last)) for each in candidates]
        return next((name for name in names if neutral(name) in self._by_neutral), names[0])

    def match(self, key: str) -> str | None:
        name = self.without_wrappers(key)
        if name in self._names:
            return name
        respelt = self._by_neutral.get(neutral(name), [])
        return respelt[0] if len(respelt) == 1 else None


def listing(names: Collection[str]) -> str:
    """The first few names, for an error message."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return (", ".join(list(names)[:_NAMES_SHOWN]) or "nothing") + more
