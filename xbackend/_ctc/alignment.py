"""Forced alignment."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from xbackend._core.arguments import whole_number
from xbackend._core.protocols import Array, HostArray
from xbackend._ctc import frames
from xbackend._ctc.objective import find_misfits
from xbackend._kernels.alignment import cpu
from xbackend._kernels.problem import Problem
from xbackend._operations import arguments
from xbackend._text.hypothesis import Span
from xbackend.errors import ArgumentError


@dataclass(frozen=True)
class Alignment:
    """The most probable way to spell a target over an utterance's frames.

    Attributes:
        path: A class for each frame, blanks included. A wildcard's frames hold its id.
        spans: A `Span` for each label and wildcard of the target, in order.
        score: The path's log-probability. A frame of speech that the target leaves out counts as
            its likeliest class, less `wildcard_penalty`.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> (alignment,) = xb.ctc_align(np.log([[[0.1, 0.9], [0.8, 0.2]]]), [[1]])
        >>> alignment.path, f"{np.exp(alignment.score):.2f}"
        ([1, 0], '0.72')
    """

    path: list[int]
    spans: list[Span]
    score: float


def _read_wildcard(wildcard: Any, blank: int, padding: int | None) -> int:
    wildcard = whole_number("wildcard", wildcard)
    if wildcard in (blank, padding):
        fault = "the blank" if wildcard == blank else "ignore_id, which pads the targets"
    elif abs(wildcard) >= 2**31:
        fault = "too large for 32 bits"
    else:
        return wildcard
    raise ArgumentError(
        f"wildcard is {wildcard}, and that is {fault}. Use an id that the targets do not need, "
        "such as the number of classes."
    )


def _read_penalty(penalty: Any) -> float:
    if isinstance(penalty, bool) or not isinstance(penalty, Real) or not float(penalty) >= 0:
        raise ArgumentError(
            f"wildcard_penalty is {penalty!r}. Pass a number, 0 or more: it is subtracted from the "
            "log-probability of each frame of speech that the target leaves out."
        )
    return float(penalty)


def _take_out(wildcard: int | None, given: Problem) -> tuple[Problem, list[list[int]]]:
    """The problem without its wildcards, and the number of labels before each wildcard."""
    counts = given.label_counts.tolist()
    places: list[list[int]] = [[] for _ in counts]
    if wildcard is None:
        return given, places
    is_wildcard, utterance, first = given.labels == wildcard, 0, 0
    for at in is_wildcard.nonzero()[0].tolist():
        while at >= first + counts[utterance]:
            utterance, first = utterance + 1, first + counts[utterance]
        places[utterance].append(at - first - len(places[utterance]))
    left = np.array([count - len(own) for count, own in zip(counts, places, strict=True)], np.int32)
    return Problem(given.frame_counts, left, given.labels[~is_wildcard], given.blank), places


def _gap_flags(problem: Problem, wildcards: list[list[int]], free_ends: bool) -> HostArray:
    """A wildcard makes a gap of the blank between its neighbours."""
    gaps, first = [], 0
    for count, places in zip(problem.label_counts.tolist(), wildcards, strict=True):
        gaps += [first + place for place in ([0, *places, count] if free_ends else places)]
        first += count + 1
    flags = np.zeros(first, bool)
    flags[gaps] = True
    return flags


def _alignment(target: HostArray, blank: int, path: cpu.Paths) -> Alignment:
    states, scores = path.states, path.scores
    classes = np.full(2 * len(target) + 1, blank)
    classes[1::2] = target
    label_states = np.arange(1, len(classes), 2)
    starts, ends = (np.searchsorted(states, label_states + after) for after in (0, 1))
    confidences = np.bincount(states, np.exp(scores), len(classes))[1::2] / (ends - starts)
    spans = map(Span, target.tolist(), starts.tolist(), ends.tolist(), confidences.tolist())
    return Alignment(classes[states].tolist(), list(spans), sum(scores.tolist(), 0.0))


def _put_back(wildcard: int, places: list[int], plain: Alignment, left_out: HostArray) -> Alignment:
    """A wildcard spans the speech in its gap. Of several in a row, the first takes all of it."""
    path, labels, is_speech = plain.path.copy(), plain.spans, left_out.tobytes()
    spans: list[Span] = []
    done = 0
    for place in places:
        spans += labels[done:place]
        done = place
        start = end = spans[-1].end if spans else 0
        gap = start, labels[place].start if place < len(labels) else len(path)
        if (first := is_speech.find(True, *gap)) >= 0:
            start, end = first, is_speech.rfind(True, *gap) + 1
            path[start:end] = [wildcard] * (end - start)
        spans.append(Span(wildcard, start, end, 0.0))
    return Alignment(path, spans + labels[done:], plain.score)


def ctc_align(
    logits: Array,
    targets: Any,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *,
    blank: int = 0,
    layout: arguments.Layout = "BTV",
    ignore_id: int = -1,
    free_ends: bool = False,
    wildcard: int | None = None,
    wildcard_penalty: float = 1.0,
) -> list[Alignment]:
    """Return the most probable alignment of each target, found exactly and on the CPU.

    Args:
        logits: Unnormalised scores of any framework, on any device.
        targets: Padded (B, L), a list of B sequences, or flat with `target_lengths`.
        input_lengths: (B,) frames of each utterance; all T by default.
        target_lengths: (B,) labels of each target. By default, trailing `ignore_id` is padding.
        blank: The blank's class. A negative one counts from the end.
        layout: The logits' axes: B utterances, T frames and V classes.
        ignore_id: The value that pads `targets`.
        free_ends: Whether there may be speech before and after what the target spells.
        wildcard: An id, such as V, that stands in a target for any stretch of frames, or none.
        wildcard_penalty: What each frame of speech costs, in nats, that a wildcard or a free end
            takes. Silence costs nothing.

    Returns:
        An `Alignment` for each utterance. A target that has none is a `ValueError`.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> xb.ctc_align(np.eye(3)[[[1, 1, 0, 2]]], [[1, 2]])[0].path
        [1, 1, 0, 2]
        >>> logits = 9 * np.eye(4)[[[3, 1, 0, 3, 0, 3, 2]]]
        >>> xb.ctc_align(logits, [[1, 4, 2]], wildcard=4, free_ends=True)[0].path
        [0, 1, 0, 4, 4, 4, 2]
    """
    backend = arguments.backend_for(logits)
    shape = arguments.Shape.of(logits.shape, layout)
    penalty = _read_penalty(wildcard_penalty)
    if wildcard is not None:
        padding = ignore_id if target_lengths is None else None
        wildcard = _read_wildcard(wildcard, shape.read_blank(blank), padding)
    host = arguments.batch_major(arguments.host_logits(logits), layout)
    counts = frames.without_padding(host, shape.read_frame_counts(input_lengths))
    frames.refuse_probabilities(host, counts, allows_one_hot=True)
    problem = arguments.read_problem(
        shape, targets, counts, target_lengths, blank, ignore_id, wildcard
    )
    problem, wildcards = _take_out(wildcard, problem)
    if misfits := find_misfits(problem):
        raise misfits.refusal()
    has_gaps = free_ends or any(wildcards)
    gaps = cpu.Gaps(_gap_flags(problem, wildcards, free_ends), penalty) if has_gaps else None
    paths = cpu.best_paths(host, problem, gaps, backend.threads())
    alignments = []
    for utterance, target in enumerate(problem.targets()):
        path = paths.of(utterance, counts[utterance])
        if -1 in path.states[:1]:
            frames.check_peaks(utterance, host[utterance, : counts[utterance]].max(axis=1))
            raise ArgumentError(
                f"The target of utterance {utterance} has no alignment: every path crosses a logit "
                "of -inf. Unmask the target's labels and the blank."
            )
        alignment = _alignment(target, problem.blank, path)
        if wildcard is not None and wildcards[utterance]:
            alignment = _put_back(wildcard, wildcards[utterance], alignment, path.left_out)
        alignments.append(alignment)
    return alignments
