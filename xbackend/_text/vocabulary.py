"""What tokens spell: where words end, and the text of a label sequence."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Literal

from xbackend._text import marks
from xbackend._text.scripts import IDEOGRAPHS, decode, encode, with_breaks
from xbackend.errors import ArgumentError, UnsupportedTypeError

_SPECIAL = re.compile(r"(?=.*[^\W\d_])(<\S+>|\[\S+\])|<\|\S+\|>")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback
# Special tokens, without their brackets: the blank's names, and all that stand for no sound.
_BLANKS = {"blank", "blk", "ctc_blank"}
_SILENT = _BLANKS | {"pad", "eps", "space", "s", "/s", "sos", "eos", "bos", "sos/eos", "cls", "sep"}

# A spelling is UTF-8. A word ends at a space, or at this byte, which the text does not show.
_BREAK = b"\xff"
_RUNS = re.compile(rb"[^ \xff]+|[ \xff]+")
_IDEOGRAPH = re.compile(f"([{IDEOGRAPHS}])")
_WIDE = f"[{IDEOGRAPHS}\u3001-\u303f\uff01-\uff60]"  # With their punctuation.
_IMPLIED_SPACE = re.compile(f"(?<={_WIDE}) (?={_WIDE})")


def read_texts(name: str, given: Iterable[str]) -> list[str]:
    if not isinstance(given, Iterable):
        raise UnsupportedTypeError(f"{name} is {given!r}. Pass a list of strings.")
    texts = list(given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UnsupportedTypeError(f"{name}[{index}] is {text!r}. Pass a string.")
    return list(map(str, texts))


def _special_name(token: str) -> str | None:
    return token[1:-1].lower() if _SPECIAL.fullmatch(token) else None


def is_special(token: str) -> bool:
    return bool(_SPECIAL.fullmatch(token)) and not _BYTE.fullmatch(token)


def _ideographs_apart(text: str) -> str:
    return decode(_BREAK).join(_IDEOGRAPH.split(re.sub(r"\s+", " ", text)))


def _may_compose(spelling: bytes) -> bool:
    """Whether it starts with a combining mark, or a Korean vowel or final."""
    first = decode(spelling)[:1] or " "
    return unicodedata.category(first)[0] == "M" or "\u1160" <= first <= "\u11ff"


class Vocabulary:
    """The tokens of a model's classes. It never changes.

    Attributes:
        marks: How the tokens mark the ends of words, or None if each is a word.
        form: The Unicode normal form in which joined tokens stay normal. Whatever is compared with
            them is put in that form.
    """

    _implies_spaces = False  # A hypothesis that version 0.1.0 pickled has none.

    def __init__(self, tokens: Iterable[str], blank: int) -> None:
        if isinstance(tokens, Mapping | Set):
            raise UnsupportedTypeError(
                f"tokens is a {type(tokens).__name__}. Pass a list in the order of the classes; "
                "for a mapping from token to class, that is sorted(tokens, key=tokens.get)."
            )
        self.tokens = read_texts("tokens", tokens)
        count = len(self.tokens)
        if not -count <= blank < count:
            raise ArgumentError(
                f"blank is {blank}, but there are {count} tokens. Give a token for each class, the "
                "blank's included."
            )
        self.blank = blank % count
        names = list(map(_special_name, self.tokens))
        self._check_blank(names)
        names[self.blank] = "blank"
        ordinary = [token for token, name in zip(self.tokens, names, strict=True) if not name]
        self.marks = marks.marks_of(ordinary, "space" in names)
        self._implies_spaces = bool(self.marks and self.marks.implies_spaces)
        self._spellings = list(map(self._spell, self.tokens, names))
        self._spellings[self.blank] = b""
        plain = self._plain()
        has_bytes = b"".join(plain).decode(errors="replace") != decode(b"".join(plain))
        composes = not has_bytes and any(map(_may_compose, plain))
        self.form: Literal["NFC", "NFD"] = "NFD" if composes else "NFC"

    def __getstate__(self) -> dict[str, object]:
        """A pickled hypothesis needs no marks for its text, and those hold lambdas."""
        return {**vars(self), "marks": None}

    def __iter__(self) -> Iterator[str]:
        return iter(self.tokens)

    def _check_blank(self, names: list[str | None]) -> None:
        """A wrong blank would give fluent nonsense, so refuse one that the tokens contradict."""
        token = self.tokens[self.blank]
        if names[self.blank] in _BLANKS:
            return
        is_text = not names[self.blank] and token.strip("_").lower() not in {"", "pad", *_BLANKS}
        for label, name in enumerate(names):
            if name in _BLANKS or (is_text and (name == "pad" or not self.tokens[label])):
                raise ArgumentError(
                    f"The blank is class {self.blank}, whose token is {token!r}, but class {label} "
                    f"is {self.tokens[label]!r}. Pass blank={label}, or name the true blank "
                    "'<blank>'."
                )

    def _spell(self, token: str, name: str | None) -> bytes:
        if name and (byte := _BYTE.fullmatch(token)):
            return with_breaks(bytes.fromhex(byte[1]), _ideographs_apart)
        if name in _SILENT or (name and name[0] == "|"):  # Whisper's tags have bars.
            return b" " if self.marks else _BREAK
        if name:
            return b" %s " % encode(token)
        if self.marks:
            return with_breaks(encode(self.marks.spell(token) if token else ""), _ideographs_apart)
        return _BREAK + encode(token) + _BREAK

    def _plain(self) -> list[bytes]:
        return [b" " if each == _BREAK else each.replace(_BREAK, b"") for each in self._spellings]

    def normal(self, text: str) -> str:
        return unicodedata.normalize(self.form, text)

    def spellings(self) -> list[bytes]:
        """Each token's text in the normal form, with a space where the text has one."""
        return encode(self.normal(decode(b"\n".join(self._plain())))).split(b"\n")

    def word_spellings(self) -> list[bytes]:
        """Each token's text, with a space wherever one of `words` ends."""
        return [spelling.replace(_BREAK, b" ") for spelling in self._spellings]

    def text(self, labels: Sequence[int]) -> str:
        spelled = b"".join([self._spellings[label] for label in labels])
        text = b" ".join(spelled.replace(_BREAK, b"").split()).decode(errors="replace")
        return _IMPLIED_SPACE.sub("", text) if self._implies_spaces else text

    def words(self, labels: Sequence[int]) -> Iterator[tuple[str, int, int]]:
        """Each word, the position of its first label, and the position after its last."""
        word: list[bytes] = []
        first = end = 0
        for position, label in enumerate(labels):
            for run in _RUNS.findall(self._spellings[label]):
                if run.strip(b" " + _BREAK):
                    first, end = first if word else position, position + 1
                    word.append(run)
                elif word:
                    yield b"".join(word).decode(errors="replace"), first, end
                    word = []
        if word:
            yield b"".join(word).decode(errors="replace"), first, end
