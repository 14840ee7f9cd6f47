"""ESPnet's CTC prefix scorers: `CTCPrefixScorer` for its search classes, and `CTCPrefixScore`.

Example:
    >>> import numpy as np
    >>> from xbackend.dropin.espnet import CTCPrefixScore
    >>> log_probs = np.log([[0.1, 0.8, 0.05, 0.05], [0.5, 0.1, 0.35, 0.05]])
    >>> scorer = CTCPrefixScore(log_probs, 0, 3, np)
    >>> scores, states = scorer([3], np.array([1, 2]), scorer.initial_state())
    >>> np.exp(scores).round(3)
    array([0.81 , 0.085])
    >>> np.exp(scorer([3, 1], np.array([2, 3]), states[0])[0]).round(3)
    array([0.28, 0.49])
"""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xbackend._core.host import to_numpy
from xbackend._core.protocols import Array, HostArray
from xbackend._ctc import prefix_scoring
from xbackend._kernels.prefix_scoring.cpu import Conventions
from xbackend._operations.arguments import read_integers
from xbackend.dropin._aliases import ESPNET_SCORERS
from xbackend.errors import ArgumentError

__all__ = ["CTCPrefixScore", "CTCPrefixScorer"]  # noqa: F822 - __getattr__ makes the second

_BLANK = 0
_LOG_ZERO = -1e10


class _State:
    """A hypothesis. ESPnet drops many that it has selected, so its last label is added lazily."""

    __slots__ = ("label", "prefix")

    def __init__(self, prefix: object, label: int | None = None) -> None:
        self.prefix, self.label = prefix, label

    def __deepcopy__(self, memo: Any) -> "_State":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # ESPnet's results hold their states, and must still pass between processes.
        return _State, (None,)


def _prefixes(
    scorer: prefix_scoring.CTCPrefixScorer[Any], states: Sequence[_State]
) -> list[object]:
    if waiting := [state for state in states if state.label is not None]:
        parents = [each.prefix for each in waiting]
        labels = np.array([each.label for each in waiting])
        for state, prefix in zip(waiting, scorer.advance(parents, labels), strict=True):
            state.prefix, state.label = prefix, None
    return [state.prefix for state in states]


class _Candidates(Sequence[_State]):
    """The state of each candidate of one hypothesis."""

    def __init__(self, prefix: object, labels: HostArray) -> None:
        self._prefix, self._labels = prefix, labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: Any) -> Any:
        return _State(self._prefix, self._labels.item(int(index)))


class _Totals(prefix_scoring.CTCPrefixScorer[Any]):
    _conventions = Conventions(normalize=False, floor=_LOG_ZERO)


class CTCPrefixScore:
    """`espnet.nets.ctc_prefix_score.CTCPrefixScore`, which each E2E's `recognize` uses.

    Args:
        x: (T, V) log-probabilities, in a NumPy or CuPy array.
        blank: The blank's class.
        eos: The class that ends a transcript.
        xp: Unused, since the scores are the kind of array that `x` is.
    """

    def __init__(self, x: Array, blank: int, eos: int, xp: Any) -> None:
        if getattr(x, "ndim", None) != 2:
            given = f"has shape {tuple(x.shape)}" if hasattr(x, "shape") else "is no array"
            raise ArgumentError(f"x {given}. Pass one utterance's log-probabilities, (T, V).")
        self._scorer = _Totals(x[None], blank=blank, eos=eos)

    def initial_state(self) -> Any:
        """Return the state of the empty hypothesis."""
        return _State(self._scorer.start()[0])

    def __call__(self, y: Any, cs: Any, r_prev: Any) -> tuple[Array, Sequence[Any]]:
        """Return the score and the state of the hypothesis with each label of `cs` after it.

        The state `r_prev` says what the hypothesis is, so its labels `y` are not read.
        """
        prefixes, labels = _prefixes(self._scorer, [r_prev]), read_integers("cs", cs).copy()
        return self._scorer.score(prefixes, labels[None])[0], _Candidates(prefixes[0], labels)


class _Increments(prefix_scoring.CTCPrefixScorer[Any]):
    _conventions = Conventions(
        normalize=False, increments=True, by_class=True, silent=True, floor=_LOG_ZERO
    )


@dataclass(slots=True)
class _Scored:
    """The hypotheses that `batch_score_partial` has scored."""

    prefixes: list[object]
    classes: int


def _unless_impl_is_espnets(method: Callable[..., Any]) -> Callable[..., Any]:
    """A subclass, such as ESPnet's for UASR, may make a `CTCPrefixScoreTH`. ESPnet serves that."""

    @functools.wraps(method)
    def dispatch(self: "_Scorer", *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.impl, _Increments):
            return method(self, *args, **kwargs)
        if self.impl is None:
            raise ArgumentError(f"{method.__name__} has no frames. Call batch_init_state first.")
        return getattr(super(_Scorer, self), method.__name__)(*args, **kwargs)

    return dispatch


class _Scorer:
    """`espnet.nets.scorers.ctc.CTCPrefixScorer`, for `BeamSearch` and `BatchBeamSearch`.

    It is a subclass of ESPnet's own, where ESPnet is installed, and has the same methods.

    Args:
        ctc: The model's CTC layer, whose `log_softmax` takes the encoder's output.
        eos: The class that ends a transcript.
        window_margin: Unused. ESPnet's window gives up accuracy for speed, and this needs none.
    """

    impl: Any = None

    def __init__(self, ctc: Any, eos: int, window_margin: int = 0) -> None:
        self.ctc, self.eos, self.window_margin = ctc, eos, window_margin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "impl": None}  # `impl` serves only one search.

    def init_state(self, x: Array) -> Any:
        self.impl = CTCPrefixScore(to_numpy(self.ctc.log_softmax(x[None]))[0], _BLANK, self.eos, np)
        return 0, self.impl.initial_state()

    def score_partial(self, y: Array, ids: Array, state: Any, x: Array) -> tuple[Array, Any]:
        total, hypothesis = state
        totals, candidates = self.impl(y, ids, hypothesis)
        return x.new_tensor(totals - total), (totals, candidates)

    def select_state(self, state: Any, i: Any, new_id: Any = None) -> Any:
        if isinstance(state, list):
            return state[i]
        if isinstance(state, _Scored):
            return _State(state.prefixes[i], int(new_id))
        if state is None:
            return None
        if isinstance(state[-1], _Candidates):
            (totals, candidates), index = state, int(i)
            return totals[index], candidates[index]
        return super().select_state(state, i, new_id)  # type: ignore[misc]

    def batch_init_state(self, x: Array, xs_lengths: Array | None = None) -> None:
        log_probs = self.ctc.log_softmax(x[None] if x.ndim == 2 else x)
        self.impl = _Increments(log_probs, xs_lengths, blank=_BLANK, eos=self.eos)
        self._frames = log_probs.shape[1]

    @_unless_impl_is_espnets
    def batch_score_partial(self, y: Array, ids: Array, state: Any, x: Array) -> tuple[Array, Any]:
        if state[0] is None:  # At the start, each utterance has equally many empty hypotheses.
            empty = self.impl.start()
            prefixes = [prefix for prefix in empty for _ in range(len(y) // len(empty))]
        else:
            prefixes = _prefixes(self.impl, state)
        scores = self.impl.score(prefixes, ids)
        return scores, _Scored(prefixes, scores.shape[1])

    @_unless_impl_is_espnets
    def batch_select_state(self, state: Any, best_ids: Array) -> Any:
        """`best_ids` has a row of `hypothesis * V + label` for each utterance."""
        prefixes, classes, rows = state.prefixes, state.classes, best_ids.tolist()
        return [
            _State(prefixes[first + best // classes], best % classes)
            for first, row in zip(itertools.count(0, len(prefixes) // len(rows)), rows)
            for best in row
        ]

    @_unless_impl_is_espnets
    def extend_prob(self, x: Array) -> None:
        """`x` is all of the encoder's output so far."""
        if len(x) > self._frames:
            self.impl.extend(self.ctc.log_softmax(x[None, self._frames :]))
            self._frames = len(x)

    @_unless_impl_is_espnets
    def extend_state(self, state: Any) -> Any:
        # Each last label belongs to the old frames. The new ones follow at the next scoring.
        _prefixes(self.impl, [each for each in state if each is not None])
        return list(state)


@functools.cache
def _derived_from(*bases: type) -> type:
    if bases and issubclass(bases[0], _Scorer):
        return bases[0]
    namespace = {"__module__": __name__, "__doc__": _Scorer.__doc__}
    return type("CTCPrefixScorer", (_Scorer, *bases), namespace)


def replacement_for(original: type) -> type:
    """What `install` puts in the place of one of ESPnet's two classes."""
    return CTCPrefixScore if original.__name__ == "CTCPrefixScore" else _derived_from(original)


def __getattr__(name: str) -> type:
    # ESPnet's class imports PyTorch, which a user of Chainer need not have.
    if name != "CTCPrefixScorer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home in ESPNET_SCORERS[name]:
        try:
            return _derived_from(getattr(importlib.import_module(home), name))
        except ModuleNotFoundError as error:
            if not f"{home}.".startswith(f"{error.name}."):
                raise  # ESPnet is there, but lacks something that it needs
    return _derived_from()
