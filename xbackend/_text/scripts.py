"""Where words end in scripts that have no spaces, also when a token holds part of a character."""

import codecs
import re
import unicodedata
from collections.abc import Callable

# Kana and Chinese characters. Each counts as a word.
IDEOGRAPHS = (
    "\u3005-\u3007\u3041-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
# With Thai, Lao, Tibetan, Myanmar and Khmer.
UNSPACED = re.compile(f"[{IDEOGRAPHS}\u0e00-\u109f\u1780-\u17ff]")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decode(spelling: bytes) -> str:
    """The inverse of `encode`, which keeps the bytes that are no whole character."""
    return spelling.decode(errors="surrogateescape")


def is_letter(character: str) -> bool:
    """Digits and combining marks are parts of words too."""
    return unicodedata.category(character)[0] in "LMN"


def with_breaks(spelling: bytes, insert: Callable[[str], str]) -> bytes:
    """The spelling, with what `insert` puts beside its characters.

    A character that is cut short gets what goes before another that starts with the same bytes.
    """
    text, used = codecs.utf_8_decode(spelling, "surrogateescape", False)
    if not (rest := spelling[used:]):
        return encode(insert(text))
    like = decode(rest + (b"\x90" if rest == b"\xed" else b"\xb0") * 3)[0]
    return encode(insert(text) + insert(like).partition(like)[0]) + rest
