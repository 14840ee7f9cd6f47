"""The beam search on NumPy arrays. It exists only in C++."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple, SupportsBytes

from xbackend._core.protocols import HostArray
from xbackend._core.protocols.ctc import Threads
from xbackend._kernels.ngram.model import NgramModel
from xbackend._kernels.problem import Int32Array, with_contiguous_frames
from xbackend._native import extension
from xbackend.errors import TooLargeError

WIDEST_BEAM = 2**22

# A `Span` of paths.h: the label's summed probability, the label, its start and its end.
_SPAN = struct.Struct("=diii4x")

# A hypothesis: its score, its CTC score, and its spans for `labels_of` and `spans_of`.
Found = tuple[float, float, SupportsBytes]


class Weights(NamedTuple):
    lm_weight: float
    word_bonus: float
    hotword_bonus: float


def labels_of(packed: bytes) -> list[int]:
    return memoryview(packed).cast("i")[2 :: _SPAN.size // 4].tolist()


def spans_of(packed: bytes) -> Iterator[tuple[int, int, int, float]]:
    """Each label, its first frame, the frame after its last, and its mean probability."""
    for total, label, start, end in _SPAN.iter_unpack(packed):
        yield label, start, end, total / (end - start)


def build() -> str:
    """The name of the build to run. It raises if there is none."""
    return extension.native_build("CTCDecoder")


def can_spell(spellings: Iterable[bytes], phrases: Iterable[bytes]) -> list[bool]:
    """For each phrase. A space stands for each boundary of a word, in tokens and in phrases."""
    return extension.native.can_spell(tuple(spellings), tuple(phrases))


def share_spelled(spellings: Iterable[bytes], model: NgramModel) -> float:
    """The share of the model's unigram probability that is on words which the tokens spell."""
    return extension.native.share_spelled(tuple(spellings), model.handle)


def _too_large() -> TooLargeError:
    return TooLargeError("The beam search ran out of memory. Use a narrower beam.")


class BeamSearch:
    """The settings of a search. They never change, so threads may share them."""

    def __init__(
        self,
        beam: int,
        nbest: int,
        prune: float,
        spellings: Iterable[bytes],
        model: NgramModel | None,
        phrases: Iterable[bytes],
        weights: Weights,
    ) -> None:
        self.nbest = nbest
        self.handle = extension.native.make_decoder(
            beam, nbest, prune, tuple(spellings), model and model.handle, tuple(phrases), *weights
        )

    def run(
        self, logits: HostArray, frame_counts: Int32Array, blank: int, threads: Threads
    ) -> list[list[Found]]:
        """Decode (B, T, V). An utterance with a frame that has no softmax gets an empty list."""
        arguments = self.handle, with_contiguous_frames(logits), frame_counts, blank
        try:
            return extension.native.beam_search(build(), *threads, *arguments)
        except MemoryError:
            raise _too_large() from None


class RunningSearch:
    """The search of one utterance whose frames come in chunks."""

    def __init__(self, search: BeamSearch, blank: int, classes: int) -> None:
        self._handle = extension.native.start_stream(build(), search.handle, blank, classes)

    def feed(self, logits: HostArray, count: int) -> list[Found]:
        """Take (T, V), in which every frame has a softmax, and give the `count` best so far."""
        try:
            found = extension.native.feed_stream(
                self._handle, with_contiguous_frames(logits), count
            )
        except MemoryError:
            raise _too_large() from None
        return [(score, ctc, _KeptSpans(self._handle, number)) for score, ctc, number in found]


class _KeptSpans:
    """Spans that stay in their stream until they are read, since a copy costs their number."""

    def __init__(self, handle: object, number: int) -> None:
        self._handle, self._number = handle, number

    def __bytes__(self) -> bytes:
        return extension.native.stream_spans(self._handle, self._number)

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)
