"""Best-path decoding."""

from typing import Any

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._core.protocols import Array, HostArray
from xbackend._ctc.frames import PADDING, before_padding, check_peaks
from xbackend._operations.arguments import Layout, Shape, backend_for, batch_major, check_dtype


def best_classes(logits: Array) -> tuple[HostArray, HostArray]:
    """`Operations.best_classes` for a NumPy or CuPy array."""
    check_dtype(logits.dtype)
    if isinstance(logits, np.ndarray):
        classes = logits.argmax(axis=2)  # the first NaN, where there is one
        return classes, np.take_along_axis(logits, classes[..., None], axis=2)[..., 0]
    with cupy_arrays.on_device_of(logits):
        classes, peaks = logits.argmax(axis=2), logits.max(axis=2)
        return cupy_arrays.to_numpy(classes), cupy_arrays.to_numpy(peaks)


def ctc_greedy_decode(
    logits: Array, input_lengths: Any = None, *, blank: int = 0, layout: Layout = "BTV"
) -> list[list[int]]:
    """Return each utterance's labels: the best class of each frame, less repeats and blanks.

    Args:
        logits: Scores of any framework, on any device. Of equal ones, the lowest class wins.
        input_lengths: (B,) frames of each utterance; all T by default.
        blank: The blank's class. A negative one counts from the end.
        layout: The logits' axes: B utterances, T frames and V classes.

    Returns:
        A list of labels for each utterance.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> xb.ctc_greedy_decode(np.eye(3)[[[1, 1, 0, 1, 2]]])
        [[1, 1, 2]]
    """
    backend = backend_for(logits)
    shape = Shape.of(logits.shape, layout)
    blank, frame_counts = shape.read_blank(blank), shape.read_frame_counts(input_lengths)
    classes, peaks = (batch_major(each, layout) for each in backend.best_classes(logits))
    decoded = []
    for utterance, frames in enumerate(frame_counts):
        check_peaks(utterance, peaks[utterance, :frames])
        if frames and peaks[utterance, frames - 1] == PADDING:
            frames = before_padding(peaks[utterance, :frames])
        path = classes[utterance, :frames]
        emits = path != blank
        emits[1:] &= path[1:] != path[:-1]
        decoded.append(path[emits].tolist())
    return decoded
