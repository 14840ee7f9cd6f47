"""`token_mean` with nothing to divide by."""

import numpy as np

import xbackend as xb


def test_it_is_zero_even_where_the_blank_is_masked_but_hides_no_nan():
    logits = np.zeros((1, 3, 4), np.float32)
    logits[0, 0, 0] = -np.inf
    assert xb.ctc_loss(logits, [[]], reduction="token_mean") == 0
    logits[0, 1, 0] = np.nan
    assert np.isnan(xb.ctc_loss(logits, [[]], reduction="token_mean"))
