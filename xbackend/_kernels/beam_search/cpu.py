"""The beam search on NumPy arrays. It exists only in C++."""

import functools
from collections.abc import Iterable

from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import Threads
from xbackend._kernels.problem import Int32Array, with_contiguous_frames
from xbackend._kernels.text.native import Found, KeptSpans
from xbackend._native import extension
from xbackend.errors import TooLargeError


def build() -> str:
    """The name of the build to run. It raises if there is none."""
    return extension.native_build("CTCDecoder")


def _too_large() -> TooLargeError:
    return TooLargeError("The beam search ran out of memory. Use a narrower beam.")


class BeamSearch:
    """The settings of a search. They never change, so threads may share them."""

    def __init__(
        self,
        beam: int,
        nbest: int,
        count: int,
        prune: float,
        scorer: object,
        spellings: Iterable[bytes],
    ) -> None:
        """It returns `count` hypotheses. With `spellings`, it keeps the beam's texts apart."""
        self.count, spellings = count, tuple(spellings)
        self.handle = extension.native.make_decoder(beam, nbest, prune, scorer, spellings)

    def run(
        self, logits: HostArray, frame_counts: Int32Array, blank: int, threads: Threads
    ) -> list[list[Found]]:
        """Decode (B, T, V). An utterance with a frame that has no softmax gets an empty list."""
        arguments = self.handle, with_contiguous_frames(logits), frame_counts, blank, self.count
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
        read = functools.partial(extension.native.stream_spans, self._handle)
        return [(score, ctc, lm, KeptSpans(read, kept)) for score, ctc, lm, kept in found]
