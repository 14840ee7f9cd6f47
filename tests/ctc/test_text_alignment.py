"""`ctc_align_text` on transcripts as people write them."""

import string
import unicodedata

import numpy as np
import pytest
from ctc.cases import variable
from ctc.search_references import spoken

import xbackend as xb

CAPITALS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
LOWER = ["<blank>", " ", *string.ascii_lowercase]


def rows(tokens, said, transcript):
    """Each word, with the tokens said in its frames, in brackets if it has no confidence."""
    logits = spoken(list(map(tokens.index, said)), len(tokens), 12)
    (words,) = xb.ctc_align_text(logits, [transcript], tokens)
    assert all(word.confidence == 0 or word.confidence > 0.99 for word in words)
    heard = ["".join(said[(word.start + 1) // 2 : (word.end + 1) // 2]) for word in words]
    return [
        (word.text, text if word.confidence else f"[{text}]")
        for word, text in zip(words, heard, strict=True)
    ]


@pytest.mark.parametrize(
    ("transcript", "said", "wanted"),
    [
        ("Hello, World!", "HELLO|WORLD", {"Hello,": "HELLO", "World!": "WORLD"}),
        (
            "Zoë paid 25 €",
            "ZOE|PAID|LOTS|EUROS",
            {"Zoë": "ZOE", "paid": "PAID", "25": "[LOTS]", "€": "[EUROS]"},
        ),
        (
            "R & D at 5%",
            "R|AND|D|AT|FIVE|PC",
            {"R": "R", "&": "[AND]", "D": "D", "at": "AT", "5%": "[FIVE|PC]"},
        ),
        (
            "yes—no--so – on…off",
            "YES|NO|SO|ON|OFF",
            {"yes": "YES", "no": "NO", "so": "SO", "on": "ON", "off": "OFF"},
        ),
        (
            "well-known - and/or",
            "WELL|KNOWN|AND|OR",
            {"well-known": "WELL|KNOWN", "and/or": "AND|OR"},
        ),
        ("“Don’t”\r\n\tU.S.", "DON'T|US", {"“Don’t”": "DON'T", "U.S.": "US"}),
        ("cafe\u0301 Straße", "CAFE|STRASSE", {"cafe\u0301": "CAFE", "Straße": "STRASSE"}),
        ("a * b", "UM|A|SO|ON|B|UM", {"a": "A", "*": "[SO|ON]", "b": "B"}),
        ("a*b", "A|B", {"a": "A", "*": "[]", "b": "B"}),
        ("a мир b", "A|MIR|B", {"a": "A", "мир": "[MIR]", "b": "B"}),
        (" ... ", "A", {}),
    ],
)
def test_a_row_for_each_word_as_it_is_written(transcript, said, wanted):
    found = [
        (text, heard.replace("[|", "[").replace("|]", "]"))
        for text, heard in rows(CAPITALS, said, transcript)
    ]
    assert found == list(wanted.items())


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_turkish(form):
    tokens = [*LOWER, *"ıçş"]
    transcript = unicodedata.normalize(form, "İÇİN IŞIK")
    assert [heard for _, heard in rows(tokens, "için ışık", transcript)] == ["için", "ışık"]


def test_a_model_that_writes_case_and_punctuation():
    tokens = [*LOWER, *string.ascii_uppercase, *",."]
    assert rows(tokens, "Ann, go.", "Ann, go.!") == [("Ann,", "Ann"), ("go.!", "go")]


@pytest.mark.parametrize("pieces", [list("海は広い"), ["▁", "海は", "広", "い"]])
def test_japanese_has_a_row_for_each_character(pieces):
    found = rows(["<blank>", *dict.fromkeys([*pieces, *"海は広い"])], pieces, "「海は、広い。」")
    assert [text for text, _ in found] == ["「海", "は、", "広", "い。」"]
    assert all(text.strip("「、。」") in heard for text, heard in found)


def test_a_model_with_no_word_delimiter():
    tokens = ["<blank>", "<pad>", *string.ascii_lowercase]
    assert rows(tokens, "redboatonetwo", "Red boat 1 2") == [
        ("Red", "red"), ("boat", "boat"), ("1", "[one]"), ("2", "[two]")
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("said", "unused"),
    [
        (["▁", "s", "ail", "ed", "▁home"], ["▁sail", "▁sailed", "home", "▁s"]),
        (["sail", "##ed", "home"], ["sailed", "##home", "ed"]),
        (["sail", "ed", "Ġho", "me"], ["Ġsailed", "home", "Ġhome"]),
        (["sail@@", "ed", "home"], ["sailed", "sail", "home@@"]),
        ([" sailed", " home"], [" sail"]),
    ],
)
def test_a_word_is_cut_into_the_pieces_that_the_model_used(said, unused):
    (first, _), (second, _) = found = rows(["<blank>", *unused, *said], said, "Sailed home.")
    assert (first, second) == ("Sailed", "home.") and "[" not in found[0][1] + found[1][1]


def test_a_ragged_batch_of_a_framework(backend):
    logits, lengths = xb.pad([spoken(each, 4)[0] for each in ([2, 1, 3], [3], [])])
    given = variable(backend, logits.swapaxes(0, 1)), ["A b", "b", ""], "_ ab", lengths
    found = xb.ctc_align_text(*given, layout="TBV")
    assert [[(word.text, word.start, word.end) for word in words] for words in found] == [
        [("A", 0, 1), ("b", 4, 5)], [("b", 0, 1)], []
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("texts", "tokens", "message"),
    [
        ("ab", "_ ab", "texts is one string"),
        (["a", "b"], "_ ab", "2 texts, but .* B=1"),
        (["a"], "_ab", "3 tokens, but .* V=4"),
        (["a"], [*" ab", "[PAD]"], "Pass blank=3"),
        (["ab ab"], "_ ab", "needs 5 frames and has 3"),
    ],
)
def test_mistakes(texts, tokens, message):
    with pytest.raises(xb.XBackendError, match=message):
        xb.ctc_align_text(np.zeros((1, 3, 4)), texts, tokens)
