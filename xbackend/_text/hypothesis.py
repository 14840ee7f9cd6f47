"""What the searches and alignments return."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, SupportsBytes, TypeVar

from xbackend._text.vocabulary import Vocabulary

# A `Span` of paths.h: the label's summed probability, the label, its start and its end.
_SPAN = struct.Struct("=diii4x")
_Value = TypeVar("_Value")


class _Lazy(Generic[_Value]):
    """As `functools.cached_property`, whose lock before Python 3.12 can hang a forked child."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


@dataclass(frozen=True)
class Span:
    """The frames that an alignment gives to one label of its target.

    Attributes:
        label: The label's class, or the wildcard's id.
        start: Its first frame.
        end: The frame after its last. A wildcard that matches nothing ends where it starts.
        confidence: The label's mean probability over those frames; 0 for a wildcard.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> (span,) = xb.ctc_align(9 * np.eye(3)[[[0, 2, 2, 0]]], [[2]])[0].spans
        >>> span.label, span.start, span.end, round(span.confidence, 2)
        (2, 1, 3, 1.0)
    """

    label: int
    start: int
    end: int
    confidence: float


@dataclass(frozen=True)
class Word:
    """A word of a hypothesis or a transcript, with its frames.

    Attributes:
        text: The word.
        start: The first frame of its first label.
        end: The frame after the last of its last label.
        confidence: The mean confidence of its labels.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> decoder = xb.CTCDecoder(["<blank>", " ", "h", "i"])
        >>> (word,) = decoder(20 * np.eye(4)[[[0, 2, 0, 3, 1]]])[0][0].words
        >>> word.text, word.start, word.end, round(word.confidence, 2)
        ('hi', 1, 4, 1.0)
    """

    text: str
    start: int
    end: int
    confidence: float


def word_of(text: str, spans: Sequence[Span]) -> Word:
    confidence = sum(span.confidence for span in spans) / len(spans)
    return Word(text, spans[0].start, spans[-1].end, confidence)


@dataclass(frozen=True, eq=False, repr=False)
class Hypothesis:
    """A label sequence that a decoder has found.

    Attributes:
        labels: Its classes, without blanks.
        score: `ctc_score` plus `lm_score` and the hot words' bonuses.
        ctc_score: Its log-probability, summed over the alignments that stayed in the beam. A
            transducer's is here too.
        lm_score: What the language model adds, with its weight, `word_bonus` and the cost of
            unknown words. Subtract it from `score` to rescore with another model.
        spans: A `Span` for each label, from the best of those alignments.
        text: What the labels spell. None if the decoder has no `tokens`.
        words: A `Word` for each word of the text. None if the decoder has no `tokens`.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> ((best,),) = xb.CTCDecoder(["<blank>", "a"])(np.log([[[0.6, 0.4], [0.7, 0.3]]]))
        >>> best.labels, best.text, f"{np.exp(best.ctc_score):.2f}", best.spans[0].start
        ([1], 'a', '0.58', 0)
    """

    score: float
    ctc_score: float
    # The rest is made when it is read, which spares a stream the cost of its whole transcript.
    _packed: SupportsBytes
    _vocabulary: Vocabulary | None
    lm_score: float = math.nan  # A pickle of version 0.1.0 has none.

    @_Lazy
    def labels(self) -> list[int]:
        return memoryview(bytes(self._packed)).cast("i")[2 :: _SPAN.size // 4].tolist()

    @_Lazy
    def spans(self) -> list[Span]:
        spans = _SPAN.iter_unpack(bytes(self._packed))
        return [
            Span(label, start, end, total / (end - start)) for total, label, start, end in spans
        ]

    @_Lazy
    def text(self) -> str | None:
        return self._vocabulary.text(self.labels) if self._vocabulary else None

    @_Lazy
    def words(self) -> list[Word] | None:
        if self._vocabulary is None:
            return None
        words = self._vocabulary.words(self.labels)
        return [word_of(text, self.spans[first:end]) for text, first, end in words]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Hypothesis):
            return NotImplemented
        names = "score", "ctc_score", "spans", "text"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def __repr__(self) -> str:
        shown = f"labels={self.labels}" if self.text is None else f"text={self.text!r}"
        return f"Hypothesis({shown}, score={self.score:.6g}, ctc_score={self.ctc_score:.6g})"
