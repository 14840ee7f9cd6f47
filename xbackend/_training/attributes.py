"""Plain attributes of the layers, kept apart for the shares that take turns on one replica.

What a pass assigns stays its share's own, as on a device of its own. What the program assigns
between steps reaches every share.
"""

import functools
import math
from typing import Any

from xbackend._core import nested, registry
from xbackend._core.protocols.training import Engine
from xbackend._training.shares import Shares
from xbackend.errors import TrainingError

_ABSENT = object()
# Layers leave activations behind for plots, as ESPnet's attention does. Keeping more of their
# values than this for each share would take the memory that the shares are meant to save.
_MOST_KEPT_ACTIVATIONS = 2**18

_Values = dict[tuple[str, str], Any]  # They go by the layer's prefix and the attribute's name.


class _Dropped:
    """Stands for an activation that was not kept."""

    def __init__(self, name: str, like: Any) -> None:
        self._name = name
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device

    def _refuse(self, *arguments: Any, **options: Any) -> Any:
        raise TrainingError(
            f"A pass uses {self._name}, which an earlier pass left with its graph. With more "
            "shares than devices, large values are kept only if they are detached. Detach it "
            "where it is assigned."
        )

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()

    __getitem__ = __array__ = _refuse

    def __repr__(self) -> str:
        return f"<{self._name}, which was not kept for this share: detach it where it is assigned>"


class Attributes:
    def __init__(self, engine: Engine, shares: Shares) -> None:
        self._engine, self._shares = engine, shares
        self._without_graph = registry.lookup(shares.world.backend).multi_tensor.without_graph
        self._own: dict[int, _Values] = {}
        self._seen: dict[int, tuple[int | None, _Values]] = {}  # A replica's holder, and its start

    def _activations(self, value: Any) -> int:
        leaves = (x for _, x in nested.leaves(value) if self._without_graph(x) is not x)
        return sum(math.prod(each.shape) or 1 for each in leaves)

    def _kept(self, values: _Values) -> _Values:
        """The smallest go first, since a recurrent state is smaller than a map of attention."""
        kept, room = dict(values), _MOST_KEPT_ACTIVATIONS
        sizes = {key: self._activations(value) for key, value in values.items()}
        for key in sorted(filter(sizes.get, sizes), key=sizes.__getitem__):
            room -= sizes[key]
            kept[key] = nested.map_leaves(functools.partial(self._cut, key, room >= 0), values[key])
        return kept

    def _cut(self, key: tuple[str, str], is_kept: bool, leaf: Any) -> Any:
        bare = self._without_graph(leaf)
        return bare if is_kept or bare is leaf else _Dropped("".join(key), leaf)

    def hand_over(self, replica: int, share: int | None) -> None:
        """None stands for the program, which sees the replica's first share."""
        layers, buffers = self._engine.layers[replica], self._engine.buffers(replica)
        now = {(at, name): x for at, layer in layers.items() for name, x in vars(layer).items()}
        holder, before = self._seen.get(replica, (None, {}))
        changed = (key for key, value in now.items() if value is not before.get(key, _ABSENT))
        assigned = {key: now[key] for key in changed if "".join(key) not in buffers}
        shares = {each: self._own.setdefault(each, {}) for each in self._shares.of(replica)}
        for each, own in shares.items():
            if each == holder:
                own |= self._kept(assigned)
            elif holder is not None:
                own |= {key: before.get(key, _ABSENT) for key in assigned if key not in own}
            else:
                for key in assigned:
                    own.pop(key, None)
        for key, value in shares[min(shares) if share is None else share].items():
            if key[0] not in layers or (share is None and isinstance(value, _Dropped)):
                continue
            live: Any = vars(layers[key[0]])
            now[key] = live[key[1]] = value
            if value is _ABSENT:
                del live[key[1]]
        self._seen[replica] = share, now
