"""A call of a transducer loss, checked."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xbackend._core.arguments import is_within
from xbackend._kernels.problem import Problem
from xbackend._kernels.transducer.problem import (
    LONGEST_DURATION,
    MOST_DURATIONS,
    RECORD_FIELDS,
    TransducerProblem,
)
from xbackend._operations import arguments
from xbackend._operations.infeasible import Misfits
from xbackend._operations.objective import Objective, check_options
from xbackend.errors import ArgumentError

_FIX = (
    "A path ends with a blank that lands on the last frame's end, so it needs a frame, and "
    "durations that add up to the frames. Leave such utterances out, or allow durations of 0 and 1."
)


class TransducerArguments(NamedTuple):
    """The arguments of a transducer loss after its arrays, unchecked."""

    targets: Any
    input_lengths: Any
    target_lengths: Any
    blank: int
    durations: Sequence[int] | None
    sigma: float
    fastemit: float
    delay_penalty: float
    clamp: float | None
    reduction: str
    infeasible: str
    ignore_id: int
    normalize: bool
    # The rest is for a joiner.
    activation: str = "tanh"
    dropout: float = 0.0
    seed: Any = None
    product_dtype: str = "float32"


@dataclass(slots=True)
class JointShape(arguments.Shape):
    """Its classes are the tokens."""

    description: str = ""

    def __str__(self) -> str:
        return self.description

    def other_layout(self, fits: bool) -> str:
        return ""


def read_durations(given: Iterable[int] | None) -> tuple[int, ...]:
    """None gives none, for RNN-T."""
    if given is None:
        return ()
    listed = arguments.read_integers("durations", given)
    durations = tuple(listed.tolist()) if listed.ndim == 1 else ()
    is_valid = len(set(durations)) == len(durations) <= MOST_DURATIONS and any(durations)
    if not (is_valid and 0 <= min(durations) <= max(durations) <= LONGEST_DURATION):
        raise ArgumentError(
            f"durations is {given!r}. Pass up to {MOST_DURATIONS} different numbers of frames from "
            f"0 to {LONGEST_DURATION}, of which one is above 0; or None for RNN-T."
        )
    return durations


def _read_number(name: str, value: Any, lowest: float = 0) -> float:
    if isinstance(value, bool) or not is_within(value, lowest, 1e6):
        raise ArgumentError(f"{name} is {value!r}. Pass a number from {lowest:g} to 1e6.")
    return float(value)


def _read_clamp(clamp: Any) -> float:
    if clamp is not None and clamp != math.inf and not (is_within(clamp, 0) and clamp):
        raise ArgumentError(f"clamp is {clamp!r}. Pass a positive number, or None for no bound.")
    return math.inf if clamp is None else float(clamp)


def _fits(frames: int, labels: int, durations: Sequence[int]) -> bool:
    """Whether the labels' durations and one or more blanks' can add up to the frames."""
    sums, below = 1, (1 << frames) - 1  # Bit t says that a path can be at frame t.
    for _ in range(labels):
        before, sums = sums, 0
        for duration in durations:
            sums |= before << duration & below
        if sums == before:
            break
    for duration in filter(None, durations):
        while duration < frames:
            sums |= sums << duration & below
            duration *= 2
    return any(
        sums & below and sums << duration >> frames & 1 for duration in filter(None, durations)
    )


def _find_misfits(problem: Problem, durations: Sequence[int]) -> Misfits | None:
    is_free = not durations or {0, 1} <= set(durations)
    sizes = zip(problem.frame_counts.tolist(), problem.label_counts.tolist(), strict=True)
    faults = {
        utterance: f"has {labels} labels and {frames} frames"
        for utterance, (frames, labels) in enumerate(sizes)
        if (frames or labels) and not (frames and (is_free or _fits(frames, labels, durations)))
    }
    return Misfits("transducer", faults, _FIX) if faults else None


def read_objective(
    sizes: Sequence[int], source: str, call: TransducerArguments
) -> tuple[Objective, TransducerProblem]:
    """`sizes` is (B, T, U + 1, V), and `source` says which arrays have them."""
    check_options(call.reduction, call.infeasible, call.normalize)
    durations, (batch, frames, states, classes) = read_durations(call.durations), sizes
    tokens, described = classes - len(durations), f"{source} B={batch}, T={frames}, U+1={states}"
    described += f" and {tokens} tokens" if durations else f" and V={classes}"
    if min(states, tokens) < 1 or max(sizes) > arguments.LONGEST_AXIS:
        raise ArgumentError(
            f"The {described}. There must be a token, a state for the empty target, and no axis "
            "above 2**29."
        )
    sigma = _read_number("sigma", call.sigma)
    if sigma and not durations:
        raise ArgumentError(f"sigma is {sigma}, but it is an option of TDT. Pass durations too.")
    options = (
        bool(call.normalize),
        sigma,
        _read_number("fastemit", call.fastemit),
        _read_number("delay_penalty", call.delay_penalty, -1e6),
        _read_clamp(call.clamp),
    )
    shape = JointShape(batch, frames, tokens, "BTV", described)
    targets = arguments.read_problem(shape, *call[:4], call.ignore_id)
    if batch and (longest := targets.label_counts.max()) >= states:
        raise ArgumentError(
            f"The target of utterance {targets.label_counts.argmax()} has {longest} labels, but "
            f"the {described}. The predictor must give a state before the first label, and one "
            "after each."
        )
    misfits = _find_misfits(targets, durations)
    objective = Objective.of(targets, misfits, call.reduction, call.infeasible)
    cells = batch, frames, states
    return objective, TransducerProblem(objective.problem, cells, tokens, durations, *options)


def result_shapes(cells: Sequence[int], call: TransducerArguments) -> tuple[list[int], list[int]]:
    """Those of the loss and of the records."""
    fields = RECORD_FIELDS + len(call.durations or ())
    return list(cells[:1]) if call.reduction == "none" else [], [*cells, fields]
