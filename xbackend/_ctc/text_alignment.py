"""Forced alignment of transcripts, word by word."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from xbackend._core.protocols import Array, HostArray
from xbackend._ctc import frames
from xbackend._ctc.alignment import ctc_align
from xbackend._operations import arguments
from xbackend._text.hypothesis import Span, Word, word_of
from xbackend._text.transcripts import Row, Transcriber
from xbackend._text.vocabulary import Vocabulary, read_texts
from xbackend.errors import ArgumentError, UnsupportedTypeError

_BLOCK_FRAMES = 256
_HIGHEST_COST = 1e4


def ctc_align_text(
    logits: Array,
    texts: Iterable[str],
    tokens: Iterable[str],
    input_lengths: Any = None,
    *,
    blank: int = 0,
    layout: arguments.Layout = "BTV",
) -> list[list[Word]]:
    """Return the frames of each word of each transcript.

    Letter case, punctuation and accents are settled from the tokens. A word that they cannot spell,
    such as a number, takes the speech between its neighbours and has a confidence of 0. So does
    `*`, which stands for speech that is left out. Speech at either end needs no `*`.

    Args:
        logits: Unnormalised scores of any framework, on any device.
        texts: A transcript for each utterance, as people write them.
        tokens: The text of each class, the blank's included, as for `CTCDecoder`.
        input_lengths: (B,) frames of each utterance; all T by default.
        blank: The blank's class. A negative one counts from the end.
        layout: The logits' axes: B utterances, T frames and V classes.

    Returns:
        For each utterance, a `Word` for each of its words, with the text as it was written.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> logits = 9 * np.eye(5)[[[2, 3, 1, 4, 0, 4, 1, 3, 2]]]
        >>> (words,) = xb.ctc_align_text(logits, ["No, 22 on!"], ["<pad>", "|", "N", "O", "T"])
        >>> [(word.text, word.start, word.end, round(word.confidence)) for word in words]
        [('No,', 0, 2, 1), ('22', 3, 6, 0), ('on!', 7, 9, 1)]
    """
    arguments.backend_for(logits)
    shape = arguments.Shape.of(logits.shape, layout)
    if isinstance(texts, str):
        raise UnsupportedTypeError("texts is one string. Pass a list, with one for each utterance.")
    texts = read_texts("texts", texts)
    if len(texts) != shape.batch:
        raise ArgumentError(f"There are {len(texts)} texts, but {shape}. Give one for each.")
    vocabulary = Vocabulary(tokens, shape.read_blank(blank))
    shape.check_tokens(len(vocabulary.tokens))
    host = arguments.batch_major(arguments.host_logits(logits), layout)
    counts = frames.without_padding(host, shape.read_frame_counts(input_lengths))
    transcriber, gap = Transcriber(vocabulary), shape.classes
    spelled = [
        transcriber.spell(text, _costs(host[index, : counts[index]]), gap)
        for index, text in enumerate(texts)
    ]
    targets = [target for target, _ in spelled]
    alignments = ctc_align(host, targets, counts, blank=blank, free_ends=True, wildcard=gap)
    return [
        list(_words(rows, alignment.spans, gap))
        for (_, rows), alignment in zip(spelled, alignments, strict=True)
    ]


def _costs(logits: HostArray) -> list[float]:
    """How far each class is below the best, on the frame where it comes closest.

    A word can be cut into pieces in many ways, and this tells which ones the model has used.
    """
    closest = np.full(logits.shape[1], -_HIGHEST_COST)
    for start in range(0, len(logits), _BLOCK_FRAMES):
        block = logits[start : start + _BLOCK_FRAMES]
        with np.errstate(invalid="ignore", over="ignore"):  # The alignment refuses such frames.
            closest = np.fmax(closest, (block - block.max(axis=1, keepdims=True)).max(axis=0))
    return (-closest).tolist()


def _words(rows: list[Row], spans: list[Span], gap: int) -> Iterator[Word]:
    def stretch(numbered: tuple[int, Row]) -> tuple[bool, int]:
        """Gaps that follow each other directly have the same key."""
        index, row = numbered
        is_gap = spans[row.places[0]].label == gap
        return is_gap, row.places[0] - index if is_gap else index

    for (is_gap, _), numbered in itertools.groupby(enumerate(rows), stretch):
        group = [row for _, row in numbered]
        if not is_gap:
            yield word_of(group[0].text, [spans[place] for place in group[0].places])
            continue
        # The first has taken all their speech, and nothing tells where one ends. So they share it.
        whole, sizes = spans[group[0].places[0]], np.cumsum([0, *(len(row.text) for row in group)])
        edges = (whole.start + (whole.end - whole.start) * sizes // sizes[-1]).tolist()
        for row, (start, end) in zip(group, itertools.pairwise(edges), strict=True):
            yield Word(row.text, start, end, 0.0)
