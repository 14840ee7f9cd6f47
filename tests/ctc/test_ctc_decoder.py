"""The beam search on each framework's arrays, with the loss's checks, and on real speech."""

import json
import math
import pickle
import re
import string

import numpy as np
import pytest
from ctc.cases import random_logits, variable
from ctc.search_references import spoken

import xbackend as xb
from xbackend._kernels.ngram.model import read_arpa


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_framework_s_logits_decode_as_numpy_s(backend, dtype):
    logits, decoder = random_logits(3, 60, 5, dtype=dtype), xb.CTCDecoder("_ abc", nbest=3)
    expected = decoder(logits, [60, 0, 17])
    lengths = xb.asarray([60, 0, 17], backend=backend)
    assert decoder(variable(backend, logits.swapaxes(0, 1)), lengths, layout="TBV") == expected
    stream = decoder.stream()
    stream.feed(variable(backend, logits[0]))
    assert stream.finish() == expected[0]
    assert xb.to_numpy(expected) == expected  # as `predict` passes them on


@pytest.mark.pytorch
def test_bfloat16_is_widened():
    import torch

    logits, decoder = torch.from_numpy(random_logits(2, 9, 5)).bfloat16(), xb.CTCDecoder()
    assert decoder(logits) == decoder(logits.float())


@pytest.mark.parametrize(
    ("logits", "options"),
    [
        (np.zeros((4, 3), "f4"), {}),
        (np.zeros((1, 4, 0), "f4"), {}),
        (np.zeros((1, 4, 3), "i4"), {}),
        ([[[0.0, 1.0]]], {}),
        (np.zeros((1, 4, 3), "f4"), {"layout": "BVT"}),
        (np.zeros((1, 4, 3), "f4"), {"input_lengths": [5]}),
        (np.zeros((1, 4, 3), "f4"), {"input_lengths": [2.0]}),
        (np.zeros((1, 4, 3), "f4"), {"input_lengths": [1, 1, 1, 1]}),
    ],
)
def test_bad_input_gets_the_loss_s_error(logits, options):
    with pytest.raises(xb.XBackendError) as of_loss:
        xb.ctc_loss(logits, [[1]], **options)
    with pytest.raises(of_loss.type) as of_decoder:
        xb.CTCDecoder()(logits, **options)
    assert str(of_decoder.value) == str(of_loss.value)


LETTERS = ["", " ", *string.ascii_lowercase, "'"]


@pytest.mark.parametrize(
    ("name", "log10"),
    [("flashlight_200k_words", -19.5123), ("kenlm_test", -67.3689)],
)
def test_scores_are_kenlm_s(shared_data, name, log10):
    lm, text = shared_data / "decoding" / f"{name}.arpa", "the cat sat on the mat"
    logits = spoken([LETTERS.index(letter) for letter in text], len(LETTERS), 1e4)
    ((best,),) = xb.CTCDecoder(LETTERS, lm=lm, lm_weight=1, word_bonus=0)(logits)
    assert best.text == text
    assert best.lm_score / math.log(10) == pytest.approx(log10, abs=1e-4)


def test_a_librispeech_sentence(shared_data):
    logits = np.float32([json.loads((shared_data / "decoding/libri_logits.json").read_text())])
    lm = shared_data / "decoding/flashlight_200k_words.arpa"
    assert xb.CTCDecoder([*LETTERS[1:], ""], blank=-1, lm=lm)(logits)[0][0].text == (
        "i have a good deal of will you remember and what i have set my mind upon no doubt i shall "
        "some day achieve"
    )


def word_errors(reference, text):
    row = list(range(len(text.split()) + 1))
    for word in reference.split():
        above, row = row, [row[0] + 1]
        for index, other in enumerate(text.split()):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


@pytest.mark.parametrize(("source", "peer_s_errors"), [("lm", 30), ("hotwords", 29)])
def test_spoken_digits(shared_data, source, peer_s_errors):
    """Of their 114 words, greedy decoding misses 58. The peer is ctc-beam-decoder 0.2.0."""
    file = np.load(shared_data / "decoding/wav2vec2_digits.npz")
    references = file["references"].tolist()
    sources = {"lm": shared_data / "decoding/digits.arpa", "hotwords": " ".join(references).split()}
    decoder = xb.CTCDecoder(file["vocab"], **{source: sources[source]})
    texts = [nbest[0].text for nbest in decoder(file["logits"], file["lengths"])]
    assert sum(map(word_errors, references, texts)) <= peer_s_errors


@pytest.mark.parametrize("kind", ["commonest", "any", "made up"])
def test_a_thousand_hot_words_that_are_never_said_do_no_harm(shared_data, kind):
    file = np.load(shared_data / "decoding/wav2vec2_digits.npz")
    references, random = file["references"].tolist(), np.random.default_rng(0)
    words, scores = read_arpa(shared_data / "decoding/flashlight_200k_words.arpa").unigrams()
    words = {
        "commonest": [words[index] for index in np.argsort(-scores)],
        "any": random.permutation(words).tolist(),
        "made up": ["".join(random.choice(LETTERS[2:-1], n)) for n in random.integers(2, 9, 2000)],
    }[kind]
    said = set(" ".join(references).split())
    plain = (word.upper() for word in [*LETTERS[2:-1], *words] if re.fullmatch("[a-z]+", word))
    hotwords = [word for word in dict.fromkeys(plain) if word not in said][:1000]

    def errors(**options):
        found = xb.CTCDecoder(file["vocab"], **options)(file["logits"], file["lengths"])
        return sum(map(word_errors, references, [nbest[0].text for nbest in found]))

    assert errors(hotwords=hotwords) <= errors() + 2  # Two of the 114 words are 1.8 points.


SEARCHES = {
    "beam": lambda logits: [each[0].labels for each in xb.CTCDecoder(blank=-1)(logits)],
    "stream": lambda logits: [xb.CTCDecoder(blank=-1).stream().feed(x).labels for x in logits],
    "greedy": lambda logits: xb.ctc_greedy_decode(logits, blank=-1),
    "align": lambda logits: xb.ctc_align(logits, [[0, 1]] * len(logits), blank=-1),
    "text": lambda logits: xb.ctc_align_text(logits, ["ab"] * len(logits), "ab_", blank=-1),
    "prefix": lambda logits: (s := xb.CTCPrefixScorer(logits, blank=-1)).score(s.start()).tolist(),
}


@pytest.mark.parametrize("search", SEARCHES)
def test_the_trailing_frames_of_transformers_trainer_are_padding(search):
    logits, run = 3 * random_logits(2, 9, 3), SEARCHES[search]
    logits[1, 4:] = -100
    assert run(logits) == [*run(logits[:1]), *run(logits[1:, :4])]


@pytest.mark.parametrize("search", sorted(SEARCHES.keys() - {"greedy"}))
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_probabilities_are_refused(search, dtype):
    terms = np.exp(3 * random_logits(2, 9, 3))
    probabilities = (terms / terms.sum(axis=2, keepdims=True)).astype(dtype)
    probabilities[0, 7:] = 0
    with pytest.raises(ValueError, match=r"are probabilities.*Take their logarithm"):
        SEARCHES[search](probabilities)
    SEARCHES[search](2 * probabilities)


@pytest.mark.parametrize("mark", ["|", "▁b", "b@@", "b</w>", "##b", "Ġb"])
def test_a_hypothesis_pickles_with_any_marks(mark):
    (found,) = xb.CTCDecoder(["<pad>", mark, "a"])(9 * np.eye(3)[[[2, 1, 2]]])[0]
    copied = pickle.loads(pickle.dumps(found))
    assert (copied.text, copied.words) == (found.text, found.words) and "a" in copied.text
