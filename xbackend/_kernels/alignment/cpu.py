"""The best paths of NumPy arrays indexed (B, T, V): by the C++ kernel, or without it by NumPy."""

from typing import NamedTuple

import numpy as np

from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import Threads
from xbackend._kernels.numpy_lattice import NumpyLattice
from xbackend._kernels.problem import Problem, run_native
from xbackend._native import memory


class Gaps(NamedTuple):
    """The blanks that also take speech which the target leaves out. viterbi.h has the rule."""

    flags: HostArray  # a bool for each of a target's L + 1 blanks, with the targets end to end
    penalty: float


class Paths(NamedTuple):
    """Arrays over frames: (B, T), or (T,) for one utterance."""

    states: HostArray  # 2i + 1 is label i, and the even ones are blanks; -1 if there is no path
    scores: HostArray  # log-probabilities, less the penalty where `left_out`
    left_out: HostArray  # whether a gap took the frame as speech

    def of(self, utterance: int, frames: int) -> "Paths":
        real = utterance, slice(frames)
        return Paths(self.states[real], self.scores[real], self.left_out[real])


def best_paths(logits: HostArray, problem: Problem, gaps: Gaps | None, threads: Threads) -> Paths:
    paths = Paths(
        memory.allocate(logits.shape[:2], np.dtype(np.int32)),
        memory.allocate(logits.shape[:2], np.dtype(np.float64)),
        np.zeros(logits.shape[:2], bool),
    )
    rest = np.empty(len(logits)), paths.states, paths.scores
    if run_native(
        "align", threads, logits, problem, *rest, *(*gaps, paths.left_out) if gaps else ()
    ):
        return paths
    first = 0
    for b, target in enumerate(problem.targets()):
        frames, blanks = problem.frame_counts[b], slice(first, first + len(target) + 1)
        own = Gaps(gaps.flags[blanks], gaps.penalty) if gaps else Gaps(np.zeros(0, bool), 0.0)
        with np.errstate(all="ignore"):
            _NumpyViterbi(logits[b, :frames], target, problem.blank, own).fill(paths.of(b, frames))
        first = blanks.stop
    return paths


class _NumpyViterbi(NumpyLattice):
    def __init__(self, logits: HostArray, target: HostArray, blank: int, gaps: Gaps) -> None:
        super().__init__(logits, target, blank)
        self.gap_states, self.penalty = 2 * np.flatnonzero(gaps.flags), gaps.penalty
        self.is_speech = self.peaks - logits[:, blank] > gaps.penalty

    def emissions(self, frame: int) -> HostArray:
        scores = super().emissions(frame)
        if len(self.gap_states) and self.is_speech[frame]:
            costs = self.numbers.encode(np.array([self.log_totals[frame], self.penalty]))
            scores[self.gap_states] = -costs[0] - costs[1]
        return scores

    def fill(self, path: Paths) -> None:
        if not self.has_nan:
            self.solve(best_only=True)
        if self.has_nan or not self.possible:
            path.states[...] = -1
            return
        state, reach = len(self.classes) - 1, 1
        for frame, forward in self.backwards():
            # Of equally good states, the latest, as in the native kernel.
            state = max(range(state, max(0, state - reach) - 1, -1), key=forward.__getitem__)
            reach = 2 if state >= 2 and self.may_skip[state - 2] else 1
            path.states[frame] = state
        path.left_out[...] = self.is_speech & np.isin(path.states, self.gap_states)
        chosen = self.logits[np.arange(len(self.logits)), self.classes[path.states]]
        below_peak = np.where(path.left_out, -self.penalty, chosen - self.peaks)
        path.scores[...] = below_peak - self.log_totals
