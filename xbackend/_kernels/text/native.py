"""The C++ that scores text. A spelling is UTF-8 with a space wherever a word ends."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, SupportsBytes

import numpy as np

from xbackend._kernels.ngram.model import NgramModel
from xbackend._native import extension

# A hypothesis: its score, the model's own part, the language model's, and its packed spans.
Found = tuple[float, float, float, SupportsBytes]


class KeptSpans:
    """Spans that stay in their stream until they are read, since a copy costs their number."""

    def __init__(self, read: Callable[[int], bytes], number: int) -> None:
        self._read, self._number = read, number

    def __bytes__(self) -> bytes:
        return self._read(self._number)

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)


class Weights(NamedTuple):
    lm_weight: float
    word_bonus: float
    unknown_penalty: float | None


class HotWords(NamedTuple):
    spellings: tuple[bytes, ...]  # of the classes, with a space wherever a phrase may start or end
    phrases: list[bytes]  # spelled alike, each with a space at its end
    bonuses: list[float]
    words: list[bytes]  # those of the phrases, as a language model would list them


class WordEnds(enum.IntEnum):
    AT_SPACES = 0
    BESIDE_WIDE_CHARACTERS = 1
    ANYWHERE = 2


def _lines(texts: Iterable[bytes]) -> bytes:
    return b"\n".join([*texts, b""])


class Speller:
    def __init__(self, spellings: Iterable[bytes]) -> None:
        self._handle = extension.native.make_speller(tuple(spellings))

    def can_spell(self, phrases: Iterable[bytes]) -> Sequence[int]:
        """1 or 0 for each."""
        return extension.native.can_spell(self._handle, _lines(phrases))


def read_as_words(
    model: NgramModel, spellings: Iterable[bytes], words: Iterable[bytes], ends: WordEnds
) -> object:
    """`words` has the spelling of each of the model's unigrams, or nothing to leave it out."""
    return extension.native.read_as_words(model.handle, tuple(spellings), _lines(words), ends)


def read_as_tokens(model: NgramModel, spellings: Iterable[bytes], names: Iterable[str]) -> object:
    """`names` has each class's entries in the model, with spaces between."""
    lines = _lines(name.replace("\n", " ").encode(errors="replace") for name in names)
    return extension.native.read_as_tokens(model.handle, tuple(spellings), lines)


def make_scorer(reading: object, weights: Weights, hot: HotWords) -> object:
    """`reading` is from one of the functions above, or None."""
    phrases = _lines(hot.phrases), np.array(hot.bonuses, np.float64), _lines(hot.words)
    return extension.native.make_scorer(reading, *weights, hot.spellings, *phrases)
