"""Prefix scores, for a joint CTC/attention search."""

from collections.abc import Iterable
from typing import Any, Generic

import numpy as np

from xbackend._core.arguments import whole_number
from xbackend._core.placement import device_of
from xbackend._core.protocols import HostArray
from xbackend._ctc.frames import check_peaks, refuse_probabilities, without_padding
from xbackend._kernels.prefix_scoring import cpu
from xbackend._operations import arguments
from xbackend._operations.arguments import Layout, Logits, Shape
from xbackend.errors import ArgumentError, UnsupportedTypeError


class CTCPrefixScorer(Generic[Logits]):
    """Scores the labels that may follow each hypothesis, exactly and on the CPU.

    A hypothesis is an opaque state, which knows its utterance. Keep states in a list, and reorder,
    repeat or drop them as the search needs. One stays valid for as long as you hold it.

    Args:
        logits: Unnormalised scores of any framework, on any device. The scorer copies them.
        input_lengths: (B,) frames of each utterance; all T by default.
        blank: The blank's class. A negative one counts from the end.
        eos: The class that ends a transcript. By default the blank stands for it.
        layout: The logits' axes: B utterances, T frames and V classes.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> scorer = xb.CTCPrefixScorer(np.log([[[0.1, 0.8, 0.1], [0.5, 0.1, 0.4]]]))
        >>> states = scorer.start()
        >>> np.exp(scorer.score(states)).round(2)  # an empty transcript, "1..." and "2..."
        array([[0.05, 0.81, 0.14]])
        >>> states = scorer.advance(states, [1])
        >>> np.exp(scorer.score(states, [[0, 2]])).round(2)  # "1" and "1 2..."
        array([[0.49, 0.32]])
    """

    _conventions = cpu.Conventions()  # the drop-ins have ESPnet's

    def __init__(
        self,
        logits: Logits,
        input_lengths: Any = None,
        *,
        blank: int = 0,
        eos: int | None = None,
        layout: Layout = "BTV",
    ) -> None:
        self._backend = arguments.backend_for(logits)
        host = arguments.host_logits(logits)
        self._shape = shape = Shape.of(host.shape, layout)
        blank = shape.read_blank(blank)
        eos = blank if eos is None else whole_number("eos", eos)
        if not -shape.classes <= eos < shape.classes:
            raise ArgumentError(
                f"eos is {eos}, but {shape}. Use 0 to {shape.classes - 1}. If only the decoder has "
                "a class for it, leave eos out and read its score in the blank's place."
            )
        self._device, self._dtype = device_of(logits), host.dtype
        self._kernel = cpu.PrefixScorer(
            shape.batch, shape.classes, host.dtype, blank, eos % shape.classes, self._conventions
        )
        self._add_frames(host, shape, input_lengths)

    def start(self) -> list[object]:
        """Return the state of the empty hypothesis, for each utterance."""
        return self._kernel.start()

    def score(self, states: Iterable[object], candidates: Any = None) -> Logits:
        """Return the log-probability that the transcript starts with each hypothesis and label.

        For `eos` it is that of the hypothesis as the whole transcript. What cannot be, such as a
        blank that is not `eos`, gets -inf.

        Args:
            states: N states, of any of the utterances.
            candidates: (N, K) classes to score for each state; all V by default.

        Returns:
            (N, K) scores in the logits' framework and on their device, with no autograd. They are
            float64 for float64 logits, and otherwise float32.
        """
        held = _hold(states)
        if candidates is not None:
            candidates = _read_classes("candidates", candidates, len(held), rank=2)
        try:
            scores = self._kernel.score(held, candidates, self._backend.threads())
        except ValueError:
            raise self._refusal("candidates", candidates) from None
        return self._backend.constant(scores, self._device)

    def advance(self, states: Iterable[object], labels: Any) -> list[object]:
        """Return the state of each hypothesis with one more label. Call it for survivors only.

        Args:
            states: N states, which stay as they are.
            labels: (N,) classes, scored before or not. After `eos` or a blank all scores are -inf.

        Returns:
            N new states.
        """
        held = _hold(states)
        labels = _read_classes("labels", labels, len(held), rank=1)
        try:
            return self._kernel.advance(held, labels, self._backend.threads())
        except ValueError:
            raise self._refusal("labels", labels) from None

    def extend(self, logits: Logits, input_lengths: Any = None) -> None:
        """Add frames to the end of each utterance. Every state then scores over all the frames.

        Args:
            logits: The new frames alone, in the layout of the first ones.
            input_lengths: (B,) new frames of each utterance; all of them by default.
        """
        arguments.backend_for(logits)
        host, first = arguments.host_logits(logits), self._shape
        shape = Shape.of(host.shape, first.layout)
        if (shape.batch, shape.classes) != (first.batch, first.classes):
            raise ArgumentError(
                f"The new {shape}, but the scorer's {first}. B and V must stay the same; give an "
                "utterance that has no new frames a length of 0."
            )
        if host.dtype != self._dtype:
            raise ArgumentError(
                f"The new logits would be scored in {host.dtype}, but the scorer's are in "
                f"{self._dtype}. Pass all frames in one dtype."
            )
        self._add_frames(host, shape, input_lengths)

    def _add_frames(self, host: HostArray, shape: Shape, input_lengths: Any) -> None:
        logits = arguments.batch_major(host, shape.layout)
        frame_counts = without_padding(logits, shape.read_frame_counts(input_lengths))
        refuse_probabilities(logits, frame_counts)
        if self._kernel.extend(logits, frame_counts, self._backend.threads()):
            return
        for utterance, frames in enumerate(frame_counts):
            check_peaks(utterance, logits[utterance, :frames].max(axis=1))
        raise ArgumentError(
            "The logits changed while the scorer read them. Let no other thread write to them."
        )

    def _refusal(self, name: str, classes: HostArray | None) -> ArgumentError:
        highest = self._shape.classes - 1
        if classes is not None and len(outside := np.argwhere((classes < 0) | (classes > highest))):
            return ArgumentError(
                f"{name}{outside[0].tolist()} is {classes[tuple(outside[0])]}, which is outside 0 "
                f"to {highest} ({self._shape}). Pass classes of the logits, with no padding."
            )
        return ArgumentError(
            "states holds something that is no state of this scorer. Pass what its own start() "
            "and advance() returned."
        )


def _hold(states: Iterable[object]) -> tuple[object, ...]:
    if not isinstance(states, Iterable):
        raise UnsupportedTypeError(
            f"states is a {type(states).__qualname__}. Pass a list of states, even for one."
        )
    return tuple(states)


def _read_classes(name: str, given: Any, count: int, rank: int) -> HostArray:
    classes = arguments.read_integers(name, given)
    if classes.shape == (0,) and count == 0:
        return np.empty((0,) * rank, np.int64)
    if classes.ndim != rank or len(classes) != count:
        wanted = f"({count}, K), a row" if rank == 2 else f"({count},), a label"
        raise ArgumentError(
            f"{name} has shape {classes.shape}. Pass shape {wanted} for each state."
        )
    return np.ascontiguousarray(classes, np.int64)
