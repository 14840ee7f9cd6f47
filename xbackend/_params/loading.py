"""Plans the load of a checkpoint's weights into a model. Planning changes nothing."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xbackend._core.protocols import Model
from xbackend._params import capture, differences, names
from xbackend._params.checking import Fit, LoadReport
from xbackend._params.contents import Weights
from xbackend._params.conversion import Translation, translate
from xbackend._params.layouts import Recipe
from xbackend._params.protocols import layers_of, models_of
from xbackend._params.renaming import Renamer
from xbackend.errors import StateError


@dataclass(frozen=True)
class WeightsPlan:
    backend: str
    model: Model
    fit: Fit
    report: LoadReport
    source: Weights  # under the model's paths
    keys: dict[str, str]  # the file's key for each of the source's names
    translation: Translation

    def file_keys(self, name: str) -> list[str]:
        """The file's keys from which the model's `name` is made."""
        recipe = self.translation.recipes.get(name)
        return [self.keys[source] for source in recipe.sources] if recipe else []

    def apply(self) -> None:
        # First, since a layer's own code takes these and may refuse them.
        layers_of(self.backend).assign_objects(self.model, self.fit.objects)
        models_of(self.backend).assign(self.model, self.fit.arrays)


def plan_weights(
    stored: Weights,
    backend: str,
    model: Model,
    *,
    strict: bool,
    only: str | Iterable[str] | None,
    rename: Mapping[str, str] | None,
) -> WeightsPlan:
    only = None if only is None else names.as_prefixes(only)
    target = capture.weights_of(backend, model)
    readings, plans, errors = [], [], []
    for orders in layers_of(backend).link_orders(model) if stored.links_only else [{}]:
        source, keys = Renamer(stored, target, rename, orders).weights()
        fit = Fit(backend, model, only, target.objects)
        try:
            readings.append((fit, source, keys, translate(source, target, fit.wanted)))
        except StateError as error:
            errors.append(error)
    # Where the file's numbering is in doubt, the names decide, and after them the shapes.
    most = max((len(translation.recipes) for *_, translation in readings), default=0)
    for fit, source, keys, translation in readings:
        if len(translation.recipes) == most:
            try:
                report = _fill(fit, source, keys, target, translation, strict)
                plans.append(WeightsPlan(backend, model, fit, report, source, keys, translation))
            except StateError as error:
                errors.append(error)
    if not plans:
        raise errors[0]
    best, *rivals = plans
    if doubtful := [
        name
        for name in best.report.loaded
        if any(rival.file_keys(name) != best.file_keys(name) for rival in rivals)
    ]:
        best.report.differences.append(
            f"{names.listing(doubtful)}: taken to be from a chainer.Sequential, whose files number "
            "its links out of order; if it was a ChainList, give each member's number in rename="
        )
    return best


def _batch_counts(target: Weights) -> set[str]:
    paths = [path for path, layer in target.layers.items() if layer["kind"] == "batch_norm"]
    counts = {names.join(path, "num_batches_tracked") for path in paths}
    return {name for name in target.tensors if names.neutral(name) in counts}


def _fill(
    fit: Fit,
    source: Weights,
    keys: dict[str, str],
    target: Weights,
    translation: Translation,
    strict: bool,
) -> LoadReport:
    # PyTorch's BatchNorm has not always counted its batches, and loads files that lack the count.
    optional = set() if source.layers else _batch_counts(target)
    for name in fit.wanted:
        recipe = translation.recipes.get(name)
        if name in translation.refusals:
            fit.refuse(name, translation.refusals[name])
        elif recipe is None:
            continue
        elif name in target.objects:
            fit.objects[name] = _object(source, recipe, target)
        elif all(key in source.tensors for key in recipe.sources):
            _add_array(fit, name, source, recipe)
        elif any(key in source.objects for key in recipe.sources):
            fit.refuse(name, f"{name}: an array in the model, but not in the state")
        elif name in fit.unshaped:
            optional.add(name)
    unmatched = {
        key: name
        for name, key in keys.items()
        if name not in translation.used and name not in source.unshaped
    }
    report = fit.conclude(
        keys.values(),
        unmatched,
        optional=optional,
        strict=strict,
        renaming="pass rename={'prefix in the file': 'prefix in the model'}",
    )
    found = [*differences.of_layers(source, target, fit.arrays)]
    found += differences.of_ties(source, target, fit.arrays)
    if translation.crosses:
        found += differences.of_padding_rows(target, fit.arrays)
    return dataclasses.replace(report, differences=found)


def _object(source: Weights, recipe: Recipe, target: Weights) -> Any:
    (key,) = recipe.sources
    if key in source.tensors:  # a format that has only arrays keeps a list as one
        return source.tensors[key].read().tolist()
    return capture.live_tree(source.objects.get(key), target.backend or "")


def _add_array(fit: Fit, name: str, source: Weights, recipe: Recipe) -> None:
    parts = [source.tensors[key].read() for key in recipe.sources]
    try:
        value = np.asarray(recipe.build(*parts))
    except (ValueError, TypeError, IndexError):
        pairs = zip(recipe.sources, parts, strict=True)
        given = ", ".join(f"{key} {part.shape}" for key, part in pairs)
        fit.refuse(name, f"{name}: {fit.shape(name)} in the model, which {given} cannot make")
    else:
        fit.add(name, value)
