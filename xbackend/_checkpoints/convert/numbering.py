"""Works out which member of a list each number in one of Chainer's own files stands for."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from xbackend._checkpoints.contents import Weights
from xbackend._checkpoints.convert.conversion import translate
from xbackend._checkpoints.convert.layouts import Transform
from xbackend._checkpoints.convert.renaming import Renamer, rules_of
from xbackend._core.protocols.checkpoints import LinkOrders
from xbackend._params import names
from xbackend._params.staging import StagedLoad
from xbackend.errors import StateError

_ROUNDS = 3  # a list's best order can depend on those of the lists inside it

Orders = dict[str, list[str]]


@dataclass(frozen=True)
class _Candidate:
    order: list[str]
    score: tuple[int, int]  # how many names match, and how many of their shapes fit
    keys: dict[str, list[str]]  # the file's keys for each wanted name


class Numbering:
    """Decides each list on its own, since one model can hold both Sequentials and ChainLists."""

    def __init__(
        self, stored: Weights, target: Weights, rename: Mapping[str, str] | None, staged: StagedLoad
    ) -> None:
        self._stored, self._target, self._rename, self._staged = stored, target, rename, staged

    def choose(self, lists: Mapping[str, LinkOrders]) -> tuple[Orders, dict[str, str]]:
        """Return the best orders, and a refusal for each name that another order fits as well."""
        orders = {path: ways([])[0] for path, ways in lists.items()}
        by_depth: dict[int, dict[str, LinkOrders]] = collections.defaultdict(dict)
        for path, ways in lists.items():
            by_depth[len([*names.parents(path)]) if path else 0][path] = ways
        doubts: dict[str, str] = {}
        for _ in range(_ROUNDS):
            before, doubts = dict(orders), {}
            # A list's order changes only the paths inside it, so lists at one depth go together.
            for depth in sorted(by_depth):
                # The outer doubt comes first, since the paths inside it depend on its answer.
                doubts = self._improve(orders, by_depth[depth]) | doubts
            if orders == before:
                break
        return orders, doubts

    def _improve(self, orders: Orders, lists: Mapping[str, LinkOrders]) -> dict[str, str]:
        """Give each of `lists` its best order, and return the refusals of those in doubt."""
        renamer = Renamer(self._stored, self._target, self._rename, orders)
        keys = {renamer.name(key): key for key in self._stored.names}
        stored_names = names.by_layer(keys)
        target_names = names.by_layer([*self._target.names, *self._target.layers])
        doubts: dict[str, str] = {}
        for path, ways in lists.items():
            seen = dict(sorted(renamer.numbers.get(path, {}).items()))
            # Orders that differ only in numbers which the file lacks are one candidate.
            distinct: Orders = {}
            for order in ways(list(seen)):
                distinct.setdefault(repr([order[n : n + 1] for n in seen]), order)
            if len(distinct) == 1:
                continue
            # A candidate is tried on what is inside the list, not on the whole model.
            stored = _part(self._stored, [keys[name] for name in stored_names[path].values()])
            target = _part(self._target, target_names[path].values())
            candidates = [
                self._candidate(stored, target, collections.ChainMap({path: order}, orders), path)
                for order in distinct.values()
            ]
            best = max(candidates, key=lambda candidate: candidate.score)
            doubts |= _doubts(path, best, candidates, seen, rules_of(self._rename))
            orders[path] = best.order
        return doubts

    def _candidate(
        self, stored: Weights, target: Weights, orders: Mapping[str, list[str]], path: str
    ) -> _Candidate:
        order = orders[path]
        try:
            source, keys = Renamer(stored, target, self._rename, orders).weights(whole=False)
            transforms = translate(source, target, self._staged.wanted).transforms
        except StateError:  # If no order does better, planning meets this error again.
            return _Candidate(order, (-1, 0), {})
        wanted = {name: transforms[name] for name in transforms if name in self._staged.wanted}
        fitting = sum(self._fits(name, transform, source) for name, transform in wanted.items())
        used = {
            name: [keys[each] for each in transform.sources] for name, transform in wanted.items()
        }
        return _Candidate(order, (len(transforms), fitting), used)

    def _fits(self, name: str, transform: Transform, source: Weights) -> bool:
        if name in self._target.objects or not all(
            key in source.tensors for key in transform.sources
        ):
            return True
        shape = transform.shape_from({key: source.tensors[key].shape for key in transform.sources})
        return shape is not None and self._staged.why_not_shape(name, shape) is None


def _part(weights: Weights, kept: Collection[str]) -> Weights:
    layers = {path: weights.layers[path] for path in kept if path in weights.layers}
    return weights.renamed({name: name for name in kept}, layers)


def _doubts(
    path: str,
    best: _Candidate,
    candidates: list[_Candidate],
    seen: Mapping[int, str],
    rules: Mapping[str, str],
) -> dict[str, str]:
    rivals = {
        repr(sorted(each.keys.items())): each
        for each in reversed(candidates)
        if each.score == best.score
    }
    doubtful = [
        name
        for name, keys in best.keys.items()
        if any(rival.keys.get(name) != keys for rival in rivals.values())
    ]
    lines = [
        f"{path or 'the model'}: the file's numbers fit in several orders, since a "
        "chainer.Sequential numbers its links out of order. Load the file into its Chainer model "
        "and save that, or say what it is from:"
    ]
    source = "a Sequential"
    for rival in sorted(rivals.values(), key=candidates.index):
        members = {seen[n]: rival.order[n] for n in seen if n < len(rival.order)}
        places = [int(member) for member in members.values() if member.isdecimal()]
        rename = {**rules, **{old: names.join(path, member) for old, member in members.items()}}
        if places == sorted(places):
            lines.append(f"a ChainList: rename={rename}")
        else:
            lines.append(f"{source}: rename={rename}")
            source = "a Sequential with other functions before or among its links"
    return dict.fromkeys(doubtful, "\n    ".join(lines))
