"""What every decoder shares: the options for text, `replace`, pickling and the n-best."""

import functools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from xbackend._core.arguments import at_least, is_within, whole_number
from xbackend._kernels.text import native
from xbackend._kernels.text.native import Found
from xbackend._text import hot_words
from xbackend._text.hypothesis import Hypothesis
from xbackend._text.language_model import NGram, reading_of
from xbackend._text.scripts import encode
from xbackend._text.vocabulary import Vocabulary, read_texts
from xbackend.errors import ArgumentError, ReadOnlyError, UnsupportedTypeError

LanguageModel = NGram | str | os.PathLike[str]
HotWords = Iterable[str] | Mapping[str, float | None]
_Self = TypeVar("_Self", bound="Decoder")

WIDEST_BEAM = 2**22
_LARGEST_WEIGHT = 1e6


class Decoder:
    """A search's settings. They never change, so threads may share them."""

    def __init__(
        self,
        tokens: Iterable[str] | None,
        *,
        beam: int,
        nbest: int,
        blank: int,
        prune: float | None,
        lm: LanguageModel | None,
        lm_weight: float,
        word_bonus: float,
        unknown_penalty: float | None,
        hotwords: HotWords,
        hotword_bonus: float | None,
        **own_options: Any,
    ) -> None:
        self._beam, self._nbest = _read_widths(beam, nbest)
        self._blank = whole_number("blank", blank)
        if prune is not None and not is_within(prune, 0):
            raise ArgumentError(
                f"prune is {prune!r}. Pass the nats below a frame's best class at which labels are "
                "no longer tried, 0 or more, or None to try all."
            )
        self._prune = math.inf if prune is None else float(prune)
        weights = native.Weights(
            _read_weight("lm_weight", lm_weight, 0),
            _read_weight("word_bonus", word_bonus),
            _read_penalty(unknown_penalty),
        )
        if hotword_bonus is not None:
            hotword_bonus = _read_weight("hotword_bonus", hotword_bonus)
        hotwords = _read_hot_words(hotwords)
        self._vocabulary = vocabulary = _read_tokens(tokens, self._blank)
        # With tokens, some of the beam may repeat a text, so an n-best needs all of it.
        self._count = self._beam + 1 if vocabulary and self._nbest > 1 else self._nbest

        self._scorer = None
        if lm is not None or hotwords:
            if vocabulary is None:
                raise ArgumentError("lm and hotwords need tokens. Pass the text of each class.")
            hot = _spell_hot_words(hotwords, hotword_bonus, vocabulary)
            lm = lm if lm is None or isinstance(lm, NGram) else NGram(lm)
            self._scorer = native.make_scorer(lm and reading_of(lm, vocabulary), weights, hot)
        self._options = {
            "tokens": vocabulary and vocabulary.tokens,
            "beam": self._beam,
            "nbest": self._nbest,
            "blank": self._blank,
            "prune": prune,
            "lm": lm,
            **weights._asdict(),
            "hotwords": hotwords,
            "hotword_bonus": hotword_bonus,
            **own_options,
        }

    def replace(self: _Self, **options: Any) -> _Self:
        """Return a decoder with these options changed. It shares the model, and reads nothing.

        Args:
            options: Any of the constructor's arguments.

        Returns:
            The new decoder. This one stays as it is.

        Example:
            >>> import numpy as np
            >>> import xbackend as xb
            >>> decoder = xb.CTCDecoder(["<blank>", "a", "b", " "])
            >>> decoder.replace(hotwords={"b": 1.0})(np.log([[[0.1, 0.5, 0.4, 1e-3]]]))[0][0].text
            'b'
        """
        if unknown := options.keys() - self._options.keys():
            raise UnsupportedTypeError(
                f"replace got {', '.join(sorted(unknown))}. Pass any of {', '.join(self._options)}."
            )
        return type(self)(**{**self._options, "tokens": self._vocabulary, **options})

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._options), ()

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("_options", ()):
            raise ReadOnlyError(
                f"A decoder's {name} cannot be set, since threads may share it. Use "
                f"decoder = decoder.replace({name}=...), which reads nothing again."
            )
        super().__setattr__(name, value)

    def _hypotheses(self, found: Iterable[Found]) -> list[Hypothesis]:
        """From a search's, the best first: the first of each text, up to `nbest`."""
        vocabulary = self._vocabulary
        made = [Hypothesis(score, own, spans, vocabulary, lm) for score, own, lm, spans in found]
        if vocabulary is None or len(made) < 2:
            return made
        kept: dict[str, Hypothesis] = {}
        for each in made:
            kept.setdefault(vocabulary.normal(each.text or ""), each)
            if len(kept) == self._nbest:
                break
        return list(kept.values())


def none_allowed(utterance: int) -> ArgumentError:
    return ArgumentError(
        f"Utterance {utterance} has no hypothesis: its logits of -inf rule out all that the "
        "language model and the hot words allow. Pass a finite unknown_penalty."
    )


def _read_tokens(tokens: Iterable[str] | None, blank: int) -> Vocabulary | None:
    if isinstance(tokens, Vocabulary) and blank in (
        tokens.blank,
        tokens.blank - len(tokens.tokens),
    ):
        return tokens
    return None if tokens is None else Vocabulary(tokens, blank)


def _read_widths(beam: int, nbest: int) -> tuple[int, int]:
    beam, nbest = at_least(1, "beam", beam), at_least(1, "nbest", nbest)
    if beam > WIDEST_BEAM:
        raise ArgumentError(f"beam is {beam}. Pass at most {WIDEST_BEAM}.")
    if nbest > beam:
        raise ArgumentError(
            f"nbest is {nbest}, but only beam={beam} hypotheses survive. Pass beam={nbest} or more."
        )
    return beam, nbest


def _read_weight(name: str, value: float, lowest: float = -_LARGEST_WEIGHT) -> float:
    if not is_within(value, lowest, _LARGEST_WEIGHT):
        raise ArgumentError(
            f"{name} is {value!r}. Pass a number from {lowest:g} to {_LARGEST_WEIGHT:g}."
        )
    return float(value)


def _read_penalty(penalty: float | None) -> float | None:
    if penalty is None or penalty == math.inf:
        return penalty
    if not is_within(penalty, 0, _LARGEST_WEIGHT):
        raise ArgumentError(
            f"unknown_penalty is {penalty!r}. It is a cost, so pass a number from 0 to "
            f"{_LARGEST_WEIGHT:g}, or infinity to allow no unknown word."
        )
    return float(penalty)


def _read_hot_words(given: HotWords) -> dict[str, float | None]:
    if isinstance(given, str):
        raise UnsupportedTypeError(f"hotwords is one string. Pass a list: [{given!r}].")
    texts = read_texts("hotwords", given)
    if not isinstance(given, Mapping):
        return dict.fromkeys(texts)
    return {
        text: None if bonus is None else _read_weight(f"hotwords[{text!r}]", bonus)
        for text, bonus in zip(texts, given.values(), strict=True)
    }


def _spell_hot_words(
    hotwords: Mapping[str, float | None], bonus: float | None, vocabulary: Vocabulary
) -> native.HotWords:
    if not hotwords:
        return native.HotWords((b"",) * len(vocabulary.tokens), [], [], [])
    matcher = hot_words.matcher_of(vocabulary)
    words = encode(vocabulary.normal(" ".join(" ".join(hotwords).split()))).split()
    phrases = matcher.phrases(hotwords)
    return native.HotWords(matcher.spellings, phrases, hot_words.bonuses(hotwords, bonus), words)
