"""Checks of the frames that a search or an alignment is given."""

import numpy as np

from xbackend._core.protocols import HostArray
from xbackend._kernels.problem import Int32Array
from xbackend.errors import ArgumentError

PADDING = -100.0  # transformers' Trainer pads logits with this.
_FRAMES_THAT_TELL = 10_000


def check_peaks(utterance: int, peaks: HostArray, first_frame: int = 0) -> None:
    """Refuse an utterance with a frame whose softmax is undefined, given each frame's maximum."""
    finite = np.isfinite(peaks)
    if not finite.all():
        frame = finite.argmin()
        raise ArgumentError(
            f"Frame {first_frame + frame} of utterance {utterance} has no best class: its largest "
            f"logit is {peaks[frame]}. If that frame is padding, pass input_lengths; otherwise the "
            "model has diverged or its input is not finite."
        )


def before_padding(peaks: HostArray) -> int:
    """The number of frames before the trailing ones of padding, given each frame's maximum."""
    real = np.flatnonzero(peaks != PADDING)
    return int(real[-1]) + 1 if len(real) else 0


def without_padding(logits: HostArray, frame_counts: Int32Array) -> Int32Array:
    """The frames of each utterance of (B, T, V), less those of padding at its end."""
    if not logits.size or PADDING not in logits[:, -1, 0].tolist():
        return frame_counts
    rows = zip(logits, frame_counts, strict=True)
    return np.array([before_padding(row[:count].max(axis=1)) for row, count in rows], np.int32)


def refuse_probabilities(
    logits: HostArray, frame_counts: Int32Array, allows_one_hot: bool = False
) -> None:
    """Their softmax is nearly flat, so a search would garble them. One utterance tells.

    Made-up logits of 0 and 1 are good enough to find a best path.
    """
    if not logits.size or (frame_counts[0] and not 0 <= logits.item(0) <= 1):
        return
    utterance = frame_counts.argmax()
    frames = logits[utterance, : min(frame_counts[utterance], _FRAMES_THAT_TELL)]
    if not (len(frames) and frames.shape[1] > 1 and frames[0].min() >= 0 and frames.min() >= 0):
        return
    if allows_one_hot and (frames % 1 == 0).all():
        return
    sums = frames.sum(axis=1)
    if sums[0] and ((abs(sums - 1) < 0.01) | (sums == 0)).all():
        raise ArgumentError(
            "The logits are probabilities: none is negative, and each frame sums to 1. Take their "
            "logarithm, or pass the model's output from before its softmax."
        )
