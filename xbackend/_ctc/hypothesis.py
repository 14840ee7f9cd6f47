"""What the beam search returns."""

from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import SupportsBytes

from xbackend._ctc.alignment import Span
from xbackend._ctc.tokens import Vocabulary
from xbackend._kernels.beam_search import cpu


@dataclass(frozen=True)
class Word:
    """A word of a hypothesis, with its frames.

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


@dataclass(frozen=True, eq=False, repr=False)
class Hypothesis:
    """A label sequence that `CTCDecoder` has found.

    Attributes:
        labels: Its classes, without blanks.
        score: `ctc_score` plus what the language model and the hot words add.
        ctc_score: Its log-probability, summed over the alignments that stayed in the beam.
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

    @cached_property
    def labels(self) -> list[int]:
        return cpu.labels_of(bytes(self._packed))

    @cached_property
    def spans(self) -> list[Span]:
        return list(starmap(Span, cpu.spans_of(bytes(self._packed))))

    @cached_property
    def text(self) -> str | None:
        return self._vocabulary.text(self.labels) if self._vocabulary else None

    @cached_property
    def words(self) -> list[Word] | None:
        if self._vocabulary is None:
            return None
        words = []
        for text, first, end in self._vocabulary.words(self.labels):
            spans = self.spans[first:end]
            confidence = sum(span.confidence for span in spans) / len(spans)
            words.append(Word(text, spans[0].start, spans[-1].end, confidence))
        return words

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Hypothesis):
            return NotImplemented
        names = "score", "ctc_score", "spans", "text"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def __repr__(self) -> str:
        shown = f"labels={self.labels}" if self.text is None else f"text={self.text!r}"
        return f"Hypothesis({shown}, score={self.score:.6g}, ctc_score={self.ctc_score:.6g})"
