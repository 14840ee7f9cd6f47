"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from xbackend._core import arguments, registry
from xbackend._core.protocols import Array, Model
from xbackend._distributed.world import World
from xbackend.errors import ArgumentError, TrainingError


class MovingAverage:
    """The mean of the weights after each step, in which those of k steps ago count `decay**k`."""

    def __init__(self, decay: float | None, model: Model, world: World) -> None:
        if decay is not None and not (arguments.is_within(decay, 0, 1) and decay != 1):
            raise ArgumentError(
                f"ema is {decay!r}. Pass a decay from 0 up to, but not including, 1, such as 0.999."
            )
        self.decay = None if decay is None else float(decay)
        self._backend = registry.lookup(world.backend)
        self._model, self._device = model, world.device
        self._parameters: dict[str, Array] = {}
        self._averages: dict[str, Array] = {}
        self._mass = 0.0  # The sum of those factors, times 1 - decay. It grows towards 1.
        self._is_in_the_model = False

    def _start(self, trained: Mapping[str, Array]) -> None:
        if new := {k: each for k, each in trained.items() if self._parameters.get(k) is not each}:
            with self._backend.multi_tensor.on(self._device):
                averages = self._backend.multi_tensor.start_averages(list(new.values()))
            self._parameters.update(new)
            self._averages.update(zip(new, averages, strict=True))

    @contextlib.contextmanager
    def following(self, trained: Mapping[str, Array]) -> Iterator[None]:
        """The optimizers step inside this."""
        if self.decay is not None and self._mass:
            self._start(trained)  # A parameter that thaws has had this value all along.
        yield
        if self.decay is None:
            return
        self._start(trained)
        self._mass = self.decay * self._mass + (1 - self.decay)
        averages, parameters = list(self._averages.values()), list(self._parameters.values())
        if averages:
            with self._backend.multi_tensor.on(self._device):
                self._backend.multi_tensor.blend(
                    averages, parameters, 1 - (1 - self.decay) / self._mass
                )

    @contextlib.contextmanager
    def in_the_model(self) -> Iterator[None]:
        if self.decay is None:
            raise ArgumentError("averaged() needs a moving average. Give the Updater ema=0.999.")
        multi_tensor, parameters = self._backend.multi_tensor, list(self._parameters.values())
        was_in_the_model, self._is_in_the_model = self._is_in_the_model, True
        with multi_tensor.on(self._device):
            weights = multi_tensor.start_averages(parameters)
            multi_tensor.assign(parameters, list(self._averages.values()))
        try:
            yield
        finally:
            with multi_tensor.on(self._device):
                multi_tensor.assign(parameters, weights)
            self._is_in_the_model = was_in_the_model

    def require_own_weights(self, action: str) -> None:
        if self._is_in_the_model:
            raise TrainingError(
                f"Cannot {action} inside `with updater.averaged():`, where the model does not hold "
                "the weights that are trained. Do that outside it. To export the average, call "
                "save(path, updater.model) inside."
            )

    def state_dict(self) -> dict[str, Any] | None:
        state = {"decay": self.decay, "mass": self._mass, "weights": dict(self._averages)}
        return None if self.decay is None else state

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> None:
        """An average that was stored without its mass counts as a whole one."""
        values = saved["weights"] if saved else {}
        self._mass = saved.get("mass", 1.0) if saved and values else 0.0
        by_identity: dict[int, tuple[str, Array]] = {}
        for name, parameter in self._backend.models.parameters(self._model).items():
            if name in values:
                by_identity.setdefault(id(parameter), (name, parameter))
        self._parameters, self._averages = {}, {}
        self._start(dict(by_identity.values()))
        with self._backend.multi_tensor.on(self._device):
            for name, average in self._averages.items():
                average[...] = self._backend.arrays.convert(values[name], self._device)
