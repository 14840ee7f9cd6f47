import itertools
import random

import numpy as np
import pytest
from builders import toys
from hypothesis import given
from hypothesis import strategies as st

import xbackend as xb


@given(
    lengths=st.lists(st.integers(0, 50), min_size=1, max_size=40),
    batch_size=st.none() | st.integers(1, 9),
    max_frames=st.integers(1, 200),
    shuffle=st.booleans(),
)
def test_an_epoch_holds_each_example_once_within_the_limits(
    lengths, batch_size, max_frames, shuffle
):
    batches = xb.Batches(
        range(len(lengths)),
        batch_size=batch_size,
        max_frames=max_frames,
        length=lengths.__getitem__,
        shuffle=shuffle,
    )
    epoch = list(batches)
    assert (len(epoch), batches.epoch) == (len(batches), 1)
    assert sorted(itertools.chain(*epoch)) == list(range(len(lengths)))
    spans = sorted(sorted(lengths[index] for index in batch) for batch in epoch)
    for span in spans:
        assert len(span) <= (batch_size or 40)
        assert len(span) == 1 or len(span) * span[-1] <= max_frames
    assert all(shorter[-1] <= longer[0] for shorter, longer in itertools.pairwise(spans))


def test_batches_are_as_full_as_the_budget_allows():
    words = ["a" * length for length in (9, 1, 3, 2, 30, 4)]
    sizes = [list(map(len, batch)) for batch in xb.Batches(words, max_frames=9, length=len)]
    assert sizes == [[1, 2, 3], [4], [9], [30]]
    assert list(xb.Batches(["ab", "de"] * 2, batch_size=3)) == [["ab", "de", "ab"], ["de"]]


@pytest.mark.parametrize("length", [None, int])
def test_the_order_follows_the_seed_and_the_epoch(length):
    def make(seed):
        return xb.Batches(range(40), batch_size=3, length=length, shuffle=True, seed=seed)

    batches, later = make(1), make(1)
    first, second = list(batches), list(batches)
    later.epoch = 1
    assert first != second == list(later)
    assert first == list(make(1)) != list(make(2))


def test_iterating_again_finishes_the_epoch():
    batches = xb.Batches(range(6), batch_size=2)
    assert next(iter(batches)) == [0, 1]
    assert batches.epoch == 0
    assert list(batches) == [[2, 3], [4, 5]]
    assert batches.epoch == 1


@pytest.mark.parametrize(("epoch", "rest"), [(0, [[2, 3]]), (4, [[0, 1], [2, 3]])])
def test_setting_another_epoch_starts_it_and_setting_this_one_keeps_the_position(epoch, rest):
    batches = xb.Batches(range(4), batch_size=2)
    next(iter(batches))
    batches.epoch = epoch
    assert (list(batches), batches.epoch) == (rest, epoch + 1)


@pytest.mark.parametrize(
    ("examples", "options", "words"),
    [
        ([], {"batch_size": 1}, "no examples"),
        ({1, 2}, {"batch_size": 1}, "same order"),
        ([1], {}, "needs a size"),
        ([1], {"batch_size": 0}, "1 or more"),
        ([1], {"batch_size": 1.5}, "whole number"),
        ([1], {"max_frames": 5}, "needs lengths"),
        ([1], {"batch_size": 1, "length": [1, 2]}, "for 1 examples"),
        ([1, -1], {"batch_size": 1, "length": int}, "example 1 is -1"),
        ([1], {"batch_size": 1, "seed": -1}, "seed is -1"),
    ],
)
def test_bad_arguments(examples, options, words):
    with pytest.raises(ValueError, match=words):
        xb.Batches(examples, **options)


class Corpus:
    def __init__(self):
        self.data, self.fetched = toys.examples(10), []

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.fetched.append(index)
        return self.data[index]


def fetch_and_train(world):
    corpus = Corpus()
    updater = toys.updater(world)
    batches = xb.Batches(corpus, batch_size=2, shuffle=True)
    weights = [step.weight for step in updater.run(batches, accum_grad=2)]
    return weights, corpus.fetched, toys.state(updater.model), batches.epoch


def test_each_rank_loads_only_its_share(pair):
    _, _, expected, _ = fetch_and_train(toys.alone(pair.backend))
    results = pair(fetch_and_train)
    assert sorted(index for _, fetched, _, _ in results for index in fetched) == list(range(10))
    for weights, _, state, epoch in results:
        assert (weights, epoch) == ([4, 4, 2], 1)
        toys.assert_same(state, expected, 1e-12)


def test_a_failed_step_does_not_use_up_its_batch(backend):
    def collate(ids):
        if 2 in ids:
            raise OSError("unreadable")
        return toys.collate(toys.examples(2))

    batches = xb.Batches(range(6), batch_size=2)
    with pytest.raises(OSError, match="unreadable"):
        list(toys.updater(toys.alone(backend), collate=collate).run(batches))
    assert list(batches) == [[2, 3], [4, 5]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_load_in_the_loop_takes_the_run_back(backend, tmp_path, workers):
    updater = toys.updater(toys.alone(backend))
    batches = xb.Batches(toys.examples(8), batch_size=2, shuffle=True)
    steps = []
    for step in updater.run(batches, workers=workers):
        steps.append((step.step, step.loss))
        if len(steps) == 1:
            xb.save(tmp_path / "saved", updater, batches=batches)
        if len(steps) == 3:
            xb.load(tmp_path / "saved", updater, batches=batches)
    assert [number for number, _ in steps] == [1, 2, 3, 2, 3, 4]
    assert steps[1:3] == steps[3:5]


def as_many_toys(share):
    return toys.collate(toys.examples(len(share)))


def draw_from_the_source(world, how):
    def source():
        yield from ([random.getrandbits(32), random.getrandbits(32)] for _ in range(5))

    xb.seed(0)
    updater = toys.updater(world, collate=as_many_toys)
    updater.evaluate(source()) if how == "evaluate" else list(updater.run(source(), workers=1))
    return random.getrandbits(32)


@pytest.mark.parametrize("how", ["evaluate", "workers"])
def test_a_source_of_batches_draws_from_the_programs_own_stream(ranks, how):
    stream = random.Random(0)
    assert ranks(draw_from_the_source, how) == [[stream.getrandbits(32) for _ in range(11)][-1]] * 2


def test_a_source_that_fails_loses_no_step_before_it(backend):
    def source():
        yield toys.examples(2)
        raise OSError("unreadable")

    updater = toys.updater(toys.alone(backend))
    with pytest.raises(OSError, match="unreadable"):
        list(updater.run(source(), workers=1))
    assert updater.step == 1


@pytest.mark.pytorch
def test_a_data_loaders_fields_are_not_taken_for_examples():
    import torch

    loader = torch.utils.data.DataLoader([(np.ones(3), np.ones(1))] * 4, batch_size=2)
    with pytest.raises(TypeError, match="a DataLoader's list of fields"):
        toys.updater(toys.alone("pytorch")).evaluate(loader)
