"""What an Updater counts, and its answer to a step that is not finite."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xbackend._training.losses import WeightedSums
from xbackend.errors import StateError, TrainingError

# This is a quarter of GradScaler's, which begins most runs with skipped steps.
_FIRST_LOSS_SCALE = 2.0**14
_SMALLEST_LOSS_SCALE = 2.0**-14
_STEPS_BEFORE_GROWTH = 2000


def first_loss_scale(precision: str, dtypes: Collection[str | None]) -> float | None:
    """Weights in float16 need one too, since a sum can overflow where a mean does not."""
    return _FIRST_LOSS_SCALE if precision == "float16" else 1.0 if "float16" in dtypes else None


@dataclass
class Progress:
    seed: int
    step: int = 0
    skipped_in_a_row: int = 0
    nonfinite_in_a_row: int = 0
    loss_scale: float | None = None  # None unless the precision needs one
    steps_at_this_scale: int = 0
    steps_tried: int = 0  # They were taken or skipped.

    def took_step(self) -> None:
        self.step += 1
        self.skipped_in_a_row = self.nonfinite_in_a_row = 0
        if self.loss_scale is not None:
            self.steps_at_this_scale += 1
            if self.steps_at_this_scale >= _STEPS_BEFORE_GROWTH:
                self.loss_scale, self.steps_at_this_scale = 2 * self.loss_scale, 0

    def met_nonfinite(self, ranks: Sequence[WeightedSums], norm: float, limit: int) -> None:
        """Halve the loss scale if that could be the cause. Else count, and stop at `limit`."""
        losses = [
            f"{sums.loss} on rank {rank}" for rank, sums in enumerate(ranks) if not sums.is_finite
        ]
        if not losses and self.loss_scale is not None and self.loss_scale > _SMALLEST_LOSS_SCALE:
            self.loss_scale, self.steps_at_this_scale = self.loss_scale / 2, 0
            return
        self.nonfinite_in_a_row = count = self.nonfinite_in_a_row + 1
        if count < limit:
            return
        reason = f"the loss is {', '.join(losses)}" if losses else f"the gradient's norm is {norm}"
        scope = f"{count} steps in a row were" if count > 1 else "A step was"
        raise TrainingError(
            f"{scope} not finite: at step {self.step + 1} {reason}. The model and the optimizer "
            f"are as they were after step {self.step}. Check the data for NaN, and lower the "
            "learning rate."
        )

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A loss scale carries over only between two runs that both have one."""
        counts = [each.name for each in dataclasses.fields(self) if each.name != "loss_scale"]
        saved = {"steps_tried": saved.get("step"), **saved}  # Format version 1 lacks it.
        scale = saved.get("loss_scale")
        whole = all(isinstance(saved.get(name), int) and saved[name] >= 0 for name in counts)
        if not whole or not (scale is None or (isinstance(scale, int | float) and scale > 0)):
            raise StateError(
                f"The saved progress, {dict(saved)}, is damaged. Load the model alone."
            )
        self.loss_scale = self.loss_scale and (scale or self.loss_scale)
        vars(self).update({name: saved[name] for name in counts})
