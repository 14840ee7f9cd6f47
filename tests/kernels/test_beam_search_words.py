"""What the beam search does with tokens: text, timed words, a language model and hot words."""

import itertools
import math
import pickle

import numpy as np
import pytest
from ctc.search_references import all_sequences, spoken, textbook_search

import xbackend as xb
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
CHARACTERS = ["<blank>", " ", "a", "b"]
VOCABULARIES = {
    "characters": CHARACTERS,
    "pieces": ["<blank>", "▁a", "b", "▁b", "ab"],
    "marks anywhere": ["<blank>", "ab▁", "▁b▁a", "b", "<unk>"],
    "no spaces": ["<blank>", "a", "b", "ab"],
}


def write_arpa(folder, ngrams):
    orders = [[key for key in ngrams if key.count(" ") == spaces] for spaces in (0, 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(keys)}" for n, keys in enumerate(orders, 1) if keys)]
    lines += ["\\1-grams:", *(f"{ngrams[key][0]} {key} {ngrams[key][1]}" for key in orders[0])]
    lines += ["\\2-grams:"] * bool(orders[1]) + [f"{ngrams[key][0]} {key}" for key in orders[1]]
    (folder / "lm.arpa").write_text("\n".join([*lines, "\\end\\"]), encoding="utf-8")
    return folder / "lm.arpa"


def unigrams(folder, *words):
    return write_arpa(folder, dict.fromkeys(["<s>", "</s>", *words], (-1, 0)) | {"<unk>": (-7, 0)})


@pytest.fixture
def lm(tmp_path):
    return write_arpa(tmp_path, NGRAMS)


def sentence_log_probability(words, end=True):
    words = ["<s>", *(word if word in NGRAMS else "<unk>" for word in words), *["</s>"] * end]
    return math.log(10) * sum(
        NGRAMS[f"{a} {b}"][0] if f"{a} {b}" in NGRAMS else NGRAMS[a][1] + NGRAMS[b][0]
        for a, b in itertools.pairwise(words)
    )


def words_of(labels, tokens):
    glue = " " if tokens == VOCABULARIES["no spaces"] else ""
    text = glue.join(tokens[label] for label in labels)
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
        fused = 0 if weight is None else weight * sentence_log_probability(words)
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
    assert len(found) == len(expected)
    assert [each.score for each in found] == sorted((each.score for each in found), reverse=True)
    wanted = np.array([expected[tuple(each.labels)] for each in found])
    np.testing.assert_allclose([each.ctc_score for each in found], wanted[:, 0], 0, 1e-11)
    np.testing.assert_allclose([each.score for each in found], wanted[:, 1], 0, 1e-5)
    assert all(
        [word.text for word in each.words] == words_of(each.labels, tokens) for each in found
    )


@pytest.mark.parametrize("prune", [None, 6])
@pytest.mark.parametrize("kind", ["characters", "pieces", "marks anywhere"])
@pytest.mark.parametrize("seed", range(2))
def test_the_bounds_skip_no_prefix_that_would_survive(lm, kind, seed, prune):
    tokens, phrases, weight, bonus, hot_bonus = VOCABULARIES[kind], ["ab a", "bab"], 0.8, 2.5, 4

    def estimate(labels):
        """What ranks a prefix beside its CTC score, as docs/decoding.md describes it."""
        text = "".join(tokens[label] for label in labels)
        *words, last = text.replace("▁", " ").replace("<unk>", " <unk> ").split(" ")
        words = [word for word in words if word]
        log_probability = sentence_log_probability(words, end=False)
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
        hot = occurrences(phrases, words) + max(begun, default=0)
        return weight * log_probability + bonus * (len(words) + bool(last)) + hot_bonus * hot

    logits = noise(25, len(tokens), seed=seed)
    options = {"lm_weight": weight, "word_bonus": bonus, "hotword_bonus": hot_bonus}
    decoder = xb.CTCDecoder(
        tokens, beam=6, nbest=6, prune=prune, lm=lm, hotwords=phrases, **options
    )
    found = {tuple(each.labels): each.ctc_score for each in decoder(logits[None])[0]}
    expected = textbook_search(logits, 6, prune, estimate)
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
    assert xb.CTCDecoder(tokens, lm=lm, hotwords=["kat"])(logits)[0][0].text == "kat"


@pytest.mark.parametrize(
    ("pieces", "phrase", "count"),
    [
        ("abab ab", "ab", 1),
        ("a  b a b", " a\tb ", 2),
        ("a a a b", "a a b", 1),
        ("在北京北", "北京", 1),
        (["在北", "京", "▁ok"], "北京 ok", 1),
        (["ที่", "บ้าน", "ที"], "ที่บ้าน", 1),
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
        ("_ab", ["ab", "ba", "bb", "a"], "No token is a space"),
        ("_ 你好", ["你好", "好好"], "script has no spaces"),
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
        ({"hotwords": ["a", "AB"]}, ArgumentError, r"hotwords\[1\], 'AB'.* pass 'ab'"),
        ({"hotwords": ["a-b"]}, ArgumentError, "cannot spell hotwords"),
        ({"hotwords": ["ax"], "tokens": "_ab"}, ArgumentError, "cannot spell hotwords"),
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
