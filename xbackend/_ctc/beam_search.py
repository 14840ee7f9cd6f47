"""CTC prefix beam search: its arguments, and the decoder for batches and for streams."""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from xbackend._core.arguments import at_least, is_within, whole_number
from xbackend._core.protocols import Array
from xbackend._ctc import arguments
from xbackend._ctc.decoding import check_peaks
from xbackend._ctc.hypothesis import Hypothesis
from xbackend._ctc.tokens import Vocabulary, read_texts
from xbackend._kernels.beam_search import cpu
from xbackend._kernels.ngram.model import NgramModel, read_arpa
from xbackend.errors import ArgumentError, UnsupportedTypeError

_LARGEST_WEIGHT = 1e6
# At least this share of a language model's probability must be on words that the tokens spell.
_LEAST_SHARE = 0.01


class CTCDecoder:
    """CTC prefix beam search, with an optional word n-gram model and hot words.

    It sums over the alignments of each label sequence, and runs on the CPU with a thread for each
    utterance. Python threads may share a decoder. A pickle holds its arguments, so another process
    reads `lm` again.

    Args:
        tokens: The text of each class, the blank's included. `lm`, `hotwords` and a hypothesis's
            `text` and `words` need it.
        beam: How many prefixes survive each frame.
        nbest: The most hypotheses to return for an utterance. It cannot exceed `beam`.
        blank: The blank's class. A negative one counts from the end.
        prune: A label is not tried on a frame where it is this many nats below the best class.
            None turns off all pruning but the beam's.
        lm: The path of an ARPA file, plain or gzipped.
        lm_weight: The factor on the language model's natural log-probability.
        word_bonus: What each word adds to the score, when there is an `lm`.
        hotwords: Words and phrases to favour, spelled as the tokens spell them.
        hotword_bonus: What each occurrence of one of them adds to the score.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> logits = np.log([[[0.1, 0.5, 0.4, 1e-3], [0.1, 0.5, 0.4, 1e-3]]])
        >>> tokens = ["<blank>", "a", "b", " "]
        >>> [each.text for each in xb.CTCDecoder(tokens, nbest=2)(logits)[0]]
        ['a', 'b']
        >>> xb.CTCDecoder(tokens, hotwords=["ba"])(logits)[0][0].text
        'ba'
    """

    def __init__(
        self,
        tokens: Iterable[str] | None = None,
        *,
        beam: int = 32,
        nbest: int = 1,
        blank: int = 0,
        prune: float | None = 10.0,
        lm: str | os.PathLike[str] | None = None,
        lm_weight: float = 0.8,
        word_bonus: float = 1.5,
        hotwords: Iterable[str] = (),
        hotword_bonus: float = 10.0,
    ) -> None:
        cpu.build()
        beam, nbest = _read_widths(beam, nbest)
        self._blank = whole_number("blank", blank)
        if prune is not None and not is_within(prune, 0):
            raise ArgumentError(
                f"prune is {prune!r}. Pass the nats below a frame's best class at which labels are "
                "no longer tried, 0 or more, or None to try all."
            )
        weights = cpu.Weights(
            _read_weight("lm_weight", lm_weight, 0),
            _read_weight("word_bonus", word_bonus, -_LARGEST_WEIGHT),
            _read_weight("hotword_bonus", hotword_bonus, -_LARGEST_WEIGHT),
        )
        if isinstance(hotwords, str):
            raise UnsupportedTypeError(f"hotwords is one string. Pass a list: [{hotwords!r}].")
        hotwords = read_texts("hotwords", hotwords)
        self._vocabulary = vocabulary = None if tokens is None else Vocabulary(tokens, self._blank)

        spellings, phrases, model = [], [], None
        if lm is not None or hotwords:
            if vocabulary is None:
                raise ArgumentError("lm and hotwords need tokens. Pass the text of each class.")
            spellings, phrases = vocabulary.spellings(), _read_phrases(hotwords, vocabulary)
            if lm is not None:
                model = read_arpa(lm)
                _check_spelling(model, vocabulary)
        nats = math.inf if prune is None else prune
        self._search = cpu.BeamSearch(beam, nbest, nats, spellings, model, phrases, weights)
        self._make_again = functools.partial(
            type(self),
            vocabulary.tokens if vocabulary else None,
            beam=beam,
            nbest=nbest,
            blank=blank,
            prune=prune,
            lm=model.path.absolute() if model else None,
            hotwords=hotwords,
            **weights._asdict(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make_again, ()

    def __call__(
        self, logits: Array, input_lengths: Any = None, *, layout: arguments.Layout = "BTV"
    ) -> list[list[Hypothesis]]:
        """Decode a batch.

        Args:
            logits: Unnormalised scores or log-probabilities of any framework, on any device.
            input_lengths: (B,) frames of each utterance; all T by default.
            layout: The logits' axes: B utterances, T frames and V classes.

        Returns:
            For each utterance, from 1 to `nbest` hypotheses, the best first.

        Example:
            >>> import numpy as np
            >>> import xbackend as xb
            >>> found = xb.CTCDecoder()(9 * np.eye(3)[[[1, 0, 1], [2, 2, 1]]], [3, 2])
            >>> [hypotheses[0].labels for hypotheses in found]
            [[1, 1], [2]]
        """
        backend = arguments.backend_for(logits)
        shape = arguments.Shape.of(logits.shape, layout)
        blank, vocabulary = _read_blank(shape, self._blank, self._vocabulary), self._vocabulary
        frame_counts = shape.read_frame_counts(input_lengths)
        host = arguments.batch_major(arguments.host_logits(logits), layout)
        found = self._search.run(host, frame_counts, blank, backend.threads())
        if [] in found:
            utterance = found.index([])
            check_peaks(utterance, host[utterance, : frame_counts[utterance]].max(axis=1))
        return [[Hypothesis(*each, vocabulary) for each in nbest] for nbest in found]

    def stream(self) -> "DecodingStream":
        """Start an utterance whose frames come in chunks.

        Returns:
            A stream. Its `feed(frames)` takes (T, V) and returns the best hypothesis so far, and
            its `finish()` returns the n-best of the whole utterance.

        Example:
            >>> import numpy as np
            >>> import xbackend as xb
            >>> stream = xb.CTCDecoder(["<blank>", "n", "o"]).stream()
            >>> [stream.feed(9 * np.eye(3)[chunk]).text for chunk in ([0, 1], [1, 2])]
            ['n', 'no']
            >>> stream.finish()[0].text
            'no'
        """
        return DecodingStream(self._search, self._blank, self._vocabulary)


class DecodingStream:
    """One utterance in chunks. Any chunking gives the result of the whole, to the last bit."""

    def __init__(self, search: cpu.BeamSearch, blank: int, vocabulary: Vocabulary | None) -> None:
        self._search, self._blank, self._vocabulary = search, blank, vocabulary
        self._lock = threading.Lock()
        self._running: cpu.RunningSearch | None = None  # from the first chunk on
        self._classes = self._frame_count = 0
        self._finished = False

    def feed(self, frames: Array) -> Hypothesis:
        """Take the next logits, (T, V), and return the best hypothesis if the utterance ended here.

        A chunk that is refused leaves the stream as it was.
        """
        arguments.backend_for(frames)
        if len(frames.shape) != 2:
            raise ArgumentError(
                f"frames has shape {tuple(frames.shape)}. A stream is one utterance, so pass two "
                "axes, (T, V)."
            )
        shape = arguments.Shape.of((1, *frames.shape), "BTV")
        blank = _read_blank(shape, self._blank, self._vocabulary)
        host = arguments.host_logits(frames)
        with self._lock:
            if self._finished:
                raise ArgumentError("This stream has finished. Call stream() for the next one.")
            if self._running and shape.classes != self._classes:
                raise ArgumentError(
                    f"frames has shape {host.shape}, but the earlier ones had {self._classes} "
                    "classes. Pass (T, V) with the same V each time."
                )
            check_peaks(0, host.max(axis=1), self._frame_count)
            self._running = self._running or cpu.RunningSearch(self._search, blank, shape.classes)
            (best,) = self._running.feed(host, 1)
            self._classes = shape.classes
            self._frame_count += shape.frames
        return Hypothesis(*best, self._vocabulary)

    def finish(self) -> list[Hypothesis]:
        """End the utterance, and return from 1 to `nbest` hypotheses, the best first."""
        with self._lock:
            self._finished = True
            if self._running is None:
                self._classes = len(self._vocabulary.tokens) if self._vocabulary else 1
                blank = self._blank % self._classes
                self._running = cpu.RunningSearch(self._search, blank, self._classes)
            found = self._running.feed(np.empty((0, self._classes)), self._search.nbest)
        return [
            Hypothesis(score, ctc, bytes(spans), self._vocabulary) for score, ctc, spans in found
        ]


def _read_blank(shape: arguments.Shape, blank: int, vocabulary: Vocabulary | None) -> int:
    if vocabulary and len(vocabulary.tokens) != shape.classes:
        raise ArgumentError(
            f"There are {len(vocabulary.tokens)} tokens, but {shape}. Give a token for each class, "
            "the blank's included."
        )
    return shape.read_blank(blank)


def _read_widths(beam: int, nbest: int) -> tuple[int, int]:
    beam, nbest = at_least(1, "beam", beam), at_least(1, "nbest", nbest)
    if beam > cpu.WIDEST_BEAM:
        raise ArgumentError(f"beam is {beam}. Pass at most {cpu.WIDEST_BEAM}.")
    if nbest > beam:
        raise ArgumentError(
            f"nbest is {nbest}, but only beam={beam} hypotheses survive. Pass beam={nbest} or more."
        )
    return beam, nbest


def _read_weight(name: str, value: float, lowest: float) -> float:
    if not is_within(value, lowest, _LARGEST_WEIGHT):
        raise ArgumentError(
            f"{name} is {value!r}. Pass a number from {lowest:g} to {_LARGEST_WEIGHT:g}."
        )
    return float(value)


def _read_phrases(hotwords: list[str], vocabulary: Vocabulary) -> list[bytes]:
    phrases, spellings = vocabulary.phrases(hotwords), vocabulary.spellings()
    for index, is_spelled in enumerate(cpu.can_spell(spellings, phrases)):
        text = hotwords[index]
        if not phrases[index]:
            raise ArgumentError(f"hotwords[{index}] is {text!r}, which has no word. Leave it out.")
        if not is_spelled:
            cases = text.lower(), text.upper()
            fits = zip(cases, cpu.can_spell(spellings, vocabulary.phrases(cases)), strict=True)
            fix = next(
                (f"They are in another letter case: pass {case!r}." for case, fit in fits if fit),
                "Write it as the model's transcripts would, or leave it out.",
            )
            raise ArgumentError(f"The tokens cannot spell hotwords[{index}], {text!r}. {fix}")
    return phrases


def _check_spelling(model: NgramModel, vocabulary: Vocabulary) -> None:
    """Refuse a model that would score nearly every word as unknown.

    The tokens need not spell all of it: most models have some foreign words and symbols.
    """
    spellings = vocabulary.spellings()
    share = cpu.share_spelled(spellings, model)
    if share > 0.5:
        return
    texts = [spelling.decode(errors="replace") for spelling in spellings]

    def helps(change: Callable[[str], str]) -> bool:
        changed = [change(text).encode() for text in texts]
        return cpu.share_spelled(changed, model) > max(2 * share, _LEAST_SHARE)

    if helps(str.lower) or helps(str.upper):
        fix = "The letter case differs: convert the tokens, or the model, to the other's."
    elif helps(lambda text: text.strip() if text.startswith(" ") and text.endswith(" ") else text):
        fix = (
            "No token is a space, '|' or SentencePiece's mark, or the script has no spaces. Each "
            "token or character is then a word, and the model must be one of those."
        )
    elif share < _LEAST_SHARE:
        fix = "Use a model of the words that the tokens spell, rather than of tokens or phones."
    else:
        return
    words = model.words()
    spelled = cpu.can_spell(spellings, map(str.encode, words))
    examples = [word for word, fits in zip(words, spelled, strict=True) if not fits][:3]
    raise ArgumentError(
        f"The tokens cannot spell the vocabulary of {model.path}: the words that they spell have "
        f"{share:.1%} of its probability, and the others include {examples}. {fix}"
    )
