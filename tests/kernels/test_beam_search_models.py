"""Each way to read a language model, against brute force."""

import itertools
import math
import pickle
import unicodedata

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

WEIGHTS = {"lm_weight": 0.7, "word_bonus": 1.25}


def noise(*shape, seed=0):
    return 2 * np.random.default_rng(seed).standard_normal(shape)


def random_bigram(entries):
    random, words = np.random.default_rng(0), ["<s>", "</s>", "<unk>", *entries]
    pairs = [f"{a} {b}" for a, b in itertools.product(words, words[1:]) if random.random() < 0.4]
    return {each: (random.uniform(-2, -0.5), random.uniform(-1, 0)) for each in words + pairs}


def text_of(tokens, labels):
    (best,) = xb.CTCDecoder(tokens, beam=1)(spoken([*labels, 0], len(tokens)))[0]
    return best.text, len(best.words)


def assert_is_brute_force(tokens, lm_score, frames=4, **options):
    """`lm_score` takes the labels, their text and its number of words."""
    logits, best = noise(frames, len(tokens)), {}
    for labels, (ctc, _) in all_sequences(logits).items():
        text, words = text_of(tokens, labels)
        added = lm_score(labels, text, words)
        if added > -math.inf:
            best[text] = max(best.get(text, (-math.inf,)), (ctc + added, added))
    decoder = xb.CTCDecoder(tokens, beam=2000, nbest=2000, prune=None, **WEIGHTS, **options)
    (found,) = decoder(logits[None])
    assert sorted(each.text for each in found) == sorted(best)
    assert [each.score for each in found] == sorted((each.score for each in found), reverse=True)
    wanted = [best[each.text] for each in found]
    np.testing.assert_allclose([(each.score, each.lm_score) for each in found], wanted, 0, 1e-5)


# The tokens after the blank, and each one's entries in the model.
TOKEN_MODELS = {
    "SentencePiece": {"▁a": "▁a", "b": "b", "▁": "▁", "▁ab": "▁ab"},
    "WordPiece": {"a": "a", "##b": "##b", "ab": "ab", "[SEP]": ""},
    "byte-level": {"Ġa": "Ġa", "Ã": "Ã", "©": "©", "b": "b"},
    "@@": {"a@@": "a@@", "b": "b", "ab": "ab"},
    "characters": {" ": "|", "a": "a", "b": "b"},
    "ESPnet's characters": {"<space>": "<space>", "a": "a", "b": "b"},
    "characters of pieces": {"▁a": "| a", "b": "b", "▁ba": "| b a"},
    "Chinese characters": {"天": "天", "气": "气", "好": "好"},
    "Chinese pieces": {"▁": "", "天": "天", "天气": "天 气"},
    "phones": {"|": "|", "AA": "AA", "A": "A"},
}


@pytest.mark.parametrize("kind", TOKEN_MODELS)
@pytest.mark.parametrize("penalty", [None, 3, math.inf])
def test_a_model_of_tokens(tmp_path, kind, penalty):
    tokens, entries = ["<blank>", *TOKEN_MODELS[kind], "z"], ["", *TOKEN_MODELS[kind].values(), "z"]
    ngrams = random_bigram(dict.fromkeys(" ".join(entries[:-1]).split()))

    def lm_score(labels, text, words):
        own = " ".join(entries[label] for label in labels).split()
        steps = np.diff(
            [bigram_log_probability(ngrams, own[:n], False) for n in range(len(own) + 1)]
        )
        total = 0.7 * bigram_log_probability(ngrams, own) + 1.25 * words
        unknown = [step for step, entry in zip(steps, own, strict=True) if entry == "z"]
        return total if penalty is None else total - sum(0.7 * step + penalty for step in unknown)

    lm = write_arpa(tmp_path, ngrams)
    assert_is_brute_force(tokens, lm_score, 3, lm=lm, unknown_penalty=penalty)


@pytest.mark.parametrize("classes", [5, 80])
def test_the_bounds_on_a_model_of_tokens_skip_no_prefix_that_would_survive(tmp_path, classes):
    tokens = ["<blank>", *(f"{'▁' * (label % 2)}p{label}" for label in range(1, classes))]
    ngrams = random_bigram(tokens[1:])
    if classes > 64:  # Few enough that most histories have no row of bounds.
        ngrams = {key: each for key, each in ngrams.items() if " " not in key or each[0] > -0.6}

    def estimate(labels):
        own = [tokens[label] for label in labels]
        words = len("".join(own).replace("▁", " ").split())
        return 0.7 * bigram_log_probability(ngrams, own, False) + 1.25 * words

    decoder = xb.CTCDecoder(tokens, lm=write_arpa(tmp_path, ngrams), beam=6, prune=None, **WEIGHTS)
    for logits in 1.5 * noise(3, 6, classes):
        expected = textbook_search(logits, 6, None, estimate)
        # With a hot word, the contenders are ranked by their scores and not by their bounds.
        assert whole_beam(decoder.replace(hotwords={"p1": 0}), logits) == pytest.approx(expected)
        assert max(expected, key=lambda each: expected[each] + estimate(each)) in whole_beam(
            decoder, logits
        )


def test_nemos_model_of_tokens(tmp_path):
    tokens = ["<unk>", "▁a", "b", "▁ab", "<blank>"]
    ngrams = random_bigram("efg")
    decoder = xb.CTCDecoder(tokens, blank=-1, lm=write_arpa(tmp_path, ngrams), nbest=9, **WEIGHTS)
    for each in decoder(noise(1, 6, 5))[0]:
        added = 0.7 * bigram_log_probability(ngrams, [chr(100 + label) for label in each.labels])
        assert each.lm_score == pytest.approx(added + 1.25 * len(each.words), abs=1e-5)


def test_a_unit_settles_the_doubt_and_survives_a_pickle(tmp_path):
    path, logits = unigrams(tmp_path, "a", "b"), spoken([2, 3, 1, 2], 4, 99)
    for unit, log10 in {"word": -7 - 1 - 1, "token": -4}.items():
        lm = pickle.loads(pickle.dumps(xb.NGram(path, unit=unit)))
        ((best,),) = xb.CTCDecoder("_ ab", lm=lm, lm_weight=1, word_bonus=0)(logits)
        assert best.lm_score == pytest.approx(log10 * math.log(10))
    with pytest.raises(ValueError, match="unit is 'char'"):
        xb.NGram(path, unit="char")


def divisions(text, known):
    """Each way to cut a text into known words and single characters."""
    if not text:
        yield []
    for end in range(1, len(text) + 1):
        if end == 1 or text[:end] in known:
            yield from ([text[:end], *rest] for rest in divisions(text[end:], known))


@pytest.mark.parametrize("penalty", [None, math.inf])
@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ("天气好", ["天气", "好", "天气好", "气好", "好好"]),
        (["▁", "天气", "气", "好"], ["天气", "好", "天气好", "气好", "好好"]),
        (["|", *"กนา"], ["กา", "นา", "กาน", "น"]),
    ],
)
def test_a_model_of_words_scores_the_best_division_of_a_script_without_spaces(
    tmp_path, tokens, words, penalty
):
    ngrams = random_bigram(words)

    def lm_score(labels, text, _):
        ways = itertools.product(*(divisions(part, words) for part in text.split()))
        return max(
            0.7 * bigram_log_probability(ngrams, way) + 1.25 * len(way)
            if penalty is None or set(way) <= set(words)
            else -math.inf
            for way in (list(itertools.chain(*each)) for each in ways)
        )

    lm = write_arpa(tmp_path, ngrams)
    assert_is_brute_force(["<blank>", *tokens], lm_score, lm=lm, unknown_penalty=penalty)


def test_words_are_found_in_tokens_that_split_their_characters(tmp_path):
    tokens, lm = ["<blank>", "Ġa", "å¤", "©æ°", "Ķ"], unigrams(tmp_path, "天气", "a")
    ((best,),) = xb.CTCDecoder(tokens, lm=lm, lm_weight=1, word_bonus=0)(spoken([1, 2, 3, 4], 5))
    assert (best.text, best.lm_score) == ("a天气", pytest.approx(-3 * math.log(10)))


@pytest.mark.parametrize("penalty", [0, 4.5, math.inf])
def test_the_cost_of_an_unknown_word(tmp_path, penalty):
    ngrams = {"<s>": (-99, 0), "</s>": (-1, 0), "a": (-1, 0), "ab": (-2, 0)}

    def lm_score(labels, text, words):
        hot = max(0.7 * -5 * math.log(10), -penalty)  # The model has no <unk>.
        costs = {"a": -0.7 * math.log(10), "ab": -1.4 * math.log(10), "bb": hot}
        return sum(costs.get(word, -penalty) + 1.25 for word in text.split()) - 0.7 * math.log(10)

    options = {"lm": write_arpa(tmp_path, ngrams), "unknown_penalty": penalty}
    assert_is_brute_force("_ ab", lm_score, 5, hotwords={"bb": 0}, **options)


@pytest.mark.parametrize("beam", [1, 32])
@pytest.mark.parametrize("margin", [8, 200])
def test_a_closed_vocabulary_gives_only_its_words(tmp_path, beam, margin):
    tokens, lm = ["<blank>", " ", *"abc"], unigrams(tmp_path, "ab", "abcabc", "ca")
    decoder = xb.CTCDecoder(tokens, lm=lm, beam=beam, unknown_penalty=math.inf, hotwords=["bb"])
    logits = spoken(list(map(tokens.index, "ab cc bb ca abca")), 5, margin)
    stream = decoder.stream()
    so_far = [stream.feed(frame[None]).text for frame in logits[0]]
    assert set(" ".join(so_far).split()) <= {"ab", "abcabc", "ca", "bb"}
    assert so_far[-1].startswith("ab") and (margin < 100 or "bb ca" in so_far[-1])
    with pytest.raises(ValueError, match="Utterance 0 has no hypothesis"):
        decoder(np.where(logits, 0, -np.inf))
    stream = decoder.stream()
    for call in (lambda: stream.feed(np.where(logits[0], 0, -np.inf)), stream.finish):
        with pytest.raises(ValueError, match="has no hypothesis"):
            call()


def test_a_clear_word_survives_a_model_that_lacks_it_and_unk(tmp_path):
    ngrams = dict.fromkeys(["<s>", "</s>", "ab", "a", "ca"], (-0.7, 0))
    tokens, text = ["<blank>", " ", *"abc"], "ab cab ca"
    decoder = xb.CTCDecoder(tokens, lm=write_arpa(tmp_path, ngrams))
    assert decoder(spoken(list(map(tokens.index, text)), 5, 15))[0][0].text == text


@pytest.mark.parametrize("forms", itertools.product(["NFC", "NFD"], repeat=2))
@pytest.mark.parametrize(("entries", "log10"), [(["été", "한글"], -3), ([*"ét한글|"], -7)])
def test_composed_and_decomposed_text_are_the_same(tmp_path, forms, entries, log10):
    said = [unicodedata.normalize(forms[0], each) for each in "été 한글"]
    if len(entries) == 2:
        said = list("".join(said))
    tokens = ["<blank>", *dict.fromkeys(said)]
    lm = unigrams(tmp_path, *(unicodedata.normalize(forms[1], each) for each in entries))
    decoder = xb.CTCDecoder(tokens, lm=lm, lm_weight=1, word_bonus=0)
    ((best,),) = decoder(spoken(list(map(tokens.index, said)), len(tokens)))
    assert best.lm_score == pytest.approx(log10 * math.log(10))
