"""The beam search on each framework's arrays, with the loss's checks."""

import numpy as np
import pytest
from ctc.cases import random_logits, variable

import xbackend as xb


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
