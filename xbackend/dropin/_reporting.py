"""Turns `chainer.report` calls inside `loss_fn` into stats, which cover all replicas."""

from collections.abc import Callable, Mapping
from typing import Any

import chainer

from xbackend._core.protocols import Model
from xbackend._training.losses import Loss, as_loss, is_scalar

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
        self.observation.update(
            {prefix + name: value for name, value in values.items() if is_scalar(value)}
        )


def with_reports(loss_fn: Callable[[Model, Any], Any]) -> Callable[[Model, Any], Loss]:
    def reporting(model: Model, batch: Any) -> Loss:
        reporter = _ReplicaReporter(model)
        with reporter:
            loss = as_loss(loss_fn(model, batch))
        return Loss(loss.value, loss.weight, {**reporter.observation, **(loss.stats or {})})

    return reporting


def observation(loss: float, stats: Mapping[str, float]) -> dict[str, float]:
    """Under the names that a Trainer gives them."""
    return {
        name[1:] if name.startswith(_UNOBSERVED) else f"main/{name}": value
        for name, value in {"loss": loss, **stats}.items()
    }
