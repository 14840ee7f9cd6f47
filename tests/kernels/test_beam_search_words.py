"""What the beam search does with tokens: text, timed words, a language model and hot words."""

import functools
import math
import multiprocessing
import os
import pickle
import threading
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ctc.beams import whole_beam
from ctc.search_references import (
    all_sequences,
    bigram_log_probability,
    spoken,
    textbook_search,
    unigrams,
    write_arpa,
)

import xbackend as xb
from xbackend._kernels.ngram.model import NgramModel
from xbackend.errors import ArgumentError, UnsupportedTypeError

# A bigram, as {words: (log10 probability, back-off)}.
NGRAMS = {
    "<s>": (-99, -0.3),
    "</s>": (-0.9, 0),
    "<unk>": (-2.5, 0),
    "a": (-0.6, -0.2),
    "b": (-1.4, 0),
    "ab": (-0.8, -0.4),
    "bab": (-1.1, 0),
    "<s> ab": (-0.2, 0),
    "a b": (-0.1, 0),
    "ab a": (-0.3, 0),
    "ab </s>": (-0.5, 0),
}
LEXICON = {word: NGRAMS[word][0] * math.log(10) for word in ("a", "b", "ab", "bab")}
NFD = functools.partial(unicodedata.normalize, "NFD")
CHARACTERS = ["<blank>", " ", "a", "b"]
VOCABULARIES = {
    "characters": CHARACTERS,
    "pieces": ["<blank>", "▁a", "b", "▁b", "ab"],
    "marks anywhere": ["<blank>", "ab▁", "▁b▁a", "b", "<unk>"],
}


@pytest.fixture
def lm(tmp_path):
    return write_arpa(tmp_path, NGRAMS)


def words_of(labels, tokens):
    text = "".join(tokens[label] for label in labels)
    return text.replace("▁", " ").replace("<unk>", " <unk> ").split()


def unknown_characters(words):
    return sum(len(word) for word in words if word not in LEXICON)


def occurrences(phrases, words):
    return sum(
        words[start : start + len(phrase.split())] == phrase.split()
        for phrase in set(phrases)
        for start in range(len(words))
    )


def noise(*shape, seed=0):
    return 2 * np.random.default_rng(seed).standard_normal(shape)


def said(tokens, pieces, **options):
    logits = spoken([tokens.index(piece) for piece in pieces], len(tokens))
    return xb.CTCDecoder(tokens, **options)(logits)[0][0]


@pytest.mark.parametrize(
    ("pieces", "text", "words"),
    [
        (" hi  a ", "hi a", [("hi", 1, 2), ("a", 5, 5)]),
        ("hi|a", "hi a", [("hi", 0, 1), ("a", 3, 3)]),
        (["a", "<space>", "b"], "a b", [("a", 0, 0), ("b", 2, 2)]),
        (["▁he", "y", "▁", "|", "▁a"], "hey | a", [("hey", 0, 1), ("|", 3, 3), ("a", 4, 4)]),
        (["he", "y▁", "of▁it"], "hey of it", [("hey", 0, 1), ("of", 2, 2), ("it", 2, 2)]),
        (["▁caf", "<0xC3>", "<0xA9>"], "café", [("café", 0, 2)]),
        ("你好", "你好", [("你", 0, 0), ("好", 1, 1)]),
        (["สวัสดี", "<s>", "ครับ"], "สวัสดีครับ", [("สวัสดี", 0, 0), ("ครับ", 2, 2)]),
        (["你好", "▁o", "k"], "你好 ok", [("你", 0, 0), ("好", 0, 0), ("ok", 1, 2)]),
        (["a", "<unk>", "b", "|"], "a <unk> b", [("a", 0, 0), ("<unk>", 1, 1), ("b", 2, 2)]),
        (["你", "[UNK]"], "你 [UNK]", [("你", 0, 0), ("[UNK]", 1, 1)]),
        (["<s>", "a", "</s>", "b", "<sos/eos>", " "], "a b", [("a", 1, 1), ("b", 3, 3)]),
        (
            ["we", "sail", "##ed", ",", "ok"],
            "we sailed, ok",
            [("we", 0, 0), ("sailed,", 1, 3), ("ok", 4, 4)],
        ),
        (["你", "好", "o", "##k"], "你好 ok", [("你", 0, 0), ("好", 1, 1), ("ok", 2, 3)]),
        (["sa@@", "il", "on"], "sail on", [("sail", 0, 1), ("on", 2, 2)]),
        (["sa", "il</w>", "on</w>"], "sail on", [("sail", 0, 1), ("on", 2, 2)]),
        (["a", "Ġcaf", "Ã", "©"], "a café", [("a", 0, 0), ("café", 1, 3)]),
        (["<|en|>", "ä½", "łå¥½", "Ġa"], "你好 a", [("你", 1, 2), ("好", 2, 2), ("a", 3, 3)]),
        ("a| b", "a| b", [("a|", 0, 1), ("b", 3, 3)]),
        ("Ġ|a", "Ġ a", [("Ġ", 0, 0), ("a", 2, 2)]),
        (["<", "a", ">", " "], "<a>", [("<a>", 0, 2)]),
    ],
)
def test_text_and_timed_words(pieces, text, words):
    """A word is given with the positions of its first and last pieces."""
    best = said(["<blank>", *dict.fromkeys(pieces)], pieces)
    assert best.text == text
    timed = [(word, 2 * first, 2 * last + 1) for word, first, last in words]
    assert [(word.text, word.start, word.end) for word in best.words] == timed


def test_a_word_has_the_mean_confidence_of_its_labels():
    logits = np.log([[[0.1, 0.1, 0.7, 0.1], [0.02, 0.04, 0.04, 0.9]]])
    assert xb.CTCDecoder(CHARACTERS)(logits)[0][0].words[0].confidence == pytest.approx(0.8)
    ((best,),) = xb.CTCDecoder()(logits)
    assert (best.labels, best.text, best.words) == ([2, 3], None, None)


@pytest.mark.parametrize("prune", [None, 50])
@pytest.mark.parametrize("kind", VOCABULARIES)
@pytest.mark.parametrize(
    ("weight", "bonus", "hot_bonus"), [(0.7, 1.5, 3), (2, -1, -2), (None, 0, 2), (0, 0, 900)]
)
def test_a_wide_beam_is_brute_force(lm, kind, weight, bonus, hot_bonus, prune):
    tokens, phrases = VOCABULARIES[kind], ["a b", "b", "b", "b b", "ab", "a b ab"]
    logits, expected = noise(9 - len(tokens), len(tokens)), {}
    for labels, (ctc, _) in all_sequences(logits).items():
        words = words_of(labels, tokens)
        fused = 0 if weight is None else weight * bigram_log_probability(NGRAMS, words)
        expected[labels] = (
            ctc,
            ctc + fused + bonus * len(words) + hot_bonus * occurrences(phrases, words),
        )
    if weight and prune:  # what leads only for want of the charge on unknown words is pruned
        charges = {
            labels: 1.5 * weight * unknown_characters(words_of(labels, tokens))
            for labels in expected
        }
        winner = max(expected, key=lambda labels: expected[labels][1] - charges[labels])
        expected = {key: each for key, each in expected.items() if each[1] <= expected[winner][1]}
    options = {} if weight is None else {"lm": lm, "lm_weight": weight, "word_bonus": bonus}
    decoder = xb.CTCDecoder(
        tokens,
        beam=999,
        nbest=999,
        prune=prune,
        hotwords=phrases,
        hotword_bonus=hot_bonus,
        **options,
    )
    (found,) = decoder(logits[None])
    best_of_text = {}
    for labels in sorted(expected, key=lambda labels: expected[labels][1]):
        best_of_text[" ".join(words_of(labels, tokens))] = labels
    assert sorted(tuple(each.labels) for each in found) == sorted(best_of_text.values())
    assert [each.score for each in found] == sorted((each.score for each in found), reverse=True)
    wanted = np.array([expected[tuple(each.labels)] for each in found])
    np.testing.assert_allclose([each.ctc_score for each in found], wanted[:, 0], 0, 1e-11)
    np.testing.assert_allclose([each.score for each in found], wanted[:, 1], 0, 1e-5)
    hot = [hot_bonus * occurrences(phrases, each.text.split()) for each in found]
    np.testing.assert_allclose(
        [each.lm_score for each in found], np.diff(wanted)[:, 0] - hot, 0, 1e-5
    )
    assert all(
        [word.text for word in each.words] == words_of(each.labels, tokens) for each in found
    )


@pytest.mark.parametrize("prune", [None, 6])
@pytest.mark.parametrize("kind", ["characters", "pieces", "marks anywhere"])
@pytest.mark.parametrize("seed", range(2))
def test_the_bounds_skip_no_prefix_that_would_survive(lm, kind, seed, prune):
    tokens, phrases, weight, bonus, hot_bonus = VOCABULARIES[kind], ["ab a", "bab"], 0.8, 2.5, 4

    def estimate(labels, with_credit=True):
        """What ranks a prefix beside its CTC score, as docs/decoding.md describes it."""
        text = "".join(tokens[label] for label in labels)
        *words, last = text.replace("▁", " ").replace("<unk>", " <unk> ").split(" ")
        words = [word for word in words if word]
        log_probability = bigram_log_probability(NGRAMS, words, end=False)
        log_probability -= 1.5 * unknown_characters(words)
        if last:
            ahead = [score for word, score in LEXICON.items() if word.startswith(last)]
            log_probability += max(ahead, default=-2.5 * math.log(10) - 1.5 * len(last))
        tail = " ".join(["", *words, last])
        begun = [
            size / (len(phrase) + 1)
            for phrase in phrases
            for size in range(len(phrase) + 1)
            if tail.endswith(" " + phrase[:size])
        ]
        hot = occurrences(phrases, words) + max(begun, default=0) * with_credit
        return weight * log_probability + bonus * (len(words) + bool(last)) + hot_bonus * hot

    logits = noise(25, len(tokens), seed=seed)
    options = {"lm_weight": weight, "word_bonus": bonus, "hotword_bonus": hot_bonus}
    decoder = xb.CTCDecoder(tokens, beam=6, prune=prune, lm=lm, hotwords=phrases, **options)
    found = whole_beam(decoder, logits)
    expected = textbook_search(logits, 6, prune, estimate, lambda each: estimate(each, False))
    assert found == pytest.approx({key: expected.get(key) for key in found if prune} or expected)


@pytest.mark.parametrize("source", ["lm", "hotwords"])
def test_the_narrowest_beam_looks_ahead_inside_a_word(tmp_path, source):
    tokens = ["<blank>", " ", *"catk"]
    logits = spoken([2, 3, 4], 6)
    logits[0, 0, 5] = 31
    options = {source: unigrams(tmp_path, "cat") if source == "lm" else ["cat"]}
    assert xb.CTCDecoder(tokens, beam=1)(logits)[0][0].text == "kat"
    assert xb.CTCDecoder(tokens, beam=1, **options)(logits)[0][0].text == "cat"


def test_a_likely_unk_does_not_favour_misspellings(tmp_path):
    """As in LibriSpeech's models, where <unk> is likelier than most words."""
    lm = write_arpa(tmp_path, NGRAMS | {"bab": (-4, 0)})
    logits = spoken([3, 2, 3, 0], 4)
    logits[0, 6, 2] = 29
    assert xb.CTCDecoder(CHARACTERS, lm=lm)(logits)[0][0].text == "bab"
    assert xb.CTCDecoder(CHARACTERS, lm=lm, prune=None)(logits)[0][0].text == "baba"
    assert said(CHARACTERS, "baba", lm=lm).text == "baba"


def test_a_hot_word_need_not_be_in_the_model(tmp_path):
    tokens, lm = ["<blank>", " ", *"catk"], unigrams(tmp_path, "cat")
    logits = spoken([5, 3, 4], 6)
    logits[0, 0, 2] = 27
    assert xb.CTCDecoder(tokens, lm=lm)(logits)[0][0].text == "cat"
    assert xb.CTCDecoder(tokens, lm=lm, hotwords={"kat": 10})(logits)[0][0].text == "kat"


@pytest.mark.parametrize(
    ("pieces", "phrase", "count"),
    [
        ("abab ab", "ab", 1),
        ("a  b a b", " a\tb ", 2),
        ("a a a b", "a a b", 1),
        ("在北京北", "北京", 1),
        (["在北", "京", "▁ok"], "北京 ok", 1),
        (["ที่", "บ้าน", "ที"], "ที่บ้าน", 1),
        ("ไปบ้านนะ ", "บ้าน", 1),
        ("(ab), ab. abb", "ab", 2),
        ("a-b a - b", "a-b", 2),
        ("서울에 서우 ab을", "서울", 1),
        ("서울에 서우 ab을", "ab", 1),
        (NFD("서울에 서우"), "서우", 1),
        ("用ab打 ", "ab", 1),
        ("zoé zoe", NFD("zoé"), 1),
        (NFD("zoé zoe"), "zoé", 1),
        (NFD("zoé zoe"), "zoe", 1),
        (["Ġa", "åĮ", "Ĺäº", "¬", "Ġ", "Ã", "©"], "北京 é", 1),
        (["a", "##b", "b", ","], "ab b", 1),
        (["a", "<unk>", " ", *"unk"], "<unk>", 1),
    ],
)
def test_hot_phrases_match_whole_words(pieces, phrase, count):
    best = said(["<blank>", *dict.fromkeys(pieces)], pieces, hotwords=[phrase], hotword_bonus=1)
    assert best.score - best.ctc_score == pytest.approx(count)


def test_a_decoder_pickles_and_streams_with_its_model(lm, monkeypatch):
    monkeypatch.chdir(lm.parent)
    options = {"beam": 7, "nbest": 3, "prune": 4, "lm_weight": 0.3, "word_bonus": 2, "blank": -1}
    decoder = xb.CTCDecoder("ab _", lm=lm.name, hotwords=iter(["ba"]), hotword_bonus=2, **options)
    monkeypatch.chdir("/")
    logits, stream = noise(1, 40, 4), pickle.loads(pickle.dumps(decoder)).stream()
    for frame in logits[0]:
        stream.feed(frame[None])
    assert [stream.finish()] == decoder(logits) == pickle.loads(pickle.dumps(decoder(logits)))


@pytest.mark.parametrize(
    ("tokens", "words", "message"),
    [
        ("_ ab'", ["A", "AB", "BA", "'"], r"25.0% .* \['A', 'AB', 'BA'\]. The letter case differs"),
        (["_", "▁AB", "A"], ["ab", "aba"], "letter case differs"),
        ("_ ab", ["a", "b"], "could be words or tokens. Pass lm=NGram"),
        ("_ ab", ["A", "B", "|"], "letter case differs"),
        (["_", "▁a", "▁b"], ["▁a", "▁c", "d"], "model of these very tokens"),
        (["_", "▁a", "▁b"], ["d", "e"], r"NeMo's token models.* chr\(100 \+ i\)"),
        ("_ ab", ["да", "нет"], "Use a model of the words that the tokens spell"),
        (["_", "▁a", "▁b"], ["ab"], "cannot spell the vocabulary"),
    ],
)
def test_a_vocabulary_that_the_tokens_cannot_spell(tmp_path, tokens, words, message):
    with pytest.raises(ArgumentError, match=message):
        xb.CTCDecoder(tokens, lm=unigrams(tmp_path, *words))


def test_the_tokens_need_not_spell_every_word(tmp_path):
    lm = unigrams(tmp_path, "ab", "café", "3", "x")
    best = said(CHARACTERS, "ab", lm=lm, lm_weight=1, word_bonus=0)
    assert best.score == pytest.approx(-2 * math.log(10))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"hotwords": ["a", "AB"]}, ArgumentError, r"'AB' is in another .* pass 'ab'"),
        (
            {"hotwords": ["a-b", "b", "éx"]},
            ArgumentError,
            "2 of .*'a-b' has '-'; 'éx' has 'é', 'x'",
        ),
        ({"hotwords": ["ax"], "tokens": "_ab"}, ArgumentError, "'ax' has 'x'"),
        ({"hotwords": {"a": "1"}}, ArgumentError, r"hotwords\['a'\] is '1'"),
        ({"unknown_penalty": -10}, ArgumentError, "It is a cost"),
        ({"tokens": ["я", "|", "[UNK]", "[PAD]"]}, ArgumentError, "Pass blank=3"),
        ({"tokens": ["!", "|", "a", "[PAD]"]}, ArgumentError, "Pass blank=3"),
        ({"tokens": ["", "_a", "_b", "c"]}, ArgumentError, "'_a', have '_', which is no mark"),
        ({"tokens": ["", "a￭", "b￭", "|"]}, ArgumentError, "have '￭', which is no mark"),
        ({"tokens": ["", "▁a", "##b", "c"]}, ArgumentError, "mix SentencePiece's ▁ with WordPiece"),
        ({"hotwords": [" "]}, ArgumentError, "has no word"),
        ({"hotwords": "ab"}, UnsupportedTypeError, "one string"),
        ({"hotwords": [3]}, UnsupportedTypeError, r"hotwords\[0\] is 3"),
        ({"hotwords": ["a"], "tokens": None}, ArgumentError, "need tokens"),
        ({"lm": "lm.arpa", "tokens": None}, ArgumentError, "need tokens"),
        ({"tokens": {"a": 1, "_": 0}}, UnsupportedTypeError, "order of the classes"),
        ({"tokens": 4}, UnsupportedTypeError, "list of strings"),
        ({"tokens": [" ", "a", "b", ""]}, ArgumentError, "Pass blank=3"),
        ({"tokens": ["a", "|", "[PAD]", "b"]}, ArgumentError, "Pass blank=2"),
        ({"tokens": ["<unk>", "a", "b", "<blk>"]}, ArgumentError, "Pass blank=3"),
        ({"tokens": "_ab"}, ArgumentError, "3 tokens, but .* V=4"),
        ({"blank": 4}, ArgumentError, "blank is 4, but there are 4 tokens"),
        ({"blank": 4, "tokens": None}, ArgumentError, "blank is 4, but .* V=4"),
        ({"beam": 0}, ArgumentError, "beam is 0"),
        ({"beam": 2**40}, ArgumentError, "at most"),
        ({"nbest": 1.0}, ArgumentError, "nbest is 1.0"),
        ({"nbest": 5, "beam": 4}, ArgumentError, "Pass beam=5 or more"),
        ({"prune": -5}, ArgumentError, "prune is -5"),
        ({"lm_weight": -1}, ArgumentError, "lm_weight is -1"),
        ({"word_bonus": math.nan}, ArgumentError, "word_bonus is nan"),
        ({"hotword_bonus": "9"}, ArgumentError, "hotword_bonus is '9'"),
    ],
)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=message):
        xb.CTCDecoder(**{"tokens": CHARACTERS} | arguments)(noise(1, 3, 4))


def test_each_hot_word_may_have_its_own_bonus():
    best = said(CHARACTERS, "a b ab", hotwords={"a": -3, "b": 2, "ab": None}, hotword_bonus=0.25)
    assert best.score - best.ctc_score == pytest.approx(-3 + 2 + 0.25)


def test_a_short_hot_word_stays_out_of_pauses():
    tokens = ["<blank>", " ", *"abx"]
    logits = spoken([2, 1, 0, 1, 3, 1, 0], 5, margin=6)
    assert xb.CTCDecoder(tokens, hotwords=["x", "xx"])(logits)[0][0].text == "a b"


@pytest.mark.parametrize("beam", [1, 4, 32])
@pytest.mark.parametrize("bonus", [20, 200, 1e5])
def test_a_hot_word_that_cannot_be_completed_leaves_no_fragment(beam, bonus):
    tokens, text = ["<blank>", " ", *"abc"], "ba ab baab a ab bb"
    logits = spoken(list(map(tokens.index, text)), 5)
    logits[0, :, :2] = logits[0, :, :2].clip([22, 21])
    decoder = xb.CTCDecoder(tokens, beam=beam, hotwords=["abc", "ab bc"], hotword_bonus=bonus)
    assert decoder(logits)[0][0].text == text


@pytest.mark.parametrize("with_model", [False, True])
def test_an_n_best_has_as_many_texts_as_hypotheses(lm, with_model):
    logits = spoken([2, 3, 1, 0, 2, 1, 0, 3, 2, 3, 1, 0, 2, 0], 4, margin=7)
    logits[0, :, 1] = np.maximum(logits[0, :, 1], 7 * (logits[0].argmax(axis=1) == 0) - 3)
    logits[0, [6, 7, 12, 13, 22, 23, 26, 27], 1] = 7  # A pause may hold any number of spaces.
    (found,) = xb.CTCDecoder(CHARACTERS, nbest=10, lm=lm if with_model else None)(logits)
    assert len({each.text for each in found}) == len(found) == 10


def test_replace_gives_what_the_constructor_gives_and_reads_nothing(lm):
    changes = {"lm_weight": 0.2, "hotwords": ["ba"], "nbest": 3, "unknown_penalty": 4}
    logits, first = noise(2, 30, 4), xb.CTCDecoder(CHARACTERS, lm=lm, beam=9)
    before, wanted = first(logits), xb.CTCDecoder(CHARACTERS, lm=lm, beam=9, **changes)(logits)
    lm.unlink()
    with mock.patch.object(NgramModel, "unigrams", side_effect=AssertionError):
        assert first.replace(**changes)(logits) == wanted != before
    assert first(logits) == before
    with pytest.raises(AttributeError, match=r"decoder.replace\(lm_weight="):
        first.lm_weight = 0
    with pytest.raises(TypeError, match=r"replace got alpha.* lm_weight"):
        first.replace(alpha=0)


def test_a_forked_child_reads_a_hypothesis_while_a_thread_is_reading_one():
    def slowly(*given):
        entered.set()
        leave.wait()
        return []

    entered, leave = threading.Event(), threading.Event()
    held, other = said(CHARACTERS, "ab"), said(CHARACTERS, "a b")
    held._vocabulary.words = slowly
    (reader := threading.Thread(target=lambda: held.words)).start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(len(other.words)))
    child.start()
    child.join(20)
    child.kill()
    leave.set()
    reader.join()
    assert child.exitcode == 2


def test_what_version_0_1_pickled_still_opens():
    decoder, found = pickle.loads(Path(__file__).with_name("decoded_by_0.1.0.pickle").read_bytes())
    assert [each.text for each in found] == ["ac", "c"] and math.isnan(found[0].lm_score)
    assert [each.words[0].end for each in found] == [2, 2]
    assert decoder(np.log([[[0.1, 0.6, 0.2, 0.1], [0.1, 0.1, 0.1, 0.7]]])) == [found]
