"""A resume trains on each example once in each epoch, whatever feeds the steps."""

import collections
import importlib.util
import warnings

import numpy as np
import pytest
from builders import toys
from builders.layers import container, linear, mean

import xbackend as xb

EPOCHS, SIZE = 2, 2


class Sampler:
    """It shuffles by the epoch, and moves on to the next when it is found to have ended."""

    def __init__(self, ids, size=SIZE):
        self.ids, self.size, self.epoch, self.at = ids, size, 0, 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(self.ids).tolist()
        while self.at < len(order):
            self.at += self.size
            yield order[self.at - self.size : self.at]
        self.epoch, self.at = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)


def loader(kind="DataLoader", **options):
    module = "torch.utils.data" if kind == "DataLoader" else "torchdata.stateful_dataloader"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return xb.pick("pytorch", pytorch=f"{module}:{kind}")(**options)


def make_source(kind, ids, workers, seed):
    """Return what `run` gets, its options, and those of `save`."""
    batches, sampler = xb.Batches(ids, batch_size=SIZE, shuffle=True, seed=seed), Sampler(ids)
    own = {"sharded": "own" in kind, "workers": workers}
    behind = {"dataset": range(999), "num_workers": workers, "collate_fn": np.array}
    if kind.endswith("Batches"):
        return batches, own, {"batches": batches}
    if kind == "own Batches in a generator":
        return lambda: (each for each in batches), own, {"batches": batches}
    if kind.endswith("sampler"):
        return sampler, own, {"state": {"data": sampler}}
    if kind == "own Batches in a DataLoader":
        return loader(batch_sampler=batches, **behind), {"collated": True}, {"batches": batches}
    if kind == "own sampler in a persistent DataLoader":
        made = loader(batch_sampler=sampler, persistent_workers=workers > 0, **behind)
        return made, {"collated": True}, {"state": {"data": sampler}}
    if kind == "own sampler in a DataLoader of lists":
        made = loader(batch_sampler=sampler, **behind | {"num_workers": 1, "collate_fn": list})
        return lambda: (each for each in made), own, {"state": {"data": sampler}}
    made = loader("StatefulDataLoader", batch_size=SIZE, shuffle=True, **behind | {"dataset": ids})
    return made, {"collated": True}, {"state": {"data": made}}


def make_updater(world, seen):
    def loss_fn(model, ids):
        seen.extend(xb.to_numpy(ids).tolist())
        return mean(model(xb.asarray(np.ones((1, 3), "f"), like=model)))

    return toys.updater(world, "sgd", loss_fn, np.array, linear(world.backend))


def ids_of(kind, sizes, rank):
    return [100 * rank + at for at in range(sizes[rank])] if "own" in kind else [*range(sizes[0])]


def train(world, path, kind, sizes, workers, accum_grad, steps, how="in the loop"):
    """Go on for that many steps, or with 0 to the end of the epoch. Return what it trained on."""
    seen, found = [], []
    updater = make_updater(world, seen)
    ids, seed = ids_of(kind, sizes, world.rank), world.rank * ("own" in kind)
    source, options, saved = make_source(kind, ids, workers, seed)
    first, is_stopped = xb.load(path, updater, **saved).extra if path.exists() else 0, False
    stop = updater.step + steps
    for epoch in range(first, EPOCHS):
        given = source() if callable(source) else source
        for step in updater.run(given, accum_grad=accum_grad, **options):
            if is_stopped := step.step == stop:
                if how == "in the loop" and (world.is_main or "state" in saved):
                    xb.save(path, updater, extra=epoch, **saved)
                break
        if is_stopped and how == "after a break":
            xb.save(path, updater, extra=epoch, **saved)
        found += [(epoch, each) for each in seen]
        seen.clear()
        if not is_stopped and (not steps or epoch == EPOCHS - 1):
            xb.save(path, updater, extra=epoch + 1, **saved)
        if is_stopped or not steps:
            break
    world.barrier()
    return found


ANY_BACKEND = ["Batches", "own Batches", "own Batches in a generator", "sampler", "own sampler"]
DATA_LOADERS = [
    "own Batches in a DataLoader",
    "own sampler in a persistent DataLoader",
    "own sampler in a DataLoader of lists",
    "own StatefulDataLoader",
]


def kinds(*chosen):
    lacking = pytest.mark.skipif(not importlib.util.find_spec("torchdata"), reason="no torchdata")
    return [
        pytest.param(
            backend, kind, marks=[getattr(pytest.mark, backend), *[lacking] * ("Stateful" in kind)]
        )
        for backend in ("chainer", "pytorch")
        for kind in chosen
        if backend == "pytorch" or kind in ANY_BACKEND
    ]


def job_of(open_job, backend, size):
    return open_job(backend, size, *["mpi"] * (backend == "chainer" and size > 1))


def assert_each_once(found, kind, *sizes_by_epoch):
    expected = {
        (epoch, each): 1
        for epoch, sizes in enumerate(sizes_by_epoch)
        for rank in range(len(sizes))
        for each in ids_of(kind, sizes, rank)
    }
    assert collections.Counter(each for own in found for each in own) == expected


@pytest.mark.timeout(600)  # From Python 3.14, each of a DataLoader's workers imports PyTorch anew.
@pytest.mark.parametrize(("backend", "kind"), kinds(*ANY_BACKEND, *DATA_LOADERS))
def test_each_example_is_trained_on_once_in_each_epoch(open_job, tmp_path, backend, kind):
    generator = np.random.default_rng(list(kind.encode()))
    for trial in range(6):
        size, workers, accum_grad = (
            int(generator.choice(x)) for x in ([1, 2, 2], [0, 2], [1, 2, 3])
        )
        sizes = generator.integers(1, 14, size).tolist()
        longest = max(sizes) if "own" in kind else sizes[0]
        in_an_epoch = -(-longest // (SIZE * accum_grad))
        # The first trials stop at an epoch's last step, and at the one before.
        first = max(1, in_an_epoch - trial) if trial < 2 else generator.integers(in_an_epoch + 1)
        job, found = job_of(open_job, backend, size), []
        for steps in (first, 1, generator.integers(3), 99):
            how = generator.choice(["in the loop", "after a break"])
            found += job(train, tmp_path / str(trial), kind, sizes, workers, accum_grad, steps, how)
        assert_each_once(found, kind, sizes, sizes)


def refusal(world, path, kind):
    updater = make_updater(world, [])
    saved = make_source(kind, ids_of(kind, [6, 6], world.rank), 0, 0)[2]
    with pytest.raises(xb.errors.StateError) as caught:
        xb.load(path, updater, **saved)
    return str(caught.value), updater.step


@pytest.mark.parametrize(("backend", "kind"), kinds("own Batches", "own sampler", DATA_LOADERS[-1]))
def test_a_ranks_own_place_resumes_on_other_ranks_only_between_epochs(
    open_job, tmp_path, backend, kind
):
    one, two = (job_of(open_job, backend, size) for size in (1, 2))
    path = tmp_path / "saved"
    found = two(train, path, kind, [6, 6], 0, 1, 2)
    ((text, step),) = one(refusal, path, kind)
    assert "among the 2 that saved it" in text and "anew" in text and step == 0
    found += two(train, path, kind, [6, 6], 0, 1, 0)
    found += one(train, path, kind, [3], 0, 1, 99)
    assert_each_once(found, kind, [6, 6], [3])


def test_a_common_place_resumes_on_any_ranks(ranks, tmp_path):
    arguments = tmp_path / "saved", "sampler", [9], 1, 1
    found = [*ranks(train, *arguments, 2), train(toys.alone(ranks.backend), *arguments, 99)]
    assert_each_once(found, "sampler", [9], [9])


def assert_unknown(updater, steps, owner, path, words):
    next(steps)
    with pytest.warns(UserWarning, match=words):
        xb.save(path, updater, state={"data": owner})
    with pytest.raises(xb.errors.StateError, match=rf"state\['data'\] is unknown.*{words}"):
        xb.load(path, updater, state={"data": owner})
    list(steps)
    xb.save(path, updater, state={"data": owner})
    xb.load(path, updater, state={"data": owner})


def test_a_place_that_a_wrapper_hides_is_saved_with_a_warning_and_refused(backend, path):
    updater, sampler = make_updater(toys.alone(backend), []), Sampler([*range(20)])
    steps = updater.run((each for each in sampler), workers=1)
    assert_unknown(updater, steps, sampler, path, "through a wrapper")


@pytest.mark.pytorch
def test_so_is_the_place_of_a_dataset_that_workers_copy(path):
    import torch

    dataset = type("Stream", (Sampler, torch.utils.data.IterableDataset), {})([*range(20)])
    forked = {"num_workers": 1, "multiprocessing_context": "fork"}  # The class cannot be pickled.
    made = loader(dataset=dataset, batch_size=None, collate_fn=np.array, **forked)
    updater = make_updater(toys.alone("pytorch"), [])
    assert_unknown(updater, updater.run(made, collated=True), dataset, path, "StatefulDataLoader")


def test_a_sampler_that_the_program_moves_after_a_break_is_saved_where_it_is(backend, path):
    updater, sampler = make_updater(toys.alone(backend), []), Sampler([*range(20)])
    for _ in updater.run(sampler, workers=1):
        break
    sampler.epoch, sampler.at = 5, 0
    xb.save(path, updater, state={"data": sampler})
    xb.load(path, updater, state={"data": (fresh := Sampler([]))})
    assert fresh.state_dict() == {"epoch": 5, "at": 0}


def carry_streams(world, path, savers=(), shares=None):
    def loss_fn(model, x):
        model.state = model.state + x[0]
        return mean(model.layer(x + model.state) ** 2)

    xb.seed(0)
    model = container(world.backend, layer=linear(world.backend))
    add = model.register_buffer if world.backend == "pytorch" else model.add_persistent
    add("state", xb.asarray(np.zeros(3, "f"), like=model))
    options = {"buffers": {"state": "local"}, "shares": shares}
    updater = toys.updater(world, "sgd", loss_fn, np.stack, model, {"lr": 1e-3}, **options)
    batches = xb.Batches(list(np.arange(72, dtype="f").reshape(24, 3) / 72), batch_size=4)
    if not savers:
        xb.load(path, updater, batches=batches)
    losses = []
    for step in updater.run(batches):
        losses.append(step.loss)
        if step.step == 3 and world.rank in savers:
            xb.save(path, updater, batches=batches)
    return losses[-3:]


@pytest.mark.parametrize("savers", [(0, 1), (0,)], ids=["every rank", "rank 0 alone"])
def test_each_replica_resumes_from_its_own_local_buffers(pair, path, savers):
    assert pair(carry_streams, path, savers) == pair(carry_streams, path)
    with pytest.warns(xb.SettingsWarning, match="local buffers: the file has them for 2"):
        carry_streams(toys.alone(pair.backend), path)


def test_each_share_does_on_any_devices(pair, path):
    alone = toys.alone(pair.backend)
    assert pair(carry_streams, path, (0, 1), 3)[0] == carry_streams(alone, path)
    assert carry_streams(alone, path, (0,), 3) == pair(carry_streams, path)[0]


@pytest.mark.pytorch
def test_a_scheduler_in_the_state_resumes_with_no_warning(path):
    import torch

    def make():
        updater = toys.updater(toys.alone("pytorch"), "adam")
        return updater, {
            "scheduler": torch.optim.lr_scheduler.OneCycleLR(updater.optimizer, 0.1, 9)
        }

    (updater, state), (fresh, fresh_state) = make(), make()
    for _ in updater.run([toys.examples(2)] * 3):
        state["scheduler"].step()
    xb.save(path, updater, state=state)
    assert xb.load(path, fresh, state=fresh_state).differences == []
    assert fresh.update(toys.examples(2)) == updater.update(toys.examples(2))
