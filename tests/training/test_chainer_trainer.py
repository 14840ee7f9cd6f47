"""An Updater of either backend under Chainer's Trainer."""

import contextlib
import io
import json
import os
import signal

import numpy as np
import pytest
from builders import toys

import xbackend as xb

pytestmark = pytest.mark.chainer

DATA = toys.examples(10)


def reporting_loss(model, batch):
    import chainer

    observer = model.first if isinstance(model, chainer.Link) else chainer.Link()
    chainer.report({"x": batch["x"][:, 0].mean(), "absent": None, "matrix": batch["x"]}, observer)
    chainer.report({"bare": 2.0})
    return xb.Loss(model(batch), stats={"y": batch["y"].mean()})


def make_trainer(world, out, kind, epochs=3, loss_fn=reporting_loss, **options):
    import chainer
    from chainer import training

    xb.seed(1)
    if kind == "batches":
        iterator = xb.Batches(DATA, batch_size=4, shuffle=True)
    else:
        iterator = chainer.iterators.SerialIterator(DATA, 5, shuffle=kind == "shuffled")
    updater = toys.updater(world, "adam", loss_fn)
    adapter = xb.dropin.chainer_trainer.TrainerUpdater(updater, iterator, **options)
    return training.Trainer(adapter, (epochs, "epoch"), out / str(world.rank)), updater


def train(world, out, kind, resume=None):
    import chainer
    from chainer.training import extensions

    trainer, updater = make_trainer(world, out, kind)
    printed = io.StringIO()
    trainer.extend(
        trainer.updater.evaluator(chainer.iterators.SerialIterator(DATA[:5], 2, False, False))
    )
    trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(1, "epoch"))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.PrintReport(["epoch", "main/loss"], out=printed))
    with contextlib.redirect_stdout(printed):  # the bar ignores its `out`
        trainer.extend(extensions.ProgressBar(update_interval=1))
    trainer.extend(extensions.snapshot(), trigger=(1, "iteration"))
    if resume:
        chainer.serializers.load_npz(resume, trainer)
    trainer.run()
    log = json.loads((out / str(world.rank) / "log").read_text())
    for record in log:
        del record["elapsed_time"]
    return log, printed.getvalue(), toys.state(updater.model)


@pytest.mark.parametrize("kind", ["batches", "serial"])
def test_logs_cover_all_replicas_and_a_snapshot_resumes_exactly(pair, tmp_path, kind):
    expected_log, _, expected = train(toys.alone(pair.backend), tmp_path / "alone", kind)
    results = pair(train, tmp_path / "whole", kind)
    for log, printed, state in results:
        toys.assert_same(state, expected, 1e-9)
        assert log == [pytest.approx(record) for record in expected_log]
        assert "100.00%" in printed and f"{log[-1]['main/loss']:g}" in printed
    each_epoch = 3 if kind == "batches" else 2
    assert [(each["epoch"], each["iteration"]) for each in log] == [
        (n, n * each_epoch) for n in (1, 2, 3)
    ]
    assert [each["lr"] for each in log] == pytest.approx([0.1, 0.05, 0.025])
    x_key = "validation/main/first/x" if pair.backend == "chainer" else "validation/main/x"
    assert log[0][x_key] == pytest.approx(np.mean([each["x"][0] for each in DATA[:5]]))
    assert log[0]["validation/main/y"] == pytest.approx(np.mean([each["y"] for each in DATA[:5]]))
    assert log[0]["bare"] == 2

    snapshot = tmp_path / "whole" / str(pair.size - 1) / f"snapshot_iter_{each_epoch + 1}"
    for resumed_log, _, resumed in pair(train, tmp_path / "resumed", kind, snapshot):
        toys.assert_same(resumed, state)
        assert resumed_log == [pytest.approx(record, rel=1e-12) for record in log]
    model = toys.model(pair.backend)
    xb.load(snapshot.with_name(f"snapshot_iter_{3 * each_epoch}"), model)
    toys.assert_same(toys.state(model), state)


def test_accumulation_stops_at_the_end_of_an_epoch(backend, tmp_path):
    trainer, updater = make_trainer(toys.alone(backend), tmp_path, "batches", 2, accum_grad=2)
    trainer.run()
    expected = toys.updater(toys.alone(backend), "adam")
    batches = xb.Batches(DATA, batch_size=4, shuffle=True)
    assert trainer.updater.iteration == sum(
        len(list(expected.run(batches, accum_grad=2))) for _ in "12"
    )
    toys.assert_same(toys.state(updater.model), toys.state(expected.model))


def test_sigterm_stops_the_trainer(backend, tmp_path):
    def loss_fn(model, batch):
        os.kill(os.getpid(), signal.SIGTERM)
        return model(batch)

    def main(world):
        trainer, _ = make_trainer(world, tmp_path, "serial", loss_fn=loss_fn)
        trainer.stop_trigger = lambda trainer: trainer.updater.epoch == 3  # as early stopping does
        trainer.run()
        return trainer.updater.iteration, trainer.updater.stop_requested

    assert xb.launch(main, backend=backend, devices="cpu") == (1, True)


def shuffle_apart(world, out):
    import chainer

    np.random.seed(world.rank)
    iterator = chainer.iterators.SerialIterator(DATA, 5)
    with pytest.raises(xb.XBackendError, match=r"Call xbackend\.seed"):
        xb.dropin.chainer_trainer.TrainerUpdater(toys.updater(world), iterator).update()
    trainer, updater = make_trainer(world, out, "shuffled")
    trainer.run()
    return updater.step


def test_iterators_must_shuffle_alike(ranks, tmp_path):
    assert ranks(shuffle_apart, tmp_path) == [6, 6]


@pytest.mark.pytorch
def test_a_shift_keeps_the_ratios_of_parameter_groups():
    import torch

    model = toys.model("pytorch", lazy=False)
    groups = [{"params": model.first.parameters()}, {"params": model.head.parameters(), "lr": 0.5}]
    updater = xb.Updater(model, torch.optim.SGD(groups, lr=2.0), toys.loss_fn)
    adapter = xb.dropin.chainer_trainer.TrainerUpdater(updater, xb.Batches(DATA, batch_size=2))
    adapter.get_optimizer("main").lr = 1.0
    assert [group["lr"] for group in updater.optimizer.param_groups] == [1.0, 0.25]


def log_a_ratio(world, out):
    from chainer.training import Trainer, extensions

    def loss_fn(model, batch):
        rate = xb.Ratio(batch["rare"].sum(), (batch["x"] > 0).sum())
        return xb.Loss({"examples": model(batch)}, stats={"rate": rate})

    updater = toys.updater(world, loss_fn=loss_fn, counts=lambda b: {"examples": len(b["x"])})
    batches = xb.Batches(DATA, batch_size=7)
    adapter = xb.dropin.chainer_trainer.TrainerUpdater(updater, batches)
    trainer = Trainer(adapter, (1, "epoch"), out / str(world.rank))
    trainer.extend(adapter.evaluator(batches))
    trainer.extend(report := extensions.LogReport())
    trainer.run()
    assert adapter.model is updater.model
    return report.log[0]


def test_a_log_has_each_term_and_a_ratio_of_sums(pair, tmp_path):
    whole = toys.collate(DATA)
    expected = pytest.approx(whole["rare"].sum() / (whole["x"] > 0).sum())
    for record in pair(log_a_ratio, tmp_path):
        assert record["main/rate"] == expected and record["validation/main/rate"] == expected
        assert record["main/loss/examples"] == record["main/loss"]


def test_dump_graph_lets_the_run_go_on(backend, tmp_path):
    from chainer.training import extensions

    trainer, updater = make_trainer(toys.alone(backend), tmp_path, "serial")
    trainer.extend(extensions.DumpGraph("main/loss"))
    trainer.run()
    assert updater.step == 6
    assert ("LinearFunction" in (tmp_path / "0" / "cg.dot").read_text()) == (backend == "chainer")


def test_observe_lr_logs_what_chainer_does(tmp_path):
    import chainer
    from chainer import training

    def rates(is_ours):
        model = toys.model("chainer", lazy=False)
        optimizer = chainer.optimizers.Adam().setup(model)
        iterator = chainer.iterators.SerialIterator(DATA, 2)
        if is_ours:
            inner = xb.Updater(model, optimizer, toys.loss_fn, collate=toys.collate)
            updater = xb.dropin.chainer_trainer.TrainerUpdater(inner, iterator)
        else:
            updater = training.StandardUpdater(iterator, optimizer, lambda x, _: (toys.collate(x),))
        trainer = training.Trainer(updater, (2, "epoch"), tmp_path)
        trainer.extend(training.extensions.observe_lr())
        trainer.extend(report := training.extensions.LogReport(trigger=(1, "iteration")))
        trainer.run()
        return [each.get("lr") for each in report.log]

    assert rates(True) == rates(False)
