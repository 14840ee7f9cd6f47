"""CTC prefix beam search: its arguments, and the decoder for batches and for streams."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from xbackend._core.protocols import Array
from xbackend._ctc.frames import check_peaks, refuse_probabilities, without_padding
from xbackend._kernels.beam_search import cpu
from xbackend._kernels.text.native import Found
from xbackend._operations import arguments
from xbackend._text.decoder import Decoder, HotWords, LanguageModel, none_allowed
from xbackend._text.hypothesis import Hypothesis
from xbackend._text.vocabulary import Vocabulary
from xbackend.errors import ArgumentError


class CTCDecoder(Decoder):
    """CTC prefix beam search, with an optional n-gram model and hot words.

    It sums over the alignments of each label sequence, and runs on the CPU with a thread for each
    utterance. Python threads may share a decoder, and `replace` gives one with other options. A
    pickle holds its arguments, so another process reads `lm` again.

    Args:
        tokens: The text of each class, the blank's included. `lm`, `hotwords` and a hypothesis's
            `text` and `words` need it.
        beam: How many prefixes survive each frame.
        nbest: The most hypotheses to return for an utterance. It cannot exceed `beam`. With
            `tokens`, their texts all differ.
        blank: The blank's class. A negative one counts from the end.
        prune: A label is not tried on a frame where it is this many nats below the best class.
            None turns off all pruning but the beam's.
        lm: An `NGram` of words or tokens, or the path of its ARPA file.
        lm_weight: The factor on the language model's natural log-probability.
        word_bonus: What each word of the text adds to the score, when there is an `lm`.
        unknown_penalty: What a word or token that `lm` lacks takes from the score. By default it
            scores as the model's <unk>. Infinity allows only the model's words and the hot words.
        hotwords: Words and phrases to favour, or a mapping from each to its own bonus.
        hotword_bonus: What each occurrence adds to the score, unless it has a bonus of its own.
            By default that grows with its length.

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
        lm: LanguageModel | None = None,
        lm_weight: float = 0.8,
        word_bonus: float = 1.5,
        unknown_penalty: float | None = None,
        hotwords: HotWords = (),
        hotword_bonus: float | None = None,
    ) -> None:
        cpu.build()
        super().__init__(
            tokens,
            beam=beam,
            nbest=nbest,
            blank=blank,
            prune=prune,
            lm=lm,
            lm_weight=lm_weight,
            word_bonus=word_bonus,
            unknown_penalty=unknown_penalty,
            hotwords=hotwords,
            hotword_bonus=hotword_bonus,
        )
        keeps_apart = self._count > self._nbest
        spellings = self._vocabulary.spellings() if self._vocabulary and keeps_apart else ()
        widths = self._beam, self._nbest, self._count
        self._search = cpu.BeamSearch(*widths, self._prune, self._scorer, spellings)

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
        blank = _read_blank(shape, self._blank, self._vocabulary)
        frame_counts = shape.read_frame_counts(input_lengths)
        host = arguments.batch_major(arguments.host_logits(logits), layout)
        frame_counts = without_padding(host, frame_counts)
        refuse_probabilities(host, frame_counts)
        found = self._search.run(host, frame_counts, blank, backend.threads())
        if [] in found:
            utterance = found.index([])
            check_peaks(utterance, host[utterance, : frame_counts[utterance]].max(axis=1))
            raise none_allowed(utterance)
        return list(map(self._hypotheses, found))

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
        return DecodingStream(self._search, self._blank, self._vocabulary, self._hypotheses)


class DecodingStream:
    """One utterance in chunks. Any chunking gives the result of the whole, to the last bit."""

    def __init__(
        self,
        search: cpu.BeamSearch,
        blank: int,
        vocabulary: Vocabulary | None,
        hypotheses: Callable[[list[Found]], list[Hypothesis]],
    ) -> None:
        self._hypotheses = hypotheses
        self._search, self._blank, self._vocabulary = search, blank, vocabulary
        self._lock = threading.Lock()
        self._running: cpu.RunningSearch | None = None  # from the first chunk on
        self._classes = self._frame_count = 0
        self._finished = False

    def feed(self, frames: Array) -> Hypothesis:
        """Take the next logits, (T, V), and return the best hypothesis if the utterance ended here.

        A chunk that is refused leaves the stream as it was, unless it has left no hypothesis.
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
        counts = without_padding(host[None], np.array([len(host)], np.int32))
        with self._lock:
            if self._finished:
                raise ArgumentError("This stream has finished. Call stream() for the next one.")
            if self._running and shape.classes != self._classes:
                raise ArgumentError(
                    f"frames has shape {host.shape}, but the earlier ones had {self._classes} "
                    "classes. Pass (T, V) with the same V each time."
                )
            if not self._frame_count:
                refuse_probabilities(host[None], counts)
            check_peaks(0, host.max(axis=1), self._frame_count)
            self._running = self._running or cpu.RunningSearch(self._search, blank, shape.classes)
            found = self._running.feed(host[: counts[0]], 1)
            self._classes = shape.classes
            self._frame_count += int(counts[0])
        if not found:
            raise none_allowed(0)
        return self._hypotheses(found)[0]

    def finish(self) -> list[Hypothesis]:
        """End the utterance, and return from 1 to `nbest` hypotheses, the best first."""
        with self._lock:
            self._finished = True
            if self._running is None:
                self._classes = len(self._vocabulary.tokens) if self._vocabulary else 1
                blank = self._blank % self._classes
                self._running = cpu.RunningSearch(self._search, blank, self._classes)
            found = self._running.feed(np.empty((0, self._classes)), self._search.count)
        if not found:
            raise none_allowed(0)
        return self._hypotheses([(score, ctc, lm, bytes(spans)) for score, ctc, lm, spans in found])


def _read_blank(shape: arguments.Shape, blank: int, vocabulary: Vocabulary | None) -> int:
    if vocabulary:
        shape.check_tokens(len(vocabulary.tokens))
    return shape.read_blank(blank)
