"""The transducer's search on NumPy arrays. It exists only in C++."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xbackend._core.protocols import HostArray
from xbackend._kernels.problem import with_contiguous_frames
from xbackend._kernels.text.native import Found, KeptSpans
from xbackend._native import extension


class Settings(NamedTuple):
    scorer: object
    durations: Sequence[int]
    beam: int
    blank: int
    tokens: int
    max_symbols: int
    prune: float


class Request(NamedTuple):
    """What the networks must compute next. A row is a place in tables of the predictions."""

    capacity: int  # the rows that the tables must have
    predictions: int
    # End to end: each prediction's parent's row, its label and its row; each join's frame and row.
    numbers: HostArray


def build() -> str:
    """The name of the build to run. It raises if there is none."""
    return extension.native_build("TransducerDecoder")


class Search:
    """That of a batch, or of one stream."""

    def __init__(self, settings: Settings, utterances: int) -> None:
        durations = np.array(settings.durations, np.int32)
        options = build(), settings.scorer, durations, *settings[2:], utterances
        self._handle, self._frames = extension.native.search_start(*options), [0] * utterances

    def extend(self, utterance: int, first: int, count: int) -> None:
        """Give it `count` more frames, which the joins call by numbers from `first` on."""
        extension.native.search_extend(self._handle, utterance, first, count)
        self._frames[utterance] += count

    def ask(self) -> Request | None:
        capacity, predictions, numbers = extension.native.search_ask(self._handle)
        return Request(capacity, predictions, np.frombuffer(numbers, np.int64)) if numbers else None

    def answer(self, logits: HostArray) -> int | None:
        """Take the joins' logits. The result is the first that has no softmax, if there is one."""
        return extension.native.search_answer(self._handle, with_contiguous_frames(logits))

    def best(self, utterance: int, count: int) -> list[Found]:
        native, frames = extension.native, self._frames[utterance]
        read = functools.partial(native.search_spans, self._handle, utterance, frames)
        found = native.search_best(self._handle, utterance, count)
        return [(score, own, lm, KeptSpans(read, kept)) for score, own, lm, kept in found]
