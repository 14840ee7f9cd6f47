"""Turns a transcript, as people write it, into a vocabulary's labels."""

import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xbackend._text.scripts import IDEOGRAPHS, decode, encode, is_letter
from xbackend._text.vocabulary import Vocabulary, is_special

LEFT_OUT = "*"
_SPOKEN_PUNCTUATION = "&%#@\u00a7\u2030"
_APOSTROPHES = "\u2019\u2018\u02bc`\u00b4"
_TURKISH = "\u0131\u0130\u011f\u011e\u015f\u015e"
# A hyphen stays in its word, but longer dashes and an ellipsis stand between two.
_WRITTEN = re.compile(r"\*|(?:(?!--)[^\s*\u2012-\u2015\u2026\u200b])+|\u2026|--+|[\u2012-\u2015]")
_IDEOGRAPH = re.compile(f"((?!\u30fb)[{IDEOGRAPHS}][\u3099\u309a\ufe00-\ufe0f]?)")
# What a piece costs, in nats: any at all, and one whose spaces are not where the text has them.
_PIECE_COST, _MISPLACED_COST = 1.0, 5.0


@dataclass
class Row:
    """A word as it was written. `places` has its letters' positions in the target, or a gap's."""

    text: str
    places: list[int] = field(default_factory=list)


class _Piece(NamedTuple):
    label: int
    starts_word: bool
    ends_word: bool


def _is_spoken(character: str) -> bool:
    is_symbol = unicodedata.category(character)[0] == "S" and character not in _APOSTROPHES
    return is_letter(character) or is_symbol or character in _SPOKEN_PUNCTUATION


def _rows_of(written: str) -> list[str]:
    """Each Chinese character or kana is a word. Punctuation stays with the word beside it."""
    rows: list[str] = []
    opening = ""
    for part in filter(None, _IDEOGRAPH.split(written)):
        if not any(map(_is_spoken, part)):
            closing = len(part.rstrip("\u300c\u300e\u300a\u3008\u3010\uff08(\u201c")) if rows else 0
            rows[-1:] = [each + part[:closing] for each in rows[-1:]]
            opening += part[closing:]
        else:
            rows.append(opening + part)
            opening = ""
    return [*rows[:-1], rows[-1] + opening] if rows else []


class Transcriber:
    """Spells transcripts in one vocabulary's tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._pieces: dict[bytes, list[_Piece]] = defaultdict(list)
        self._special: set[str] = set()
        self._spaces: list[int] = []
        for label, spelling in enumerate(vocabulary.spellings()):
            token, core = vocabulary.tokens[label], spelling.strip()
            if core:
                self._pieces[core].append(
                    _Piece(label, spelling[:1] == b" ", spelling[-1:] == b" ")
                )
                self._special.update([token] * is_special(token))
            elif spelling and (not is_special(token) or token.lower() == "<space>"):
                self._spaces.append(label)
        self._longest = max(map(len, self._pieces), default=0)
        texts = [text for core in self._pieces if (text := decode(core)) not in self._special]
        lower = sum(text != text.upper() for text in texts)
        upper = sum(text != text.lower() for text in texts)
        # A few stray letters do not make a vocabulary cased.
        self._case = str.lower if 10 * upper < lower else str.upper if 10 * lower < upper else str
        self._dotless = b"\xc4\xb1" in self._pieces or b"\xc4\xb0" in self._pieces
        self._is_one_alphabet = len({text.lower() for text in texts if len(text) == 1}) < 64

    def spell(self, text: str, costs: Sequence[float], gap: int) -> tuple[list[int], list[Row]]:
        """The target, with the id `gap` for what is left out or cannot be spelled, and the words.

        Of the ways to cut a word into pieces, it takes the one with the lowest sum of `costs`.
        """
        is_turkish = self._dotless and (self._is_one_alphabet or any(c in text for c in _TURKISH))
        target: list[int] = []
        rows: list[Row] = []
        has_ended = True  # Whether a word may start with no space.
        for written in _WRITTEN.findall(text):
            if written == LEFT_OUT:
                rows.append(Row(written, [len(target)]))
                target.append(gap)
                continue
            own = [Row(each) for each in _rows_of(written)]
            rows += own
            spelled = [(row, self._as_spelled(row.text, is_turkish)) for row in own]
            is_spaced = not has_ended
            for is_gap, group in itertools.groupby(spelled, lambda pair: pair[1] is None):
                run = [(row, each or "") for row, each in group]
                if is_gap:
                    target += sorted(self._spaces, key=costs.__getitem__)[:is_spaced]
                    for row, _ in run:
                        row.places.append(len(target))
                        target.append(gap)
                    has_ended = False
                else:
                    has_ended = self._add_run(run, is_spaced, costs, target)
                is_spaced = False
        return target, rows

    def _as_spelled(self, written: str, is_turkish: bool) -> str | None:
        """The word in the model's letters, or None if it has a digit or the like that they lack."""
        if written in self._special:
            return written
        text = unicodedata.normalize("NFC", written)
        if self._case is str.lower:
            text = text.replace("\u0130", "i").replace("I", "\u0131" if is_turkish else "i")
        elif self._case is str.upper and is_turkish:
            text = text.replace("i", "\u0130")
        text = self._case(text)
        letters = "".join(filter(_is_spoken, text))
        # A vocabulary of whole words lacks most letters by themselves.
        for attempt in text, "".join(map(self._as_character, text)), letters:
            if self._can_spell(attempt) and any(map(_is_spoken, attempt)):
                return self._vocabulary.normal(attempt)
        return None

    def _as_character(self, character: str) -> str:
        """The nearest that the tokens have. Punctuation that they lack is silent."""
        if self._can_spell(character):
            return character
        if character in _APOSTROPHES:
            return "'" if self._can_spell("'") else ""
        if not _is_spoken(character):
            return " " if unicodedata.category(character) == "Pd" or character in "/_" else ""
        parts = unicodedata.normalize("NFKD", character)
        bare = "".join(each for each in parts if not unicodedata.combining(each))
        if not character.isalpha() and bare:
            return character
        nearest = character.swapcase(), self._case(bare), bare.swapcase(), character.casefold()
        return next(filter(self._can_spell, nearest), character)

    def _pieces_at(self, text: bytes, start: int) -> Iterator[tuple[int, list[_Piece]]]:
        for end in range(start + 1, min(start + self._longest, len(text)) + 1):
            if pieces := self._pieces.get(text[start:end]):
                yield end, pieces

    def _can_spell(self, text: str) -> bool:
        for word in encode(self._vocabulary.normal(text)).split():
            reached = {0}
            for start in range(len(word)):
                if start in reached:
                    reached.update(end for end, _ in self._pieces_at(word, start))
            if len(word) not in reached:
                return False
        return True

    def _add_run(
        self, run: list[tuple[Row, str]], is_spaced: bool, costs: Sequence[float], target: list[int]
    ) -> bool:
        """Add words that have no space between them. The result says whether a word ends there."""
        owners = [
            row if _is_spoken(character) else None
            for row, text in run
            for character in text
            for _ in encode(character)
        ]
        ends_word = False
        for word in re.finditer(rb"[^ ]+", encode("".join(text for _, text in run))):
            is_spaced = is_spaced if word.start() == 0 else not ends_word
            for piece, start, end in self._cheapest(word[0], is_spaced, costs):
                own = owners[word.start() + start : word.start() + end]
                for row in {id(each): each for each in own if each}.values():
                    row.places.append(len(target))
                target.append(piece.label)
                ends_word = piece.ends_word
        return ends_word

    def _cheapest(
        self, word: bytes, is_spaced: bool, costs: Sequence[float]
    ) -> list[tuple[_Piece, int, int]]:
        """The word's pieces, with the bytes that each spells. A space may be one, of no bytes."""
        space = min(self._spaces, key=costs.__getitem__, default=None)
        space_cost = _MISPLACED_COST if space is None else costs[space] + _PIECE_COST
        best: dict[int, tuple[float, int, _Piece | None]] = {0: (0.0, 0, None)}
        for start in filter(best.__contains__, range(len(word))):
            for end, pieces in self._pieces_at(word, start):
                for piece in pieces:
                    misplaced = (piece.starts_word and start > 0) + (
                        piece.ends_word != (end == len(word))
                    )
                    cost = best[start][0] + costs[piece.label] + _PIECE_COST
                    cost += _MISPLACED_COST * misplaced
                    cost += space_cost * (is_spaced and start == 0 and not piece.starts_word)
                    if cost < best.get(end, (math.inf,))[0]:
                        best[end] = cost, start, piece
        chosen, end = [], len(word)
        while (last := best[end][2]) is not None:
            chosen.append((last, best[end][1], end))
            end = best[end][1]
        if is_spaced and space is not None and not chosen[-1][0].starts_word:
            chosen.append((_Piece(space, True, True), 0, 0))
        return chosen[::-1]
