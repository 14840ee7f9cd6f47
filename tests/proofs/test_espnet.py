"""ESPnet 0.10.6, unmodified, on xbackend."""

import json
import subprocess
import sys

import espnet_e2e
import numpy as np
import pytest

import xbackend as xb


@pytest.mark.chainer
def test_the_warpctc_layer_agrees_with_the_built_in_one():
    import chainer
    from espnet.nets.chainer_backend.ctc import CTC, WarpCTC

    generator = np.random.default_rng(0)
    frames = [generator.normal(size=(count, 4)).astype("f") for count in (12, 9, 5)]
    labels = [chainer.Variable(np.array(each, "i")) for each in ([1, 2, 2, 3], [4, 1], [3])]
    built_in, warp = CTC(5, 4, 0.0), WarpCTC(5, 4, 0.0)
    warp.copyparams(built_in)
    for layer in (built_in, warp):
        layer.cleargrads()
        layer(frames, labels).backward()
    np.testing.assert_allclose(warp.loss.array, built_in.loss.array, rtol=1e-6)
    np.testing.assert_allclose(warp.ctc_lo.W.grad, built_in.ctc_lo.W.grad, atol=1e-5)


@pytest.mark.pytorch
@pytest.mark.parametrize("reduce", [True, False])
def test_the_pytorch_layers_warpctc_path_agrees_with_its_built_in_one(monkeypatch, reduce):
    import torch
    from espnet.nets.pytorch_backend.ctc import CTC

    torch.manual_seed(0)
    built_in = CTC(5, 4, 0.0, "builtin", reduce)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "1.6.0")  # from 1.7 on, ESPnet overrides ctc_type
        warp = CTC(5, 4, 0.0, "warpctc", reduce)
    assert isinstance(warp.ctc_loss, xb.dropin.warpctc_pytorch.CTCLoss)
    warp.load_state_dict(built_in.state_dict())
    inputs = torch.randn(2, 9, 4), torch.tensor([9, 6]), torch.tensor([[1, 2, 2], [4, -1, -1]])
    # Unreduced, ESPnet divides the built-in losses by B and warp-ctc's not at all.
    losses = built_in(*inputs) * (1 if reduce else 2), warp(*inputs)
    for loss in losses:
        loss.sum().backward()
    torch.testing.assert_close(losses[0].flatten(), losses[1].flatten())
    torch.testing.assert_close(built_in.ctc_lo.weight.grad, warp.ctc_lo.weight.grad)


def train(out, backend, devices, *flags):
    flags = "--backend", backend, "--devices", devices, "--out", out, *flags
    done = subprocess.run(
        [sys.executable, espnet_e2e.__file__, *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_e2e_trains_on_two_replicas(backend, tmp_path):
    result = train(tmp_path, backend, "cpu,cpu")
    first, *_, last = result["log"]
    assert result["replicas"] == 2 and result["in_step"]
    for key in ("main/loss", "main/loss_ctc", "main/loss_att"):
        assert last[key] < first[key] / 2
    report = xb.load(tmp_path / "model.safetensors", espnet_e2e.make_model(backend, 0.5))
    assert report.loaded and not report.missing


def test_e2e_with_ctc_alone_gives_the_same_losses_on_one_and_two_replicas(backend, tmp_path):
    one, two = (
        [
            each["main/loss"]
            for each in train(tmp_path, backend, devices, "--mtlalpha=1", "--epochs=2")["log"]
        ]
        for devices in ("cpu", "cpu,cpu")
    )
    np.testing.assert_allclose(two, one, rtol=1e-4)


@pytest.mark.pytorch
def test_the_transducer_trains_on_the_drop_in_as_well_on_two_ranks_as_on_one(tmp_path):
    one, two = (train(tmp_path, "pytorch", each, "--rnnt") for each in ("cpu", "cpu,cpu"))
    losses = [[each["main/loss"] for each in result["log"]] for result in (one, two)]
    assert two["replicas"] == 2 and two["in_step"] and losses[1][-1] < losses[1][0] / 4
    np.testing.assert_allclose(losses[1][:2], losses[0][:2], rtol=1e-4)


def pytorch_trainer(out, seed):
    from chainer import training

    xb.seed(seed)
    model = espnet_e2e.make_model("pytorch", 0.5)
    updater = xb.Updater(
        model,
        xb.make_optimizer(model, "adadelta", lr=1.0, rho=0.95, eps=1e-4),
        espnet_e2e.loss_fn,
        collate=lambda share: espnet_e2e.pytorch_inputs(
            sorted(share, key=lambda example: -len(example[0]))
        ),
    )
    batches = xb.Batches(espnet_e2e.corpus(), batch_size=5, shuffle=True)
    return training.Trainer(
        xb.dropin.chainer_trainer.TrainerUpdater(updater, batches), (3, "epoch"), str(out)
    )


@pytest.mark.pytorch
@pytest.mark.chainer
def test_torch_snapshot_and_torch_resume_repeat_the_unbroken_run(tmp_path, monkeypatch):
    from espnet.asr.asr_utils import adadelta_eps_decay, torch_load, torch_resume, torch_snapshot

    # ESPnet's snapshots hold NumPy arrays, which torch.load refuses by default from 2.6 on.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    whole, resumed = pytorch_trainer(tmp_path, 1), pytorch_trainer(tmp_path, 2)
    for trainer in (whole, resumed):
        trainer.extend(adadelta_eps_decay(0.5), trigger=(1, "epoch"))
    whole.extend(torch_snapshot(filename="snapshot.{.updater.iteration}"), trigger=(7, "iteration"))
    whole.run()
    torch_resume(str(tmp_path / "snapshot.7"), resumed)
    assert (resumed.updater.epoch, resumed.updater.iteration) == (1, 7)

    theirs = espnet_e2e.make_model("pytorch", 0.5)
    torch_load(str(tmp_path / "snapshot.7"), theirs)
    np.testing.assert_equal(xb.get_state(theirs), xb.get_state(resumed.updater.model))

    resumed.run()
    assert resumed.updater.get_optimizer("main").eps == 1e-4 / 8
    np.testing.assert_equal(xb.get_state(resumed.updater.model), xb.get_state(whole.updater.model))


def train_from_espnets_parts(world, out, resume=None):
    """With a loader that collates, as ESPnet's own `train` makes it."""
    import chainer
    import espnet_e2e
    import torch
    from espnet.asr.asr_utils import torch_resume, torch_snapshot
    from espnet.nets.pytorch_backend.transformer.optimizer import get_std_opt
    from espnet.utils.dataset import ChainerDataLoader

    xb.seed(1)
    model = espnet_e2e.make_model("pytorch", 1.0)
    noam = get_std_opt(model.parameters(), 8, 4, 0.1)
    examples = sorted(espnet_e2e.corpus(), key=lambda example: -len(example[0]))
    batches = [
        tuple(map(torch.tensor, espnet_e2e.pytorch_inputs(examples[at : at + 3])))
        for at in (0, 3, 6)
    ]
    loader = ChainerDataLoader(dataset=batches, batch_size=1, collate_fn=lambda x: x[0])
    valid = ChainerDataLoader(**loader.kwargs)
    rates = []
    if world is None:  # ESPnet's own step is the reference.
        for batch in batches * 2:
            noam.zero_grad()
            model(*batch).backward()
            noam.step()
            rates.append(noam._rate)
    else:
        inner = xb.Updater(model, noam, espnet_e2e.loss_fn, world=world)
        updater = xb.dropin.chainer_trainer.TrainerUpdater(inner, loader)
        trainer = chainer.training.Trainer(updater, (2, "epoch"), str(out / str(world.rank)))
        trainer.extend(updater.evaluator(valid))
        trainer.extend(lambda _: rates.append(noam._rate))
        trainer.extend(torch_snapshot())
        if resume:
            with torch.serialization.safe_globals(
                [
                    np.empty(0).__reduce__()[0],
                    np.ndarray,
                    np.dtype,
                    *(type(np.dtype(x)) for x in "?BldU"),
                ]
            ):
                torch_resume(resume, trainer)
        trainer.run()
        assert noam._step == 6 and "validation/main/loss_ctc" in trainer.observation
    return rates, xb.get_state(model)["ctc.ctc_lo.weight"]


@pytest.mark.chainer
@pytest.mark.pytorch
def test_noam_and_espnets_loader_work_under_a_trainer(open_job, tmp_path):
    expected_rates, expected = train_from_espnets_parts(None, None)
    job = open_job("pytorch", 2)
    for rates, weight in job(train_from_espnets_parts, tmp_path):
        assert rates == pytest.approx(expected_rates)
        np.testing.assert_allclose(weight, expected, atol=1e-4)
    for rates, resumed in job(train_from_espnets_parts, tmp_path, tmp_path / "0" / "snapshot.ep.1"):
        assert rates == pytest.approx(expected_rates[3:])
        np.testing.assert_array_equal(resumed, weight)
