"""The experiments that tell the causes apart. In them, a and b are two of the examples.

    random draws         [a, b] again, with other seeds
    batch statistics     [a, b] against [a, a, b], which is padded alike
    padding              [a, a], which has no padding, against [a, a, b]
    the loss's weights   [a, a, a, b] and [a, b, b], which are padded alike, against their union

A layer that one experiment blames is put in evaluation mode, so that the next sees past it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from xbackend._training.split_check import traces
from xbackend._training.split_check.bench import Bench, Outcome, Share
from xbackend._training.split_check.traces import Event, Site, Trace

Cause = Literal["random draws", "batch statistics", "padding", "the loss's weights"]
_Pair = tuple[int, int]

_MOST_PAIRS = 4
_FEW_TRIALS = 3
_NOISE_MARGIN = 10
MOST_ROUNDING = 1e-2  # No larger difference passes for rounding.
# A choice that is made once in 50 passes shows in this many with a probability of 98%.
MANY_TRIALS = 200


class Limits(NamedTuple):
    """Relative differences, for one precision."""

    epsilon: float
    gradient: float  # Gradients that differ by less agree.
    value: float  # Outputs of layers that differ by less agree.
    # Rounding may explain this much, as when it flips a ReLU or a float64 model uses float32.
    doubt: float


@dataclass
class Finding:
    cause: Cause
    layer: str | None  # None stands for the code that runs outside every layer's call.
    site: Site | None = None  # Where it first shows. None is after the last layer.
    others: list[str] = field(default_factory=list)  # More layers with the same cause.


class Diagnosis:
    def __init__(self, bench: Bench, shares: Sequence[Share], limits: Limits) -> None:
        self._bench, self._shares, self.limits = bench, shares, limits
        self._layers = bench.backend.probing.layers(bench.model)
        self._findings: dict[Cause, Finding] = {}
        self._order: dict[Site, int] = {}
        # This is a cause that evaluation mode does not stop, so it hides the causes after it.
        self.obstacle: Finding | None = None
        self.failure: Exception | None = None  # The model refused the batch of an experiment.
        self.has_idle_draws = False
        self.noise = 0.0  # How far rounding alone moves the gradient.
        self.telling_trial = 0  # Its random draws give another loss than those of trial 0.

    @property
    def findings(self) -> list[Finding]:
        """In the order of the forward pass."""
        return sorted(self._findings.values(), key=lambda each: self._position(each.site))

    def _position(self, site: Site | None) -> float:
        return math.inf if site is None else self._order.get(site, 0)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """A model need not accept a batch that the user did not give, so the report tells of it."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error

    @functools.cached_property
    def _pairs(self) -> list[_Pair]:
        """The shortest and the longest example by each array of the batch, and then any others."""
        whole, extremes = self._bench.whole, []
        with self._attempt():
            for sizes in zip(*map(self._bench.extents, whole), strict=False):
                extremes.append((sizes.index(min(sizes)), sizes.index(max(sizes))))
        pairs = [*extremes, *zip(whole, reversed(whole), strict=True), *itertools.pairwise(whole)]
        return [*dict.fromkeys((min(x), max(x)) for x in pairs if x[0] != x[1])][:_MOST_PAIRS]

    def _trace(self, share: Share, trial: int = 0) -> Trace:
        """The examples stay in the user's order, since a model may need the longest first."""
        return self._bench.run(sorted(share), trial=trial, keeps_values=True).trace

    def _blame(self, cause: Cause, event: Event) -> None:
        found = self._findings.setdefault(cause, Finding(cause, event.author, event.site))
        if event.author and event.author not in (found.layer, *found.others):
            found.others.append(event.author)

    def _is_visible(self, event: Event) -> bool:
        limit = self._position(self.obstacle.site) if self.obstacle else math.inf
        return self._position(event.site) < limit

    def _silence(self, author: str | None) -> bool:
        """Quiet a layer and all of its class, or if that is done, the nearest layer around it."""
        quiet = self._bench.quiet
        for path in reversed(self._layers):
            encloses = author is not None and (not path or f"{author}.".startswith(f"{path}."))
            if encloses and path not in quiet:
                kind = type(self._layers[path])
                quiet |= {name for name, layer in self._layers.items() if type(layer) is kind}
                return True
        return False

    def _eliminate(self, cause: Cause, experiment: Callable[[], Event | None]) -> None:
        while (event := experiment()) and self._is_visible(event):
            self._blame(cause, event)
            if not self._silence(event.author):
                self.obstacle = Finding(cause, event.author, event.site)
                return

    def note_order(self, outcome: Outcome) -> None:
        sites = dict.fromkeys(event.site for event in outcome.passes[0].trace.events)
        self._order = {site: position for position, site in enumerate(sites)}

    def _has_unplaced_draws(self, first: Outcome, second: Outcome) -> bool:
        """Draws after the last layer, or in backward, show only in the gradient."""
        if not first.passes[0].has_drawn and first.sums.terms == second.sums.terms:
            return False  # A GPU's backward may round differently each time.
        if not self._disagree(first, second):
            return False
        self.obstacle = Finding("random draws", None)
        self._findings.setdefault("random draws", self.obstacle)
        return True

    def _disagree(self, first: Outcome, second: Outcome) -> bool:
        """Rounding can make a gradient jump but not a loss, so the loss settles a doubtful case."""
        same_loss = math.isclose(first.sums.loss, second.sums.loss, rel_tol=self.limits.value)
        return first.distance(second) > (self.limits.doubt if same_loss else self.limits.gradient)

    def _allow_for_noise(self, whole: Outcome) -> None:
        """Some models amplify rounding. Changing the last bit of each weight shows by how much."""
        bench, epsilon, value = self._bench, self.limits.epsilon, self.limits.value
        self.noise = whole.distance(bench.step([bench.whole], jitter=epsilon))
        with self._attempt():
            # A few examples have few values to round, so they need a larger change to show it.
            amounts = 0, _NOISE_MARGIN * epsilon
            passes = [bench.run(self._pairs[0], keeps_values=True, jitter=x) for x in amounts]
            plain, jittered = (each.trace for each in passes)
            while value < 1 and traces.first_difference(plain, jittered, value / 4):
                value *= 2
        doubt = max(self.limits.doubt, _NOISE_MARGIN * self.noise)
        self.limits = self.limits._replace(value=value, doubt=doubt)

    def _random_event(self, share: Share, trials: int) -> Event | None:
        first = self._bench.run(share)
        for trial in range(1, 1 + (trials if first.has_drawn else _FEW_TRIALS)):
            if self._bench.sums(share, trial).terms == first.sums.terms:
                continue
            passes = self._trace(share), self._trace(share, trial)
            if event := traces.first_difference(*passes, self.limits.value):
                self.telling_trial = self.telling_trial or trial
                return event
            steps = [self._bench.step([share], trial=each) for each in (0, trial)]
            if self._has_unplaced_draws(*steps):
                self.telling_trial = self.telling_trial or trial
                return None
        self.has_idle_draws |= first.has_drawn and trials == MANY_TRIALS
        return None

    def find_random_draws(self) -> None:
        """This is needed even if the gradients agree, since a layer drop may do so by chance."""

        def experiment() -> Event | None:
            trials = _FEW_TRIALS if self._findings else MANY_TRIALS
            share: Share = self._pairs[0]
            try:
                return self._random_event(share, trials) or (
                    None if self._findings else self._random_event(self._bench.whole, _FEW_TRIALS)
                )
            except Exception:  # The model refuses the small batch, so the trials take longer.
                return self._random_event(self._bench.whole, trials)

        self._eliminate("random draws", experiment)

    def _earliest(self, events: Sequence[Event | None]) -> Event | None:
        return min(filter(None, events), key=lambda each: self._position(each.site), default=None)

    def _change(self, few: Trace, more: Share) -> Event | None:
        return traces.first_change(few, self._trace(more), self.limits.value)

    def _statistics_event(self) -> Event | None:
        pairs = self._pairs[:2]
        return self._earliest([self._change(self._trace([a, b]), [a, a, b]) for a, b in pairs])

    def _find_padding(self) -> None:
        """If an example changes beside one that is no longer, the cause cannot be padding.

        It is then a statistic such as the batch's maximum, which repeating an example leaves alone.
        """
        events: dict[Cause, list[Event | None]] = {"batch statistics": [], "padding": []}
        for pair in self._pairs:
            alone = {each: self._trace([each, each]) for each in pair}
            for a, b in (pair, pair[::-1]):
                if (event := self._change(alone[a], [a, a, b])) and self._is_visible(event):
                    sites = list(alone[a].sizes)
                    so_far = sites[: sites.index(event.site) + 1]
                    is_padded = any(alone[b].sizes[at] > alone[a].sizes[at] for at in so_far)
                    events["padding" if is_padded else "batch statistics"].append(event)
        mixed, padded = map(self._earliest, events.values())
        if mixed:
            self._blame("batch statistics", mixed)
            self.obstacle = Finding("batch statistics", mixed.author, mixed.site)
        if padded and self._is_visible(padded):
            self._blame("padding", padded)

    def _mismatch(self, *shares: Share) -> tuple[Outcome, Outcome] | None:
        ordered = [sorted(each) for each in shares]
        whole = self._bench.step([sorted(itertools.chain(*ordered))], keeps_values=True)
        split = self._bench.step(ordered, keeps_values=True)
        return (whole, split) if self._disagree(whole, split) else None

    def _misweighted_layer(self, whole: Outcome, split: Outcome) -> str | None:
        """The first layer whose scalar is neither the shares' sum nor their mean by any count."""
        counts = [[x.sums.counts.get(name, 0) for x in split.passes] for name in split.sums.counts]
        weightings = [[n / sum(each) for n in each] for each in counts if sum(each)]
        weightings.append([1.0] * len(split.passes))
        tolerance = self.limits.gradient / 10  # A loss rounds less than its gradient.
        shares = [each.trace.scalars() for each in split.passes]
        for path, value in whole.passes[0].trace.scalars().items():
            parts = [each.get(path, math.nan) for each in shares]
            totals = (sum(x * w for x, w in zip(parts, each, strict=True)) for each in weightings)
            if not any(math.isclose(x, value, rel_tol=tolerance) for x in totals):
                return path
        return None

    def _find_in_the_loss(self) -> None:
        for a, b in self._pairs:
            if outcomes := self._mismatch([a, a, a, b], [a, b, b]):
                layer = self._misweighted_layer(*outcomes)
                self._findings["the loss's weights"] = Finding("the loss's weights", layer)
                return
        if "padding" in self._findings:
            return
        # No layer's values change and the weights are right, so the loss itself sees the padding.
        for a, b in self._pairs:
            sizes = [self._bench.run([each, each]).trace.sizes for each in (a, b)]
            if sizes[0] != sizes[1] and (outcomes := self._mismatch([a, a], [b, b])):
                self._findings["padding"] = Finding("padding", self._misweighted_layer(*outcomes))
                return

    def find_the_rest(self, difference: float) -> None:
        bench = self._bench
        whole = bench.step([bench.whole])
        self.note_order(whole)  # No layer is dropped any more.
        if not self.obstacle:
            self._has_unplaced_draws(whole, bench.step([bench.whole], trial=1))
        if not self.obstacle:  # An obstacle's random draws would pass for rounding.
            self._allow_for_noise(whole)
        if difference <= min(2 * self.noise, MOST_ROUNDING):
            return
        with self._attempt():
            self._eliminate("batch statistics", self._statistics_event)
        whole, split = bench.step([bench.whole]), bench.step(self._shares)
        if whole.distance(split) > self.limits.gradient:
            with self._attempt():
                self._find_padding()
            if not self.obstacle:
                with self._attempt():
                    self._find_in_the_loss()
        is_explained = self._findings.keys() & {"padding", "the loss's weights"}
        if not (is_explained or self.obstacle or self.failure) and self._disagree(whole, split):
            # Every layer agrees, which leaves the way that the loss combines the examples.
            self._findings["the loss's weights"] = Finding("the loss's weights", None)
