"""The C++ prefix scorer, over NumPy arrays. It has no NumPy form."""

import math
from typing import Any, NamedTuple

from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import Threads
from xbackend._kernels.problem import Int32Array, with_contiguous_frames
from xbackend._native import memory
from xbackend._native.extension import native, native_build

_STATE_BYTES_PER_FRAME = 32


class Conventions(NamedTuple):
    """What a score means. `PrefixOptions` in scorer.h describes the fields."""

    normalize: bool = True
    increments: bool = False
    by_class: bool = False
    silent: bool = False
    floor: float = -math.inf


class PrefixScorer:
    """Labels are contiguous int64. A bad one, or a bad state, is a bare ValueError."""

    def __init__(
        self, batch: int, classes: int, dtype: Any, blank: int, eos: int, conventions: Conventions
    ) -> None:
        build = native_build("CTCPrefixScorer")
        self._dtype, self._classes, self._by_class = dtype, classes, conventions.by_class
        self._frames = 0  # no utterance has more
        self._handle = native.prefix_scorer(
            build, dtype.itemsize, batch, classes, blank, eos, *conventions
        )

    def extend(self, logits: HostArray, frame_counts: Int32Array, threads: Threads) -> bool:
        """Add (B, T, V) logits. If a frame has no softmax, add nothing and return False."""
        counts = frame_counts.tolist()
        needed = sum(counts) * self._classes * self._dtype.itemsize
        with memory.claim(needed, "the prefix scorer's copy of the logits"):
            frames = with_contiguous_frames(logits)
            added = native.prefix_extend(self._handle, *threads, frames, frame_counts)
        self._frames += max(counts, default=0) * added
        return added

    def start(self) -> list[Any]:
        return native.prefix_start(self._handle)

    def advance(self, states: tuple[Any, ...], labels: HostArray, threads: Threads) -> list[Any]:
        with memory.claim(len(states) * self._frames * _STATE_BYTES_PER_FRAME, "the new prefixes"):
            return native.prefix_advance(self._handle, *threads, states, labels)

    def score(
        self, states: tuple[Any, ...], candidates: HostArray | None, threads: Threads
    ) -> HostArray:
        width = self._classes if candidates is None or self._by_class else candidates.shape[1]
        scores = memory.allocate((len(states), width), self._dtype)
        native.prefix_score(self._handle, *threads, states, candidates, scores)
        return scores
