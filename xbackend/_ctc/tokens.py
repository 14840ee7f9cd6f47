"""What tokens spell: where words end, and the text of a label sequence."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from xbackend.errors import ArgumentError, UnsupportedTypeError

_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's space
_SPECIAL = re.compile(r"<\S+>|\[\S+\]")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback
# Special tokens, without their brackets: the blank's names, and all that stand for no sound.
_BLANKS = {"blank", "blk", "ctc_blank"}
_SILENT = _BLANKS | {"pad", "eps", "space", "s", "/s", "sos", "eos", "bos", "sos/eos", "cls", "sep"}
# A kana or a Chinese character.
_UNSPACED = re.compile(
    "([\u3005-\u3007\u3041-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff])"
)

# A spelling is UTF-8. A word ends at a space, or at this byte, which the text does not show.
_BREAK = b"\xff"
_RUNS = re.compile(rb"[^ \xff]+|[ \xff]+")


def read_texts(name: str, given: Iterable[str]) -> list[str]:
    if not isinstance(given, Iterable):
        raise UnsupportedTypeError(f"{name} is {given!r}. Pass a list of strings.")
    texts = list(given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UnsupportedTypeError(f"{name}[{index}] is {text!r}. Pass a string.")
    return list(map(str, texts))


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decode(spelling: bytes) -> str:
    return spelling.decode(errors="replace")


def _with_breaks(text: str) -> bytes:
    """Makes each character of a script that has no spaces a word."""
    parts = _UNSPACED.split(re.sub(r"\s+", " ", text))
    return _BREAK.join(map(_encode, parts))


def _special_name(token: str) -> str | None:
    return token[1:-1].lower() if _SPECIAL.fullmatch(token) else None


class Vocabulary:
    """The tokens of a model's classes."""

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
        self._check_blank()
        labels = [token for label, token in enumerate(self.tokens) if label != self.blank]
        self._mark = _MARK if any(_MARK in token for token in labels) else "|"
        self.has_spaces = any(
            token in (self._mark, "<space>") or re.search(rf"[\s{_MARK}]", token)
            for token in labels
        )
        self._spellings = list(map(self._spell, self.tokens))
        self._spellings[self.blank] = b""

    def _check_blank(self) -> None:
        """A wrong blank would give fluent nonsense, so refuse one that the tokens contradict."""
        token = self.tokens[self.blank]
        if _special_name(token) in _BLANKS:
            return
        is_text = bool(re.fullmatch(f"[a-zA-Z' |{_MARK}]", token))
        for label, other in enumerate(self.tokens):
            name = _special_name(other)
            if name in _BLANKS or (is_text and (name == "pad" or not other)):
                raise ArgumentError(
                    f"The blank is class {self.blank}, whose token is {token!r}, but class {label} "
                    f"is {other!r}. Pass blank={label}."
                )

    def _spell(self, token: str) -> bytes:
        if byte := _BYTE.fullmatch(token):
            return re.sub(rb"\s", b" ", bytes.fromhex(byte[1]))
        if token == self._mark:
            return b" "
        if (name := _special_name(token)) in _SILENT:
            return b" " if self.has_spaces else _BREAK
        if name:
            return b" %s " % _encode(token)
        if self.has_spaces:
            return _with_breaks(token.replace(_MARK, " "))
        return _BREAK + _encode(token) + _BREAK

    def spellings(self) -> list[bytes]:
        """For the search: each token, with a space wherever a word ends."""
        return [spelling.replace(_BREAK, b" ") for spelling in self._spellings]

    def phrases(self, texts: Iterable[str]) -> list[bytes]:
        """For the search: the words of each text, with single spaces between."""
        if self.has_spaces:
            return [b" ".join(_with_breaks(text).replace(_BREAK, b" ").split()) for text in texts]
        tokens = {_decode(spelling.strip()) for spelling in self.spellings()}
        longest = max(map(len, tokens))
        return [_encode(" ".join(_longest_tokens(text, tokens, longest))) for text in texts]

    def text(self, labels: Sequence[int]) -> str:
        spelled = b"".join([self._spellings[label] for label in labels])
        return _decode(b" ".join(spelled.replace(_BREAK, b"").split()))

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
                    yield _decode(b"".join(word)), first, end
                    word = []
        if word:
            yield _decode(b"".join(word)), first, end


def _longest_tokens(text: str, tokens: Set[str], longest: int) -> Iterator[str]:
    """Cuts a text into tokens from the left. A character that starts none stands alone."""
    for part in text.split():
        start = 0
        while start < len(part):
            pieces = (part[start : start + size] for size in range(longest, 0, -1))
            piece = next((each for each in pieces if each in tokens), part[start])
            yield piece
            start += len(piece)
