"""Tells from its tokens how a vocabulary marks the ends of words."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xbackend._text.scripts import decode, is_letter
from xbackend.errors import ArgumentError

UNDERLINE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's space

# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(each): each for each in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): each for index, each in enumerate(_OTHERS)}

# What a token of letters starts or ends with. Those of contractions and of phones are no marks.
_AFFIX = re.compile(r"^[^\w'\u2019.\-]+|^_+|(?:<[^<>]+>|[^\w'\u2019.\-:~`\\]+|_+)$")


class Marks(NamedTuple):
    name: str
    pattern: re.Pattern[str]  # It is found in a token that has the mark.
    spell: Callable[[str], str]  # It gives a token's text, with a space where a word ends.
    # Whether a word ends wherever there is no mark, even between two Chinese characters.
    implies_spaces: bool = False


def _of_wordpiece(token: str) -> str:
    if token.startswith("##") and len(token) > 2:
        return token[2:]
    return token if token.startswith((".", ",", "?", "!")) else f" {token}"  # So does its decoder.


def _of_bytes(token: str) -> str:
    """A token that was added to the vocabulary later is written plainly."""
    is_coded = all(each in _BYTE_OF for each in token)
    return decode(bytes(map(_BYTE_OF.__getitem__, token))) if is_coded else token


SPACES = Marks("spaces", re.compile(" "), str)
BAR = Marks("'|'", re.compile(r"^\|$"), lambda token: " " if token == "|" else token)
_SENTENCEPIECE = Marks(
    f"SentencePiece's {UNDERLINE}", re.compile(UNDERLINE), lambda each: each.replace(UNDERLINE, " ")
)
_BYTES = Marks("byte-level BPE's \u0120", re.compile("^\u0120."), _of_bytes)
SUBWORDS = (
    _SENTENCEPIECE,
    _BYTES,
    Marks("WordPiece's ##", re.compile("^##[^#]"), _of_wordpiece, True),
    Marks(
        "a final @@",
        re.compile("[^@]@@$"),
        lambda token: token[:-2] if token.endswith("@@") and len(token) > 2 else f"{token} ",
        True,
    ),
    Marks("a final </w>", re.compile("</w>$"), lambda token: token.replace("</w>", " "), True),
)


def marks_of(tokens: Sequence[str], has_space: bool) -> Marks | None:
    """For the tokens that are not special. `has_space` says that one of the others is a space.

    A large vocabulary has a few tokens that look like another's marks, so the most frequent wins.
    """
    counts = [sum(1 for token in tokens if each.pattern.search(token)) for each in SUBWORDS]
    (most, best), (second, rival) = sorted(((n, -i) for i, n in enumerate(counts)))[:-3:-1]
    if most and 4 * second > most:
        raise ArgumentError(
            f"The tokens mix {SUBWORDS[-best].name} with {SUBWORDS[-rival].name}, so it is unclear "
            "where words end. Pass the tokens of one tokenizer."
        )
    if most:
        return SUBWORDS[-best]
    if _BYTE_OF.keys() <= set(tokens):
        return _BYTES
    if has_space or any(" " in token for token in tokens):
        return SPACES
    _refuse_unknown_marks(tokens)
    if "|" in tokens:
        return BAR
    return SPACES if any(token.isspace() for token in tokens) else None


def _refuse_unknown_marks(tokens: Sequence[str]) -> None:
    worded = [token for token in tokens if len(token) > 1 and any(map(is_letter, token))]
    examples = {mark: token for token in reversed(worded) for mark in _affixes(token)}
    for mark, count in Counter(mark for each in worded for mark in _affixes(each)).most_common(1):
        if count >= max(2, len(worded) / 10):
            raise ArgumentError(
                f"{count} tokens, such as {examples[mark]!r}, have {mark!r}, which is no mark that "
                f"xbackend knows. It knows {', '.join(each.name for each in SUBWORDS)}. Rewrite "
                "the tokens without it, and with a space wherever one starts or ends a word."
            )


def _affixes(token: str) -> list[str]:
    """A regular expression counts combining marks as no letters."""
    return [each for each in _AFFIX.findall(token) if not is_letter(each[0])]
