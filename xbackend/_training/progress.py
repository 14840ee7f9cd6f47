"""What an Updater counts, and its answer to a step that is not finite."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xbackend.errors import StateError

# The gradient is that of a sum, so a modest scale does what 65536 does for a mean.
FIRST_LOSS_SCALE = 2.0**10
_SMALLEST_LOSS_SCALE = 2.0**-14
_STEPS_BEFORE_GROWTH = 2000


@dataclass
class Progress:
    seed: int
    step: int = 0
    nonfinite_in_a_row: int = 0
    loss_scale: float | None = None  # None unless the precision needs one
    steps_at_this_scale: int = 0

    def took_step(self) -> None:
        self.step += 1
        self.nonfinite_in_a_row = 0
        if self.loss_scale is not None:
            self.steps_at_this_scale += 1
            if self.steps_at_this_scale >= _STEPS_BEFORE_GROWTH:
                self.loss_scale, self.steps_at_this_scale = 2 * self.loss_scale, 0

    def lower_scale(self) -> bool:
        """True if the scale could have caused an overflow, and has been halved."""
        if self.loss_scale is None or self.loss_scale <= _SMALLEST_LOSS_SCALE:
            return False
        self.loss_scale, self.steps_at_this_scale = self.loss_scale / 2, 0
        return True

    def resumed(self, saved: Mapping[str, Any]) -> "Progress":
        """A loss scale carries over only between two runs that both have one."""
        counts = ("seed", "step", "nonfinite_in_a_row", "steps_at_this_scale")
        scale = saved.get("loss_scale")
        whole = all(isinstance(saved.get(name), int) and saved[name] >= 0 for name in counts)
        if not whole or not (scale is None or (isinstance(scale, int | float) and scale > 0)):
            raise StateError(
                f"The saved progress, {dict(saved)}, is damaged. Load the model alone."
            )
        return dataclasses.replace(
            self,
            loss_scale=self.loss_scale and (scale or self.loss_scale),
            **{name: saved[name] for name in counts},
        )
