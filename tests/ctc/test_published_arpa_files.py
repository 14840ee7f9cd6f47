"""The test files of KenLM, flashlight and Kaldi."""

import math

import pytest

from xbackend._kernels.ngram.model import read_arpa


@pytest.mark.parametrize(
    ("name", "sentence", "expected"),
    [
        # KenLM 0.3.0 gives the first three, but -100 for an unknown word where we give the rarest
        # word's score. It refuses Kaldi's files, whose sums are by definition.
        ("flashlight_200k_words", "the cat sat on the mat", -19.5123),
        ("kenlm_test", "the cat sat on the mat", -67.3689),
        ("kenlm_no_unk", "the cat sat on the mat", -306.3776 + 3 * (100 - 6.535897)),
        ("kaldi_input", "a b", -1.3049 - 0.34958 - 0.2394),
        ("kaldi_missing_backoffs", "a a b", -1.3049 - 12.734679 - 6.756783 - 0.2394),
        ("kaldi_unused_backoffs", "a b b", -1.3049 - 0.34958 - 0.01888 - 4.333333),
    ],
)
def test_other_toolkits_files(shared_data, name, sentence, expected):
    model = read_arpa(shared_data / "decoding" / f"{name}.arpa")
    assert sum(model.score(sentence.split())) / math.log(10) == pytest.approx(expected, abs=1e-4)
