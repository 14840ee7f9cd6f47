"""An n-gram model, and how a vocabulary reads it: as a model of words or of tokens."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from xbackend._core.arguments import check_choice
from xbackend._kernels.ngram.model import NgramModel, read_arpa
from xbackend._kernels.text import native
from xbackend._text import marks
from xbackend._text.scripts import UNSPACED, decode, encode
from xbackend._text.vocabulary import Vocabulary, is_special
from xbackend.errors import ArgumentError

# Shares are of a model's unigram probability. This much is more than a few stray entries.
_SOME = 0.01
_SPACE_NAMES = ("|", "<space>", marks.UNDERLINE, "<sp>", "_")  # An ARPA file cannot hold a space.
_NEMO_OFFSET = 100  # NeMo writes token i as chr(100 + i).


class NGram:
    """An n-gram language model, read once. Any number of decoders and threads may share it.

    A pickle holds its path, so another process reads the file again.

    Args:
        path: An ARPA file, plain or gzipped.
        unit: "word" or "token". By default each decoder tells from the model's vocabulary and its
            own tokens, and asks if that is in doubt.

    Example:
        >>> import xbackend as xb
        >>> lines = ["ngram 1=3", r"\\1-grams:", "-9 <s>", "-1 </s>", "-1 hi"]
        >>> with open("hi.arpa", "w") as file:
        ...     print("\\\\data\\\\", *lines, "\\\\end\\\\", sep="\\n", file=file)
        >>> lm = xb.NGram("hi.arpa")
        >>> decoders = [xb.CTCDecoder("_ hi", lm=lm, beam=beam) for beam in (8, 64)]
    """

    def __init__(
        self, path: str | os.PathLike[str], *, unit: Literal["word", "token"] | None = None
    ) -> None:
        if unit is not None:
            check_choice("unit", unit, ("word", "token"))
        model = read_arpa(path)
        self._path, self._unit = model.path.absolute(), unit
        _READERS[self] = _Reader(model, unit)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), self._path, unit=self._unit), ()

    def __repr__(self) -> str:
        return f"NGram({str(self._path)!r}, unit={self._unit!r})"


class _Reader:
    """Keeps each vocabulary's reading, whose making takes as long as the model's list of words."""

    def __init__(self, model: NgramModel, unit: str | None) -> None:
        self._model, self._unit = model, unit
        self._readings = weakref.WeakKeyDictionary[Vocabulary, object]()

    def reading(self, vocabulary: Vocabulary) -> object:
        if vocabulary not in self._readings:
            self._readings[vocabulary] = _Pairing(self._model, vocabulary).read(self._unit)
        return self._readings[vocabulary]


_READERS = weakref.WeakKeyDictionary[NGram, _Reader]()


def reading_of(lm: NGram, vocabulary: Vocabulary) -> object:
    """A handle for `native.make_scorer`."""
    return _READERS[lm].reading(vocabulary)


class _Pairing:
    """A model's entries beside a vocabulary's tokens."""

    def __init__(self, model: NgramModel, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._written, log_probabilities = model.unigrams()
        self._entries = vocabulary.normal("\n".join(self._written)).split("\n")
        masses = np.exp(log_probabilities.astype(np.float64).clip(-600, 0))
        masses[
            [not each or (is_special(each) and each not in _SPACE_NAMES) for each in self._entries]
        ] = 0
        self._masses = masses / (masses.sum() or 1)
        self._spellings = vocabulary.spellings()
        self._spelled = self._can_spell(self._spellings)

    def _can_spell(self, spellings: Iterable[bytes]) -> Sequence[int]:
        return native.Speller(spellings).can_spell(map(encode, self._entries))

    def _share(self, flags: Iterable[object]) -> float:
        return float(self._masses[np.fromiter(map(bool, flags), bool, len(self._masses))].sum())

    @functools.cached_property
    def _space(self) -> str:
        """The entry that stands for a space in a model of characters, or none."""
        names = [name for name in _SPACE_NAMES if name in self._entries]
        shares = {name: self._masses[self._entries.index(name)] for name in names}
        return max(
            (name for name in names if shares[name] >= _SOME), key=shares.__getitem__, default=""
        )

    def _is_of_characters(self) -> bool:
        return self._share(len(each) == 1 or each == self._space for each in self._entries) > 0.99

    def _is_nemos(self) -> bool:
        """A model of characters may have the same codes, but the tokens spell all of those."""
        codes = range(_NEMO_OFFSET, _NEMO_OFFSET + len(self._spellings))
        if not all(len(each) == 1 and ord(each) in codes for each in self._written if each):
            return False
        pairs = zip(self._entries, self._spelled, strict=True)
        fits = [bool(spelled) or entry == "|" for entry, spelled in pairs if entry]
        return sum(fits) < 0.95 * len(fits)

    def read(self, unit: str | None) -> object:
        if unit != "word" and self._is_nemos():
            return self._as_nemos()
        return self._as_tokens() if (unit or self._unit()) == "token" else self._as_words()

    def _unit(self) -> str:
        own = self._vocabulary.marks
        if self._space or (
            own in marks.SUBWORDS and self._share(map(own.pattern.search, self._entries)) >= _SOME
        ):
            return "token"
        if own is None:
            tokens = set(map(self._vocabulary.normal, self._vocabulary.tokens))
            spelled = self._share(self._spelled)
            is_tokens = self._share(map(tokens.__contains__, self._entries)) > 0.99 * spelled
            return "token" if spelled and is_tokens else "word"
        if not self._is_of_characters():
            return "word"
        if self._share(map(UNSPACED.search, self._entries)) > 0.5:
            return "token"
        raise ArgumentError(
            f"The entries of {self._model.path} are single characters, and none stands for a "
            "space, so they could be words or tokens. Pass lm=NGram(path, unit='word') or "
            "unit='token'."
        )

    def _as_nemos(self) -> object:
        count, blank = len(self._spellings), self._vocabulary.blank
        if blank != count - 1:
            raise ArgumentError(
                f"{self._model.path} looks like one of NeMo's token models, which write token i as "
                f"chr({_NEMO_OFFSET} + i) and have the blank last, but the blank is class {blank}. "
                "Put it last, or write each token's own text in the file."
            )
        names = [chr(_NEMO_OFFSET + label) for label in range(blank)]
        return native.read_as_tokens(self._model, self._vocabulary.word_spellings(), [*names, ""])

    def _as_tokens(self) -> object:
        vocabulary, by_characters = self._vocabulary, self._is_of_characters()
        written = dict(zip(self._entries[::-1], self._written[::-1], strict=True))

        def entries_of(token: str, text: str) -> list[str]:
            if is_special(token) and token.lower() != "<space>":
                return [token] if text.strip() or token in written else []
            if token in written or (text.strip() and not by_characters):
                return token.split(" ")
            return [self._space if each == " " else each for each in text]

        tokens = map(vocabulary.normal, vocabulary.tokens)
        entries = list(map(entries_of, tokens, map(decode, self._spellings)))
        entries[vocabulary.blank] = []
        used = {entry for own in entries for entry in own}
        # A model that was trained on a tokenizer's output has no other pieces.
        least = 0.9 if vocabulary.marks in marks.SUBWORDS and not by_characters else 0.5
        if (share := self._share(map(used.__contains__, self._entries))) < least:
            fix = self._case_advice(
                share, lambda change: map({*map(change, used)}.__contains__, self._entries)
            )
            raise self._refusal(
                share,
                [each in used for each in self._entries],
                fix or "Use a model of these very tokens, or pass unit='word' for one of words.",
            )
        names = [" ".join(written.get(each, each) for each in own) for own in entries]
        return native.read_as_tokens(self._model, vocabulary.word_spellings(), names)

    def _as_words(self) -> object:
        """The tokens need not spell all of it: most models have some foreign words and symbols."""
        if (share := self._share(self._spelled)) <= 0.5:
            texts = list(map(decode, self._spellings))
            fix = self._case_advice(
                share, lambda change: self._can_spell(map(encode, map(change, texts)))
            )
            if fix or share < _SOME:
                fix = fix or "Use a model of the words that the tokens spell, or of the tokens."
                raise self._refusal(share, self._spelled, fix)
        ends, words = native.WordEnds.AT_SPACES, self._entries
        if self._vocabulary.marks is None:
            ends = native.WordEnds.ANYWHERE
        elif self._share(map(UNSPACED.search, words)) >= _SOME:
            ends = native.WordEnds.BESIDE_WIDE_CHARACTERS
        else:  # A word that cannot come would mislead the estimate.
            words = [word * spelled for word, spelled in zip(words, self._spelled, strict=True)]
        return native.read_as_words(self._model, self._spellings, map(encode, words), ends)

    def _case_advice(
        self, share: float, fits: Callable[[Callable[[str], str]], Iterable[object]]
    ) -> str:
        if max(self._share(fits(each)) for each in (str.lower, str.upper)) > max(2 * share, _SOME):
            return "The letter case differs: convert the tokens, or the model, to the other's."
        return ""

    def _refusal(self, share: float, fits: Sequence[int], fix: str) -> ArgumentError:
        examples = [each for each, fit in zip(self._written, fits, strict=True) if each and not fit]
        return ArgumentError(
            f"The tokens cannot spell the vocabulary of {self._model.path}: what they spell has "
            f"{share:.1%} of its probability, and the rest includes {examples[:3]}. {fix}"
        )
