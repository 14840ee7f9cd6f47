"""Works out which member of a list each number in one of Chainer's own files stands for."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from xbackend._params import names
from xbackend._params.checking import Fit
from xbackend._params.contents import Weights
from xbackend._params.conversion import translate
from xbackend._params.layouts import Recipe
from xbackend._params.protocols import LinkOrders
from xbackend._params.renaming import Renamer
from xbackend.errors import StateError

_ROUNDS = 3  # a list's best order can depend on those of the lists inside it

Orders = dict[str, list[str]]


@dataclass(frozen=True)
class _Reading:
    order: list[str]
    score: tuple[int, int]  # the names decide, and after them the shapes
    keys: dict[str, list[str]]  # the file's keys for each wanted name


class Numbering:
    """Decides each list on its own, since one model can hold both kinds."""

    def __init__(
        self, stored: Weights, target: Weights, rename: Mapping[str, str] | None, fit: Fit
    ) -> None:
        self._stored, self._target, self._rename, self._fit = stored, target, rename, fit

    def choose(self, lists: Mapping[str, LinkOrders]) -> tuple[Orders, list[str]]:
        """Return the best orders, and a line for each list that another order fits as well."""
        orders = {path: ways([])[0] for path, ways in lists.items()}
        doubts: list[str] = []
        for _ in range(_ROUNDS):
            before, doubts = dict(orders), []
            numbers = self._renamer(orders).numbers
            for path, ways in lists.items():
                seen = sorted(numbers.get(path, ()))
                # Orders that differ only in numbers which the file lacks are one reading.
                distinct: Orders = {}
                for order in ways(seen):
                    distinct.setdefault(repr([order[n : n + 1] for n in seen]), order)
                if len(distinct) == 1:
                    continue
                readings = [self._read(orders, path, order) for order in distinct.values()]
                best = max(readings, key=lambda reading: reading.score)
                doubts += _doubts(best, readings, seen)
                if best.order != orders[path]:
                    orders[path] = best.order
                    numbers = self._renamer(orders).numbers
            if orders == before:
                break
        return orders, doubts

    def _renamer(self, orders: Orders) -> Renamer:
        return Renamer(self._stored, self._target, self._rename, orders)

    def _read(self, orders: Orders, path: str, order: list[str]) -> _Reading:
        try:
            source, keys = self._renamer({**orders, path: order}).weights()
            recipes = translate(source, self._target, self._fit.wanted).recipes
        except StateError:  # planning raises it again if no order does better
            return _Reading(order, (-1, 0), {})
        inside = names.inside(recipes, path).values()
        wanted = {name: recipes[name] for name in inside if name in self._fit.wanted}
        fitting = sum(self._fits(name, recipe, source) for name, recipe in wanted.items())
        used = {name: [keys[each] for each in recipe.sources] for name, recipe in wanted.items()}
        return _Reading(order, (len(inside), fitting), used)

    def _fits(self, name: str, recipe: Recipe, source: Weights) -> bool:
        if name in self._target.objects or not all(key in source.tensors for key in recipe.sources):
            return True
        blanks = [np.broadcast_to(False, source.tensors[key].shape) for key in recipe.sources]
        try:
            return self._fit.why_not_shape(name, recipe.build(*blanks).shape) is None
        except (ValueError, TypeError, IndexError):
            return False


def _doubts(best: _Reading, readings: list[_Reading], seen: list[int]) -> list[str]:
    rivals = [each for each in readings if each.score == best.score]
    doubtful = [
        name
        for name, keys in best.keys.items()
        if any(rival.keys.get(name) != keys for rival in rivals)
    ]
    if not doubtful:
        return []
    pairs = {n: best.order[n] for n in seen if n < len(best.order)}
    members = [int(member) for member in pairs.values() if member.isdecimal()]
    kind = "ChainList" if members == sorted(members) else "Sequential"
    return [
        f"{names.listing(doubtful)}: taken to be from a chainer.{kind} "
        f"({names.listing([f'{n} as {member}' for n, member in pairs.items()])}), but another "
        "order fits too, and a Sequential's file numbers its links out of order; give each "
        "member's number in rename=, or load the file into its Chainer model and save that"
    ]
