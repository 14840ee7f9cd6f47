"""Hot words: where they may start and end, their bonuses, and whether the tokens spell them."""

import math
import re
import unicodedata
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping

from xbackend._kernels.text import native
from xbackend._text.scripts import UNSPACED, decode, encode, is_letter, with_breaks
from xbackend._text.vocabulary import Vocabulary, is_special
from xbackend.errors import ArgumentError

_MOST_NAMED = 20
_SYLLABLE = re.compile("[\uac00-\ud7a3]")


class _Boundaries(dict[int, str]):
    """For `str.translate`. It puts a space wherever a hot word may start or end.

    That is beside punctuation, and anywhere in a script that has no spaces. Korean has them, but
    not before its particles.
    """

    def __init__(self, everywhere: bool) -> None:
        self._everywhere = everywhere

    def __missing__(self, code: int) -> str:
        text = chr(code)
        is_part = unicodedata.category(text)[0] == "C"  # a joiner, or a byte of a character
        if "\u1100" <= text < "\u1160":  # It starts a decomposed syllable.
            text = f" {text}"
        elif not is_part and (
            self._everywhere or not is_letter(text) or UNSPACED.match(text) or _SYLLABLE.match(text)
        ):
            text = f" {text} "
        return self.setdefault(code, text)


class Matcher:
    """A vocabulary's tokens and any phrases, as the automaton of hot_words.h reads them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._form, self._boundaries = vocabulary.form, _Boundaries(vocabulary.marks is None)
        self._special = set(filter(is_special, vocabulary.tokens))
        self.spellings = tuple(
            spelling if token in self._special else with_breaks(spelling, self._apart)
            for token, spelling in zip(vocabulary.tokens, vocabulary.spellings(), strict=True)
        )
        self._speller = native.Speller(self.spellings)
        self._characters = set(decode(b"".join(self.spellings)))

    def _apart(self, text: str) -> str:
        return re.sub(" +", " ", text.translate(self._boundaries))

    def _phrase(self, text: str) -> bytes:
        words = unicodedata.normalize(self._form, text).split()
        parts = (
            each if each in self._special else each.translate(self._boundaries) for each in words
        )
        return encode(" ".join([*" ".join(parts).split(), ""]))

    def phrases(self, texts: Iterable[str]) -> list[bytes]:
        """It refuses those that the tokens cannot spell."""
        texts = list(texts)
        phrases = list(map(self._phrase, texts))
        if b"" in phrases:
            index = phrases.index(b"")
            raise ArgumentError(f"The hot word {texts[index]!r} has no word. Leave it out.")
        fits = self._speller.can_spell(phrases)
        if faulty := [text for text, fit in zip(texts, fits, strict=True) if not fit]:
            more = f"; and {len(faulty) - _MOST_NAMED} more" if len(faulty) > _MOST_NAMED else ""
            raise ArgumentError(
                f"The tokens cannot spell {len(faulty)} of the hotwords: "
                f"{'; '.join(map(self._fault, faulty[:_MOST_NAMED]))}{more}. Write them as the "
                "model's transcripts would, or leave them out."
            )
        return phrases

    def _fault(self, text: str) -> str:
        for case in text.lower(), text.upper():
            if self._speller.can_spell([self._phrase(case)])[0]:
                return f"{text!r} is in another letter case, so pass {case!r}"
        lacking = [
            each
            for each in dict.fromkeys("".join(unicodedata.normalize("NFC", text).split()))
            if not set(unicodedata.normalize(self._form, each)) <= self._characters
        ]
        return f"{text!r} has {', '.join(map(repr, lacking))}" if lacking else repr(text)


_MATCHERS = weakref.WeakKeyDictionary[Vocabulary, Matcher]()


def matcher_of(vocabulary: Vocabulary) -> Matcher:
    if vocabulary not in _MATCHERS:
        _MATCHERS[vocabulary] = Matcher(vocabulary)
    return _MATCHERS[vocabulary]


def _letters(phrase: str) -> int:
    """A Chinese character or a Korean syllable says as much as three."""
    if phrase.isascii():
        return sum(map(str.isalnum, phrase))
    own = filter(is_letter, unicodedata.normalize("NFC", phrase))
    return sum(3 if unicodedata.east_asian_width(each) == "W" else 1 for each in own)


def bonuses(hotwords: Mapping[str, float | None], bonus: float | None) -> list[float]:
    """Each one's own, or else the common one, or else the default.

    A short word is near to whatever is said, and of many words one surely is. So the default grows
    with a phrase's length, and falls with the number that are as long.
    """
    if bonus is not None:
        return [bonus if own is None else own for own in hotwords.values()]
    lengths = list(map(_letters, hotwords))
    defaults = {
        length: min(max(3.75 * length - 4.75 - 2 * math.log(max(1, count / 4)), 0.5), 10.0)
        for length, count in Counter(lengths).items()
    }
    pairs = zip(hotwords.values(), lengths, strict=True)
    return [defaults[length] if own is None else own for own, length in pairs]
