"""Turns `chainer.report` calls inside `loss_fn` into stats, which cover all replicas."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import chainer
import numpy as np

from xbackend._core.protocols import Model
from xbackend._training.evaluation import Evaluation
from xbackend._training.losses import Loss, Ratio, WeightedSums, as_loss, is_scalar
from xbackend._training.step import Step

# Marks a stat that was reported with no observer, and so goes under no "main/".
_UNOBSERVED = "/"


class _ReplicaReporter(chainer.Reporter):
    """Names links by their place in one replica. Any other observer stands for the model."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model

    def _prefix(self, observer: Any) -> str:
        if observer is None:
            return _UNOBSERVED
        links = (
            self._model.namedlinks(skipself=True) if isinstance(self._model, chainer.Link) else ()
        )
        return next((f"{path[1:]}/" for path, link in links if link is observer), "")

    def report(self, values: Mapping[str, Any], observer: Any = None) -> None:
        prefix = self._prefix(observer)
        self.observation.update({prefix + name: value for name, value in values.items()})


class WeightedValue(tuple[float, float]):
    """A Trainer's summaries read a pair as a value and its weight. `float` gives the value."""

    def __float__(self) -> float:
        return self[0]


def observation(result: Step | Evaluation, stats: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names that a Trainer gives them."""
    terms = {f"loss/{name}": mean for name, mean in result.terms.items() if not math.isnan(mean)}
    return _keyed({"loss": result.loss, **terms, **stats})


def _keyed(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name[1:] if name.startswith(_UNOBSERVED) else f"main/{name}": value
        for name, value in values.items()
    }


def _is_stat(value: Any) -> bool:
    return isinstance(value, Ratio) or is_scalar(value)


def _as_variable(mean: Any, original: Any) -> chainer.Variable:
    """The mean over all replicas, on the graph of one of them."""
    is_variable = isinstance(original, chainer.Variable)
    dtype = original.dtype if is_variable and original.dtype.kind == "f" else np.float32
    variable = chainer.Variable(np.array(float(mean), dtype))
    if is_variable and original.creator_node is not None:
        variable.creator_node = original.creator_node
    return variable


class Reports:
    """Stands for `loss_fn`, and keeps what the first share of a step has reported."""

    def __init__(self, loss_fn: Callable[[Model, Any], Any]) -> None:
        self._loss_fn = loss_fn
        self._first: dict[str, Any] = {}

    def __call__(self, model: Model, batch: Any) -> Loss:
        reporter = _ReplicaReporter(model)
        with reporter:
            loss = as_loss(self._loss_fn(model, batch))
        if not self._first and chainer.config.enable_backprop:
            reported = _keyed({"loss": loss.value, **reporter.observation})
            self._first = {key: _kept(value) for key, value in reported.items()}
        stats = {name: value for name, value in reporter.observation.items() if _is_stat(value)}
        return Loss(loss.value, loss.weight, {**stats, **(loss.stats or {})})

    def forget(self) -> None:
        self._first = {}

    def of_step(self, step: Step, sums: WeightedSums) -> dict[str, Any]:
        observed: dict[str, Any] = {"main/skipped": float(step.skipped)}
        wants_graph = chainer.config.keep_graph_on_report  # DumpGraph sets this for one iteration.
        if step.skipped and not wants_graph:  # One NaN would spoil a whole interval's mean.
            return observed
        stats: dict[str, Any] = {"grad_norm": step.grad_norm, **step.stats}
        for name in sums.ratios:  # With these weights, an interval's mean is sum over sum.
            value, denominator = stats.pop(name), sums.stats[name][1]
            if denominator:
                stats[name] = WeightedValue((value, denominator))
        observed |= observation(step, stats)
        for key in {"main/loss", *self._first} & observed.keys() if wants_graph else ():
            if not isinstance(observed[key], WeightedValue):
                observed[key] = _as_variable(observed[key], self._first.get(key))
        return observed

    def as_they_came(self, observed: dict[str, Any]) -> dict[str, Any]:
        """A variable is one again, and what has no mean is the first share's, as in Chainer."""
        result = dict(observed)
        for key, value in self._first.items():
            if not _is_stat(value):
                result[key] = value
            elif isinstance(value, chainer.Variable) and isinstance(observed.get(key), float):
                result[key] = _as_variable(observed[key], value)
        return result


def _kept(value: Any) -> Any:
    """It holds no graph, unless the Trainer wants one."""
    if isinstance(value, chainer.Variable):
        keeps = chainer.config.keep_graph_on_report
        return value if keeps else chainer.Variable(value.array, requires_grad=False)
    return value.detach() if hasattr(value, "detach") else value
