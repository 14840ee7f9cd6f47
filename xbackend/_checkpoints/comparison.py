"""Runs two models on one batch, and finds the first layer at which they differ."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from xbackend._checkpoints.capture import is_array, weights_of
from xbackend._checkpoints.contents import Weights
from xbackend._checkpoints.convert.conversion import translate
from xbackend._checkpoints.convert.renaming import Renamer
from xbackend._core import nested, registry
from xbackend._core.host import host_array
from xbackend._core.placement import device_of, place_batch
from xbackend._core.protocols import HostArray, Model
from xbackend._params import names
from xbackend._training.forward import as_keys
from xbackend.errors import ArgumentError, StateError

Quantity = Literal["output", "loss", "gradient"]

# A gradient that is zero but for rounding, such as that of a bias before a normalisation, is
# measured against this share of the model's largest.
_GRADIENT_FLOOR = 0.1
# A gradient is a sum over the whole batch, whose rounding alone can pass 1e-5 in float32.
_ALLOWANCE = {"output": 1, "loss": 1, "gradient": 10}


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true if the models agree, and prints as a sentence.

    Attributes:
        ok: Whether the models agree.
        layer: The first layer that differs, as a path in the second model, which is empty for the
            model itself. None if `ok`.
        quantity: What differs there: "output", "loss" or "gradient". None if `ok`.
        error: The relative difference there, or the largest of all if `ok`.
        skipped: The layers whose outputs differ in size, and so were not compared.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> model = torch.nn.Linear(2, 1)
        >>> print(xb.compare(model, model, lambda m, x: m(x).sum(), torch.ones(1, 2)))
        The models agree, to 0.0e+00.
    """

    ok: bool
    layer: str | None
    quantity: Quantity | None
    error: float
    skipped: list[str]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"The models agree, to {self.error:.1e}."
        return f"The {self.quantity} of {self.layer or 'the model'} differs by {self.error:.1e}."


@dataclass(frozen=True)
class _Run:
    weights: Weights
    outputs: dict[str, list[HostArray]]  # in the order in which the layers first return
    loss: HostArray
    gradients: dict[str, HostArray]  # of the parameters that are not frozen


def compare(
    model_a: Model,
    model_b: Model,
    loss_fn: Callable[[Model, Any], Any],
    batch: Any,
    *,
    rename: Mapping[str, str] | None = None,
    tolerance: float = 1e-5,
    keep_on_host: Collection[Any] = (),
) -> Comparison:
    """Run two models on one batch, in evaluation mode, and find the first layer that differs.

    Outputs are compared in the order of the forward pass, then the loss, then gradients in the
    order of the backward pass, each relative to its largest element.

    Axes of equal length may be in either order. Outputs of other shapes are compared without regard
    to order if their sizes are equal, and else listed in `skipped`. Of a recurrent stack only the
    last hidden state is compared, and a TorchScript layer's output is not seen. A Chainer `LSTM`
    keeps its state between calls, so reset it in `loss_fn`.

    Args:
        model_a: A model of either backend.
        model_b: Another, of either backend.
        loss_fn: `loss_fn(model, batch)` returns the loss, as it does for an Updater.
        batch: A collated batch. Its arrays go to each model's framework and device.
        rename: Maps the first model's prefixes to the second's.
        tolerance: The largest relative difference that counts as agreement. Gradients may differ
            by ten times as much.
        keep_on_host: Keys of `batch` whose arrays stay on the host.

    Returns:
        A `Comparison`.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> first, last = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        >>> a = torch.nn.Sequential(first, torch.nn.Tanh(), last)
        >>> b = torch.nn.Sequential(first, torch.nn.Sigmoid(), last)
        >>> result = xb.compare(a, b, lambda model, x: model(x).sum(), torch.ones(1, 2))
        >>> result.ok, result.layer, result.quantity
        (False, '2', 'output')
    """
    if not tolerance >= 0:
        raise ArgumentError(f"compare got tolerance={tolerance}. Pass a number such as 1e-5.")
    on_host = as_keys(keep_on_host)
    first, second = (_run(model, loss_fn, batch, on_host) for model in (model_a, model_b))
    renamer = Renamer(first.weights, second.weights, rename, {})
    skipped: list[str] = []
    largest = 0.0
    for layer, quantity, error in _errors(first, second, renamer, skipped, tolerance):
        if not error <= tolerance * _ALLOWANCE[quantity]:
            return Comparison(False, layer, quantity, error, skipped)
        largest = max(largest, error)
    return Comparison(True, None, None, largest, skipped)


def _run(
    model: Model, loss_fn: Callable[[Model, Any], Any], batch: Any, on_host: Collection[Any]
) -> _Run:
    backend, bare = registry.open_model(model, "compare")
    models, layers = registry.lookup(backend).models, registry.lookup(backend).layers
    outputs: dict[str, list[HostArray]] = {}

    def record(path: str, output: Any) -> None:
        # Copies, since the next layer may work in place.
        arrays = [np.array(host_array(x)) for _, x in nested.leaves(output) if is_array(x)]
        outputs.setdefault(path, []).extend(x for x in arrays if x.dtype.kind in "fc")

    # Each model gets a copy, which it may change.
    own = nested.map_leaves(lambda x: np.array(host_array(x)) if is_array(x) else x, batch)
    placed = place_batch(own, backend, device_of(bare), on_host)
    with layers.observing(bare, record):
        loss = _loss_in(loss_fn(bare, placed), backend)
        trained = {
            name: parameter
            for name, parameter in models.parameters(bare).items()
            if not models.is_frozen(parameter) and models.shape_of(parameter) is not None
        }
        found = layers.gradients(loss, list(trained.values()))
    gradients = {
        name: np.zeros(parameter.shape) if gradient is None else host_array(gradient)
        for (name, parameter), gradient in zip(trained.items(), found, strict=True)
    }
    return _Run(weights_of(backend, bare), outputs, host_array(loss).ravel(), gradients)


def _loss_in(result: Any, backend: str) -> Any:
    """The scalar in what an Updater's `loss_fn` may return: itself, a `Loss` or a tuple."""
    loss: Any = next((leaf for _, leaf in nested.leaves(result)), None)
    if registry.array_backend(loss) != backend or math.prod(loss.shape) != 1:
        shape = f" of shape {tuple(loss.shape)}" if hasattr(loss, "shape") else ""
        raise ArgumentError(
            f"compare: loss_fn returned a {type(loss).__qualname__}{shape} for the {backend} "
            "model. Return one differentiable number."
        )
    return loss


def _peak(values: HostArray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _relative_error(first: HostArray, second: HostArray, floor: float = 0.0) -> float:
    if first.shape != second.shape:
        return math.inf
    differing = first != second  # so that equal infinities agree, and NaN never does
    gaps = np.abs(first[differing].astype(np.result_type(first, np.float64)) - second[differing])
    return float(gaps.max(initial=0)) / (max(_peak(first), _peak(second), floor) or 1.0)


def _output_error(
    first: list[HostArray], second: list[HostArray], tolerance: float
) -> float | None:
    if len(first) == len(second) == 1 and first[0].shape == second[0].shape:
        if (error := _relative_error(first[0], second[0])) <= tolerance:
            return error
        # Axes of equal length, such as batch and time, may be in another order.
        orders = map(first[0].transpose, itertools.permutations(range(first[0].ndim)))
        return min(
            _relative_error(each, second[0]) for each in orders if each.shape == first[0].shape
        )
    if sum(x.size for x in first) != sum(x.size for x in second):
        return None
    # The models arrange these values differently, as when only one puts time first.
    ours, theirs = (np.sort(np.concatenate([[], *map(np.ravel, xs)])) for xs in (first, second))
    return _relative_error(ours, theirs)


def _errors(
    first: _Run, second: _Run, renamer: Renamer, skipped: list[str], tolerance: float
) -> Iterator[tuple[str, Quantity, float]]:
    source, keys = renamer.weights()
    outputs = {renamer.name(path): arrays for path, arrays in first.outputs.items()}
    with_state = names.by_layer(second.weights.tensors)
    for path, arrays in second.outputs.items():
        # Layers without state, such as activations, need not sit at the same paths.
        if path not in outputs or path not in with_state:
            continue
        if (error := _output_error(outputs[path], arrays, tolerance)) is None:
            skipped.append(path)
        else:
            yield path, "output", error
    yield "", "loss", _relative_error(first.loss, second.loss)

    gradients = _converted_gradients(first, second, source, keys)
    floor = _GRADIENT_FLOOR * max(map(_peak, second.gradients.values()), default=0.0)
    ran = {path: index for index, path in enumerate(second.outputs)}
    owners = {name: _owner(name, second.weights) for name in gradients}
    for name in sorted(gradients, key=lambda name: -ran.get(owners[name], -1)):
        error = _relative_error(gradients[name], second.gradients[name], floor)
        yield owners[name], "gradient", error


def _owner(name: str, weights: Weights) -> str:
    """The outermost layer of a framework's own that holds `name`, else the innermost of all."""
    holders = [path for path in names.parents(name) if path in weights.layers]
    built_in = (path for path in holders if weights.layers[path]["kind"] != "container")
    return next(built_in, holders[-1])


def _converted_gradients(
    first: _Run, second: _Run, source: Weights, keys: dict[str, str]
) -> dict[str, HostArray]:
    """The first model's gradients, as the second would hold them."""
    source, target = (dataclasses.replace(each, objects={}) for each in (source, second.weights))
    translation = translate(source, target, second.gradients)
    problems = list(dict.fromkeys(translation.refusals.values()))
    matched = {*translation.transforms, *translation.refusals}
    lone = [name for name in second.gradients if name not in matched]
    lone += [
        key for name, key in keys.items() if key in first.gradients and name not in translation.used
    ]
    if lone:
        problems.append(f"in only one of them: {names.listing(lone)}")
    if problems:
        raise StateError(
            "\n  ".join(["compare cannot pair the models' parameters:", *problems])
            + "\nWhere names differ, pass rename={'prefix in model_a': 'prefix in model_b'}."
        )
    converted = {}
    for name in second.gradients:
        transform = translation.transforms[name].gradient()
        if all(keys[each] in first.gradients for each in transform.sources):
            parts = [first.gradients[keys[each]] for each in transform.sources]
            converted[name] = transform.build(*parts)
    return converted
