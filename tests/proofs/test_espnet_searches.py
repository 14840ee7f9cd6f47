"""ESPnet's own searches give the same n-best with our prefix scorers as with theirs.

With a current ESPnet first on the path, the tests of the search classes run against that one.
"""

import argparse
import functools
import importlib
import importlib.util
import pickle
import sys

import espnet_e2e
import numpy as np
import pytest
from ctc.prefixes import speech
from processes import run_python

import xbackend as xb

IS_CURRENT = importlib.util.find_spec("espnet2.legacy") is not None
NETS = "espnet2.legacy.nets" if IS_CURRENT else "espnet.nets"
CLASSES, EOS = 30, 29
only_current = pytest.mark.skipif(not IS_CURRENT, reason="ESPnet 0.10.6 has no such thing")
only_old = pytest.mark.skipif(IS_CURRENT, reason="the current ESPnet has no such E2E")

pytestmark = pytest.mark.usefixtures("one_thread")


def nets(module, name):
    return getattr(importlib.import_module(f"{NETS}.{module}"), name)


def encoded(frames, seed):
    """An encoder's output that is its own CTC logits, and leaves some doubt about the labels."""
    import torch

    logits = speech(frames, CLASSES, 6, seed)[0]
    logits[:, EOS] -= 10
    return torch.from_numpy(logits)


def new_search(module, name, kind, ctc_weight=0.5, **options):
    """One of ESPnet's searches, over its own CTC layer and an untrained Transformer decoder."""
    import torch
    from espnet2.asr.ctc import CTC
    from espnet2.asr.decoder.transformer_decoder import TransformerDecoder

    torch.manual_seed(0)
    ctc = CTC(CLASSES, CLASSES).requires_grad_(False)
    ctc.ctc_lo.weight.copy_(torch.eye(CLASSES))
    decoder = TransformerDecoder(CLASSES, CLASSES, attention_heads=2, linear_units=8, num_blocks=1)
    search = nets(module, name)(
        scorers={"decoder": decoder.requires_grad_(False), "ctc": kind(ctc=ctc, eos=EOS)},
        weights={"decoder": 1 - ctc_weight, "ctc": ctc_weight},
        **{"beam_size": 6, "vocab_size": CLASSES, "sos": EOS, "eos": EOS, **options},
    )
    return search.eval()


def both_kinds():
    theirs, ours = nets("scorers.ctc", "CTCPrefixScorer"), xb.dropin.espnet.CTCPrefixScorer
    assert theirs in ours.__bases__
    return theirs, ours


def assert_same(wanted, found):
    assert len(wanted) >= 3
    assert [each.yseq.tolist() for each in found] == [each.yseq.tolist() for each in wanted]
    for read in (lambda each: each.score, lambda each: each.scores["ctc"]):
        scores = [[float(read(each)) for each in nbest] for nbest in (found, wanted)]
        np.testing.assert_allclose(*scores, rtol=1e-5, atol=1e-5)


@pytest.mark.pytorch
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("pre_beam", "ctc_weight"), [("full", 0.3), (None, 0.5), (None, 1)])
@pytest.mark.parametrize(
    "search", [("beam_search", "BeamSearch"), ("batch_beam_search", "BatchBeamSearch")]
)
def test_the_offline_searches(search, pre_beam, ctc_weight, seed):
    wanted, found = (
        new_search(*search, kind, ctc_weight, pre_beam_score_key=pre_beam)(encoded(40, seed))
        for kind in both_kinds()
    )
    assert_same(wanted, found)
    assert_same(wanted, pickle.loads(pickle.dumps(found)))


@pytest.mark.pytorch
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("pre_beam", ["full", None])
def test_the_streaming_search(pre_beam, seed):
    def results(kind):
        search = new_search(
            *("batch_beam_search_online", "BatchBeamSearchOnline", kind),
            pre_beam_score_key=pre_beam,
            block_size=20,
            hop_size=9,
            look_ahead=5,
        )
        *chunks, last = encoded(70, seed).split(16)
        return [search(each, is_final=False) for each in chunks], search(last, is_final=True)

    (early, wanted), (our_early, found) = map(results, both_kinds())
    assert_same(wanted, found)
    for theirs, ours in zip(early, our_early, strict=True):
        assert [each.yseq.tolist() for each in ours] == [each.yseq.tolist() for each in theirs]


@pytest.mark.pytorch
@pytest.mark.parametrize("seed", range(3))
def test_the_simulated_streaming_search(seed):
    def nbest(kind):
        search = new_search("batch_beam_search_online_sim", "BatchBeamSearchOnlineSim", kind)
        search.block_size, search.hop_size, search.look_ahead = 20, 9, 5
        return search(encoded(70, seed))

    assert_same(*map(nbest, both_kinds()))


@only_current
@pytest.mark.pytorch
@pytest.mark.parametrize("pre_beam", ["full", None])
def test_a_batch_of_utterances(pre_beam):
    import torch

    x, lengths = torch.stack([encoded(50, seed) for seed in range(3)]), torch.tensor([50, 31, 44])
    wanted, found = (
        new_search("batch_beam_search", "BatchBeamSearch", kind, pre_beam_score_key=pre_beam)(
            x, x_lengths=lengths
        )
        for kind in both_kinds()
    )
    for pair in zip(wanted, found, strict=True):
        assert_same(*pair)


@only_current
@pytest.mark.pytorch
def test_espnets_subclass_for_uasr_works_on_top_of_ours():
    script = f"""
        import torch, xbackend as xb
        torch.set_num_threads(1)
        xb.dropin.install(espnet=INSTALL)
        from {NETS}.batch_beam_search import BatchBeamSearch, BeamSearch
        from {NETS}.scorers.uasr import UASRPrefixScorer
        for search in (BeamSearch, BatchBeamSearch):
            x = 3 * torch.randn(12, 9, generator=torch.manual_seed(0))
            nbest = search({{"ctc": UASRPrefixScorer(8)}}, {{"ctc": 1}}, 3, 9, 8, 8)(x)
            print([(each.yseq.tolist(), round(float(each.score), 3)) for each in nbest[:2]])
    """
    wanted, found = (run_python(script.replace("INSTALL", each)) for each in ("False", "True"))
    assert found.stdout == wanted.stdout


@functools.cache
def trained(backend):
    xb.seed(1)
    model = espnet_e2e.make_model(backend, 0.5)
    inputs = xb.pick(backend, chainer=espnet_e2e.chainer_inputs, pytorch=espnet_e2e.pytorch_inputs)
    examples = sorted(espnet_e2e.corpus(), key=lambda example: -len(example[0]))[::3]
    optimizer = xb.make_optimizer(model, "adam", lr=0.03)
    updater = xb.Updater(model, optimizer, espnet_e2e.loss_fn, collate=inputs, clip_norm=5)
    for _ in range(25):
        updater.update(examples)
    return model


def recognize(model, ctc_weight):
    options = {"beam_size": 3, "nbest": 5, "penalty": 0.0, "maxlenratio": 0.0, "minlenratio": 0.0}
    arguments = argparse.Namespace(**options, ctc_weight=ctc_weight, lm_weight=0.0)
    # The Chainer decoder logs int(label) for labels of shape (1,), which NumPy 2.4 refuses.
    sys.modules[type(model.dec).__module__].int = lambda x: int(np.squeeze(x))
    return [
        ([int(np.squeeze(label)) for label in each["yseq"]], float(xb.to_numpy(each["score"])))
        for frames, _ in espnet_e2e.corpus()[:4]
        for each in model.recognize(frames, arguments, ["-", *"abcd", "$"])
    ]


@only_old
def test_e2e_recognizes_the_same_after_install(backend, tmp_path):
    xb.save(tmp_path / "model.safetensors", trained(backend))
    done = run_python(
        f"""
        import pickle, sys, xbackend as xb
        xb.dropin.install(espnet=True)
        sys.path.insert(0, "proofs")
        from test_espnet_searches import espnet_e2e, recognize
        model = espnet_e2e.make_model({backend!r}, 0.5)
        xb.load({str(tmp_path / "model.safetensors")!r}, model)
        decoders = sys.modules["espnet.nets.{backend}_backend.rnn.decoders"]
        assert decoders.CTCPrefixScore is xb.dropin.espnet.CTCPrefixScore
        print(pickle.dumps([recognize(model, weight) for weight in (0.3, 1.0)]).hex())
    """,
        OMP_NUM_THREADS="1",
    )
    for weight, found in zip((0.3, 1.0), pickle.loads(bytes.fromhex(done.stdout)), strict=True):
        wanted = recognize(trained(backend), weight)
        assert len(wanted) >= 12
        assert [labels for labels, _ in found] == [labels for labels, _ in wanted]
        np.testing.assert_allclose([s for _, s in found], [s for _, s in wanted], 1e-5, 1e-5)
