"""The transducer's search: its arguments, and the decoder for batches and for streams."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._core.arguments import at_least, function
from xbackend._core.protocols import Array, HostArray
from xbackend._kernels.text.native import Found
from xbackend._kernels.transducer_search import cpu
from xbackend._operations import arguments
from xbackend._text.decoder import Decoder, HotWords, LanguageModel, none_allowed
from xbackend._text.hypothesis import Hypothesis
from xbackend._transducer.networks import Join, Networks, Predict
from xbackend._transducer.objective import JointShape, read_durations
from xbackend.errors import ArgumentError

_MOST_SYMBOLS = 2**30


class TransducerDecoder(Decoder):
    """Greedy or beam search for an RNN-T or a TDT, with an optional n-gram model and hot words.

    The networks run on the encoder's device, outside autograd, on all utterances and hypotheses at
    once. `predict` never sees a prefix twice. Put a PyTorch model in evaluation mode first.

    Args:
        tokens: The text of each token, the blank's included, as for `CTCDecoder`; or None.
        predict: `predict(labels, state)` gives `(outputs, state)` after one more label for each of
            N hypotheses. It first gets the blank and None. A state is any nesting of arrays that
            have the hypotheses on their first axis.
        join: `join(frames, outputs)` gives (N, V) logits, row by row.
        blank: The blank's class. A negative one counts from the end of the tokens.
        durations: For TDT, the frames that an arc may advance by, as for the loss.
        beam: How many hypotheses survive at each frame. 1 is greedy search.
        nbest: The most hypotheses to return for an utterance. It cannot exceed `beam`.
        max_symbols: The most labels on one frame.
        prune: A label is not tried where it is this many nats below the best token. None turns off
            all pruning but the beam's.
        lm: An `NGram` of words or tokens, or the path of its ARPA file. It decides which label
            comes, and never makes the blank likelier.
        lm_weight: The factor on the language model's natural log-probability.
        word_bonus: What each word of the text adds to the language model's score.
        unknown_penalty: What a word or token that `lm` lacks costs, as for `CTCDecoder`.
        hotwords: Words and phrases to favour, or a mapping from each to its own bonus.
        hotword_bonus: What each occurrence adds to the score. By default, more for a longer one.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> def predict(labels, state):  # It rules out the label that has just come.
        ...     return -20 * np.eye(3)[labels] * [0, 1, 1], None
        >>> decoder = xb.TransducerDecoder(["<blank>", "n", "o"], predict, np.add)
        >>> decoder(np.array([[[5, 9, 0], [5, 9, 0], [5, 0, 9.0]]]))[0][0].text
        'no'
    """

    def __init__(
        self,
        tokens: Iterable[str] | None,
        predict: Predict,
        join: Join,
        *,
        blank: int = 0,
        durations: Sequence[int] | None = None,
        beam: int = 4,
        nbest: int = 1,
        max_symbols: int = 10,
        prune: float | None = 10.0,
        lm: LanguageModel | None = None,
        lm_weight: float = 0.8,
        word_bonus: float = 1.5,
        unknown_penalty: float | None = None,
        hotwords: HotWords = (),
        hotword_bonus: float | None = None,
    ) -> None:
        cpu.build()
        self._durations = read_durations(durations)
        super().__init__(
            tokens,
            predict=function("predict", predict),
            join=function("join", join),
            blank=blank,
            durations=self._durations or None,
            beam=beam,
            nbest=nbest,
            max_symbols=at_least(1, "max_symbols", max_symbols),
            prune=prune,
            lm=lm,
            lm_weight=lm_weight,
            word_bonus=word_bonus,
            unknown_penalty=unknown_penalty,
            hotwords=hotwords,
            hotword_bonus=hotword_bonus,
        )
        if lm is not None and beam == 1 and unknown_penalty == math.inf:
            raise ArgumentError(
                "Greedy search cannot take back the start of a word, so it cannot keep to a closed "
                "vocabulary. Pass beam=2 or more, or a finite unknown_penalty."
            )

    def __call__(self, encoder: Array, input_lengths: Any = None) -> list[list[Hypothesis]]:
        """Decode a batch.

        Args:
            encoder: (B, T, H) frames of any framework, on any device, as `join` takes them.
            input_lengths: (B,) frames of each utterance; all T by default.

        Returns:
            For each utterance, from 1 to `nbest` hypotheses, the best first.

        Example:
            >>> import numpy as np
            >>> import xbackend as xb
            >>> predict = lambda labels, state: (-20 * np.eye(3)[labels] * [0, 1, 1], None)
            >>> encoder = np.array([[[5, 9, 0], [5, 0, 9.0]]] * 2)
            >>> found = xb.TransducerDecoder(None, predict, np.add)(encoder, [2, 1])
            >>> [hypotheses[0].labels for hypotheses in found]
            [[1, 2], [1]]
        """
        arguments.backend_for(encoder, "encoder")
        if len(sizes := tuple(encoder.shape)) != 3:
            raise ArgumentError(f"encoder has shape {sizes}. Pass three axes, (B, T, H).")
        shape = JointShape(sizes[0], sizes[1], sizes[2], "BTV", f"encoder has shape {sizes}")
        run = self._start(shape.batch)
        run.advance(encoder, shape.read_frame_counts(input_lengths).tolist())
        return [run.best(utterance, is_final=True) for utterance in range(shape.batch)]

    def stream(self) -> "TransducerStream":
        """Start an utterance whose frames come in chunks.

        Returns:
            A stream. Its `feed(frames)` takes (T, H) and returns the best hypothesis so far, and
            its `finish()` returns the n-best of the whole utterance.

        Example:
            >>> import numpy as np
            >>> import xbackend as xb
            >>> predict = lambda labels, state: (-20 * np.eye(3)[labels] * [0, 1, 1], None)
            >>> stream = xb.TransducerDecoder(["<blank>", "n", "o"], predict, np.add).stream()
            >>> [stream.feed(np.array([frame])).text for frame in ([5, 9, 0.0], [5, 0, 9.0])]
            ['n', 'no']
        """
        return TransducerStream(self._start(1))

    def _start(self, utterances: int) -> "_Run":
        symbols = min(self._options["max_symbols"], _MOST_SYMBOLS)
        tokens = len(self._vocabulary.tokens) if self._vocabulary else 0
        options = self._durations, self._beam, self._blank, tokens, symbols, self._prune
        functions = self._options["predict"], self._options["join"]
        return _Run(
            cpu.Settings(self._scorer, *options),
            utterances,
            functions,
            self._count,
            self._hypotheses,
        )


class _Run:
    """A search, with the networks that answer it."""

    def __init__(
        self,
        settings: cpu.Settings,
        utterances: int,
        functions: tuple[Predict, Join],
        count: int,
        hypotheses: Callable[[Iterable[Found]], list[Hypothesis]],
    ) -> None:
        if settings.blank < 0 and not settings.tokens:
            raise ArgumentError(
                f"blank is {settings.blank}, but with no tokens its class is not known when "
                "predict first needs it. Pass the class itself, or tokens."
            )
        self._settings, self._utterances, self._functions = settings, utterances, functions
        self._count, self._hypotheses = count, hypotheses
        self._search: cpu.Search | None = None
        self._networks: Networks | None = None

    def advance(self, encoder: Array, counts: list[int]) -> None:
        """Search (B, T, H) more frames."""
        if not any(counts):
            return
        backend = arguments.backend_for(encoder, "encoder")
        bare = backend.unwrap(encoder)
        frames, memory = bare.reshape(-1, bare.shape[2]), backend.memory(bare)
        with backend.inference(), cupy_arrays.on_device_of(bare):
            if self._search is None or self._networks is None:
                self._networks = Networks(*self._functions, backend, memory)
                self._search = self._begin(self._networks, frames, memory.from_host)
            for utterance, count in enumerate(counts):
                self._search.extend(utterance, utterance * bare.shape[1], count)
            while request := self._search.ask():
                numbers, new = memory.from_host(request.numbers), request.predictions
                if new:
                    self._networks.predict(request.capacity, *numbers[: 3 * new].reshape(3, new))
                logits = self._networks.join(frames, *numbers[3 * new :].reshape(2, -1))
                self._check_classes(logits)
                if (join := self._search.answer(logits)) is not None:
                    number, row = request.numbers[3 * new :].reshape(2, -1)[:, join].tolist()
                    utterance, frame = divmod(number, bare.shape[1])
                    raise ArgumentError(
                        f"{self._networks.culprit(frames, number, row)} with NaN or infinity, for "
                        f"frame {frame} of utterance {utterance}. If that frame is padding, pass "
                        "input_lengths; otherwise the model has diverged."
                    )

    def _begin(
        self, networks: Networks, frames: Array, upload: Callable[[HostArray], Array]
    ) -> cpu.Search:
        settings = self._settings
        blank = settings.blank + settings.tokens * (settings.blank < 0)
        networks.start(upload(np.array([blank], np.int64)))
        if not settings.tokens:  # The joiner must tell.
            classes = networks.join(frames, *upload(np.zeros((2, 1), np.int64))).shape[1]
            if blank >= classes - len(settings.durations):
                raise ArgumentError(
                    f"blank is {blank}, but join gave {classes} classes, of which "
                    f"{len(settings.durations)} are for the durations. Pass the blank's class."
                )
            settings = settings._replace(tokens=classes - len(settings.durations))
        self._settings = settings._replace(blank=blank)
        return cpu.Search(self._settings, self._utterances)

    def _check_classes(self, logits: HostArray) -> None:
        tokens, durations = self._settings.tokens, len(self._settings.durations)
        if logits.shape[1] != tokens + durations:
            raise ArgumentError(
                f"join gave shape {logits.shape}, but there are {tokens} tokens and {durations} "
                "durations. Give a token for each class, the blank's included, and for TDT its "
                "durations."
            )

    def best(self, utterance: int, is_final: bool) -> list[Hypothesis]:
        search = self._search
        if search is None:  # With no frames there is only the empty hypothesis.
            settings = self._settings._replace(blank=0, tokens=self._settings.tokens or 1)
            search = cpu.Search(settings, self._utterances)
        if not (found := search.best(utterance, self._count if is_final else 1)):
            raise none_allowed(utterance)
        # A final one does not keep the search alive.
        return self._hypotheses(
            (*each[:3], bytes(each[3]) if is_final else each[3]) for each in found
        )


class TransducerStream:
    """One utterance in chunks. Any chunking gives the result of the whole."""

    def __init__(self, run: _Run) -> None:
        self._run, self._lock = run, threading.Lock()
        self._width: int | None = None
        self._closed = ""

    def feed(self, frames: Array) -> Hypothesis:
        """Take the encoder's next frames, (T, H), and return the best hypothesis so far."""
        arguments.backend_for(frames, "frames")
        shape = tuple(frames.shape)
        with self._lock:
            if self._closed:
                raise ArgumentError(f"This stream has {self._closed}. Call stream() for a new one.")
            if len(shape) != 2 or self._width not in (None, shape[1]):
                raise ArgumentError(
                    f"frames has shape {shape}. A stream is one utterance, so pass two axes, "
                    "(T, H), with the same H each time."
                )
            self._width, self._closed = shape[1], "failed in the middle of a chunk"
            self._run.advance(frames[None], [shape[0]])
            self._closed = ""
            return self._run.best(0, is_final=False)[0]

    def finish(self) -> list[Hypothesis]:
        """End the utterance, and return from 1 to `nbest` hypotheses, the best first."""
        with self._lock:
            if self._closed not in ("", "finished"):
                raise ArgumentError(f"This stream has {self._closed}. Call stream() for a new one.")
            self._closed = "finished"
            return self._run.best(0, is_final=True)
