"""Loaders that users bring, worker processes, and `predict`."""

import collections
import dataclasses
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from builders import toys
from processes import run_python

import xbackend as xb

DATA = toys.examples(12)


@dataclasses.dataclass
class Fields:
    x: np.ndarray
    y: np.ndarray
    rare: np.ndarray
    rate: int = 16000


FORMS = {
    "dict": (dict, lambda batch: batch),
    "UserDict": (collections.UserDict, lambda batch: batch),
    "dataclass": (lambda fields: Fields(**fields), vars),
    "tuple": (lambda f: tuple(f.values()), lambda b: dict(zip(DATA[0], b, strict=True))),
}


def own_batches(world, form):
    wrap, unwrap = FORMS[form]
    batches = [wrap(toys.collate(each)) for each in (DATA[:5], DATA[5:6], DATA[6:9])]
    own = batches[world.rank :: world.size]
    updater = toys.updater(world, loss_fn=lambda model, batch: model(unwrap(batch)), collate=None)
    before = updater.evaluate(own, collated=True)
    return (
        before,
        [step.weight for step in updater.run(own, collated=True)],
        toys.state(updater.model),
    )


@pytest.mark.parametrize("form", FORMS)
def test_collated_batches_count_by_their_first_axis(pair, form):
    loss = toys.updater(toys.alone(pair.backend)).evaluate([DATA[:9]]).loss
    for before, weights, state in pair(own_batches, form):
        assert (before.weight, before.loss, weights) == (9, pytest.approx(loss), [6, 3])
        toys.assert_same(state, toys.on_one_device(pair.backend, DATA[:6], DATA[6:9]), 1e-12)


def test_an_ambiguous_weight_must_be_given(backend):
    batch = {**toys.collate(DATA[:5]), "flat_labels": np.zeros(17)}
    with pytest.raises(ValueError, match=r"\['x'\] has 5, batch\['flat_labels'\] has 17. Give"):
        toys.updater(toys.alone(backend)).update(batch, collated=True)
    closed = toys.updater(
        toys.alone(backend), loss_fn=lambda m, _: m(xb.to_device(toys.collate(DATA), m))
    )
    with pytest.raises(ValueError, match="has no array"):
        closed.update(["an id"], collated=True)
    weighted = toys.updater(toys.alone(backend), loss_fn=lambda m, b: xb.Loss(m(b), 17))
    assert weighted.update(batch, batch, collated=True).weight == 34


def test_mistaken_options_get_a_clear_error(backend):
    updater = toys.updater(toys.alone(backend))
    with pytest.raises(TypeError, match="collated=True"):
        updater.update(toys.collate(DATA))
    with pytest.raises(ValueError, match="num_workers"):
        updater.run([], collated=True, workers=2)
    with pytest.raises(ValueError, match="not collated"):
        updater.evaluate(xb.Batches(DATA, batch_size=2), collated=True)
    with pytest.raises(ValueError, match="workers is -1"):
        updater.run([], workers=-1)


@pytest.mark.pytorch
@pytest.mark.parametrize("kind", [tuple, list])
def test_a_data_loader_with_its_own_collate_fn(kind):
    import torch

    def pair_up(targets):
        return kind([torch.ones(len(targets), 1), torch.tensor(targets)])

    loader = torch.utils.data.DataLoader([1.0] * 5 + [7.0], batch_size=5, collate_fn=pair_up)
    model = torch.nn.Linear(1, 1)
    updater = toys.updater(
        toys.alone("pytorch"), loss_fn=lambda _, batch: batch[1].mean(), collate=None, made=model
    )
    assert dataclasses.astuple(updater.evaluate(loader, collated=True))[:2] == (2, 6)
    with pytest.raises(TypeError, match=r"list of fields.*collated=True"):
        updater.evaluate(loader)


@pytest.mark.pytorch
@pytest.mark.parametrize("stop", [3, 11, 12])
def test_batches_as_the_sampler_of_a_loader_that_reads_ahead(tmp_path, stop):
    import torch

    def job():
        batches = xb.Batches(range(12), batch_size=1, shuffle=True)
        loader = torch.utils.data.DataLoader(range(12), batch_sampler=batches, num_workers=2)
        return batches, map(int, itertools.chain(loader))

    model, (batches, ids) = torch.nn.Linear(1, 1), job()
    seen = list(itertools.islice(ids, stop))
    xb.save(tmp_path / "a", model, batches=batches)
    batches, ids = job()
    xb.load(tmp_path / "a", model, batches=batches)
    assert batches.epoch == stop // 12
    assert sorted(seen + (list(ids) if stop < 12 else [])) == list(range(12))


@pytest.mark.pytorch
def test_persistent_workers_go_on_where_a_loop_broke_off():
    import torch

    batches = xb.Batches(range(6), batch_size=1)
    loader = torch.utils.data.DataLoader(
        range(6), batch_sampler=batches, num_workers=2, persistent_workers=True
    )
    loops = [list(map(int, itertools.islice(loader, most))) for most in (9, 4, 9, 9)]
    assert loops == [[*range(6)], [0, 1, 2, 3], [4, 5], [*range(6)]] and batches.epoch == 3


def test_ready_made_batches_are_shuffled_whole_and_resume(backend, tmp_path):
    given = [[0, 1, 2], [3], [4, 5], [6], [7, 8]]
    batches = xb.Batches.of(given, shuffle=True, seed=3)
    first, second = list(batches), list(batches)
    assert sorted(first) == sorted(second) == given != first != second
    model, begun = toys.model(backend), next(iter(batches))
    xb.save(tmp_path / "a", model, batches=batches)
    again = xb.Batches.of(given, shuffle=True)
    xb.load(tmp_path / "a", model, batches=again)
    assert [begun, *again] == [begun, *batches] and again.epoch == 3
    with pytest.raises(ValueError, match="batch 1 is empty"):
        xb.Batches.of([[1], []])


def noisy_collate(ids):
    if 7 in ids:
        raise xb.SkipBatch
    draws = [random.random(), np.random.rand()]
    if "torch" in sys.modules:
        draws.append(sys.modules["torch"].rand(1).item())
    return {**toys.collate([DATA[each] for each in ids]), "draws": draws, "pid": os.getpid()}


def draw_in_workers(world, workers, path, resumes):
    drawn = []

    def loss_fn(model, batch):
        assert batch["pid"] != os.getpid()
        drawn.append(tuple(batch["draws"]))
        return model(batch)

    xb.seed(int(resumes))
    updater = toys.updater(world, loss_fn=loss_fn, collate=noisy_collate)
    batches = xb.Batches(range(12), batch_size=3, shuffle=True)
    if resumes:
        xb.load(path, updater, batches=batches)
    while batches.epoch < 2:
        for step in updater.run(batches, workers=workers):
            if step.step == 3 and not resumes:
                xb.save(path, updater, batches=batches)
    world.barrier()
    assert not multiprocessing.active_children()
    return drawn, toys.state(updater.model)


def test_draws_in_workers_are_fresh_and_repeat_for_any_count_and_after_a_resume(pair, tmp_path):
    one, three, resumed = (
        pair(draw_in_workers, workers, tmp_path / "a", resumes)
        for workers, resumes in ((1, False), (3, False), (2, True))
    )
    draws = [each for drawn, _ in one for each in drawn]
    assert len(draws) == 14 and all(len(set(kind)) == 14 for kind in zip(*draws, strict=True))
    for (drawn, state), (same, _), (later, resumed_state) in zip(one, three, resumed, strict=True):
        assert drawn == same and later and drawn[-len(later) :] == later
        toys.assert_same(resumed_state, state)


class BadAudio(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")


def troubled_collate(ids):
    if ids == ["raises its own"]:
        raise BadAudio("a.wav", "no header")
    if ids == ["raises with a lock"]:
        raise KeyError("a.wav", threading.Lock())
    if ids == ["dies"]:
        os.kill(os.getpid(), signal.SIGKILL)
    if ids == ["raises"]:
        raise OSError("unreadable")
    if ids == ["hangs"]:
        time.sleep(1000)
    return toys.collate(DATA[:1])


@pytest.mark.parametrize(
    ("trouble", "error", "words"),
    [
        ("dies", xb.XBackendError, "worker that runs collate has died"),
        ("raises", OSError, "unread"),
        ("raises its own", BadAudio, "^a.wav: no header$"),
        ("raises with a lock", xb.XBackendError, "collate raised KeyError.*a.wav"),
    ],
)
def test_trouble_in_a_worker_is_an_error_that_uses_up_no_batch(backend, trouble, error, words):
    updater = toys.updater(toys.alone(backend), collate=troubled_collate)
    batches = xb.Batches.of([["fine"], [trouble], ["hangs"]])
    with pytest.raises(error, match=words):
        list(updater.run(batches, workers=1))
    assert len(list(batches)) == 3 - updater.step and not multiprocessing.active_children()


JOB = """
    import multiprocessing, os, signal, xbackend as xb
    from builders import toys

    def main(world):
        updater = toys.updater(world)
        batches = xb.Batches(toys.examples(200), batch_size=1)
        for step in updater.run(batches, workers=2):
            if step.step == 2:
                workers = [each.pid for each in multiprocessing.active_children()]
                print(*workers, flush=True)
                for pid in [*workers * ({number} == signal.SIGTERM), os.getpid()]:
                    os.kill(pid, {number})
            if step.stop_requested and step.step > 20:
                return xb.save({path!r}, updater, batches=batches)

    xb.launch(main, backend={backend!r}, devices="cpu")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_outlast_sigterm_but_not_their_rank(backend, tmp_path, number):
    path = tmp_path / "saved"
    done = run_python(JOB.format(backend=backend, number=int(number), path=str(path)), check=False)
    assert path.exists() == (done.returncode == 0) == (number == signal.SIGTERM), done.stderr
    workers = list(map(int, done.stdout.split()))
    left = [psutil.Process(pid) for pid in workers if psutil.pid_exists(pid)]
    alive = psutil.wait_procs(left, timeout=1)[1]
    assert len(workers) == 2 and all(each.status() == "zombie" for each in alive)


def test_evaluate_takes_another_collate_and_workers(backend):
    updater = toys.updater(toys.alone(backend), collate=lambda share: 1 / 0)
    expected = toys.updater(toys.alone(backend)).evaluate([DATA]).loss
    for workers in (0, 2):
        result = updater.evaluate([DATA[:5], DATA[5:]], collate=toys.collate, workers=workers)
        assert result.loss == pytest.approx(expected, rel=1e-12)


def recognise(world, form):
    def fn(model, batch):
        outputs = model(batch["x"])
        return outputs if form == "array" else [(each,) for each in outputs]

    xb.seed(world.rank)
    model = toys.layers(world.backend, "linear", "norm", "dropout")
    singles = toys.examples(7, dtype="float32")
    batches = [singles[:1], singles[1:]]
    if form == "Batches":
        batches = xb.Batches(singles, batch_size=3, length=[5, 1, 4, 2, 7, 3, 6], shuffle=True)
    before = toys.state(model)["1.running_mean"]
    results = xb.predict(model, fn, batches, world=world, collate=toys.collate)
    assert (toys.state(model)["1.running_mean"] == before).all()
    return np.reshape(results, (7, 3)), toys.state(model)


@pytest.mark.parametrize("form", ["list", "array", "Batches"])
def test_predict_gives_every_rank_each_result_in_order(job, form):
    results = job(recognise, form)
    state, x = results[0][1], toys.collate(toys.examples(7))["x"]
    for outputs, _ in results:
        np.testing.assert_allclose(outputs, x @ state["0.weight"].T + state["0.bias"], atol=1e-4)


def test_predict_refuses_a_wrong_number_of_results(backend):
    with pytest.raises(ValueError, match="gave 1 results for a share of 2 examples of batch 0"):
        xb.predict(toys.layers(backend, "linear"), lambda model, batch: [0], [[1, 2]])
