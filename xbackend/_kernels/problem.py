"""A CTC problem after validation: what every kernel, on every device, starts from."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Int32Array = npt.NDArray[np.int32]


@dataclass(slots=True)
class Problem:
    """Contiguous host arrays that belong to the problem alone.

    Every label is a class other than `blank`, and every target fits in its frames: an utterance
    whose target does not fit is given no frames and no labels, so its loss and gradient are 0.
    """

    frame_counts: Int32Array  # (B,)
    label_counts: Int32Array  # (B,)
    labels: Int32Array  # the targets end to end
    blank: int

    def targets(self) -> list[Int32Array]:
        ends = np.cumsum(self.label_counts).tolist()
        return [self.labels[start:end] for start, end in zip([0, *ends], ends, strict=False)]
