"""The search with each framework's own layers."""

import numpy as np
import pytest
from transducer.searches import decodes_as_numpy_does

import xbackend as xb


@pytest.mark.parametrize("beam", [1, 4])
def test_a_framework_finds_what_numpy_does(backend, beam):
    decodes_as_numpy_does(backend, "cpu", beam)


@pytest.mark.pytorch
@pytest.mark.parametrize("autocast", [False, True])
def test_an_lstm_builds_no_graph_and_pytorchs_settings_come_back(autocast):
    import torch

    torch.manual_seed(0)
    embed, lstm, out = torch.nn.Embedding(3, 8), torch.nn.LSTM(8, 8, 2), torch.nn.Linear(8, 3)

    def predict(labels, state):
        assert not torch.is_grad_enabled()
        state = state and tuple(each.transpose(0, 1).contiguous() for each in state)
        outputs, state = lstm(embed(labels)[None], state)
        return outputs[0], [each.transpose(0, 1) for each in state]

    def join(frames, outputs):
        return 9 * out(torch.tanh(frames + 5 * outputs))

    frames = torch.randn(1, 2, 8, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        options = {"beam": 200, "nbest": 200, "max_symbols": 3, "prune": None}
        (found,) = xb.TransducerDecoder(None, predict, join, **options)(frames)
    best = next(each for each in found if len(each.labels) == 3)
    assert torch.is_grad_enabled() and torch.backends.mkldnn.enabled
    outputs = lstm(embed(torch.tensor([0, *best.labels])))[0]
    loss = xb.transducer_loss(join(frames[:, :, None], outputs), [best.labels])
    np.testing.assert_allclose(best.score, -loss.item(), rtol=2**-6 if autocast else 1e-5)
