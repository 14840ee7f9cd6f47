"""Losses of several terms, ratios, and the gradient that backward sees."""

import math

import numpy as np
import pytest
from builders import hybrid, toys

import xbackend as xb

DATA = hybrid.examples(12)


def uneven_steps():
    """20 steps of one to three batches, of one to six examples."""
    generator, supply = np.random.default_rng(5), iter(hybrid.examples(400))
    return [
        [[next(supply) for _ in range(size)] for size in generator.integers(1, 7, count)]
        for count in generator.integers(1, 4, 20)
    ]


def train(world, normalizes):
    calls = []
    updater = hybrid.updater(world, normalizes, lambda *a: calls.append(1) or hybrid.loss_fn(*a))
    steps = [updater.update(*batches) for batches in uneven_steps()]
    counted = toys.state(updater.model).get("outer.num_batches_tracked")
    return hybrid.state(updater.model), steps, len(calls), counted


@pytest.mark.pytorch
@pytest.mark.parametrize("normalizes", [False, True], ids=["plain", "sync_batch_norm"])
def test_twenty_steps_of_two_terms_match_a_plain_loop(job, normalizes):
    expected, history = hybrid.plain_loop(uneven_steps(), normalizes)
    batches = [batch for step in uneven_steps() for batch in step]
    results = job(train, normalizes)
    toys.assert_all_same([state for state, *_ in results])
    toys.assert_same(results[0][0], expected, 1e-9)
    assert sum(calls for _, _, calls, _ in results) == sum(
        min(len(b), job.replicas) for b in batches
    )
    for _, steps, _, counted in results:
        reported = [(each.terms["utterances"], each.terms["tokens"]) for each in steps]
        np.testing.assert_allclose(reported, history, rtol=1e-9)
        np.testing.assert_allclose([each.loss for each in steps], np.nansum(history, 1), rtol=1e-9)
        assert counted == (len(batches) if normalizes and job.backend == "pytorch" else None)


def skip_marked(world, where, normalizes):
    def check(place, batch):
        if place == where and batch["marked"].any():
            raise xb.SkipBatch
        return batch

    def loss_fn(model, batch):
        loss = hybrid.loss_fn(model, check("before the forward pass", batch))
        check("after it", batch)
        return loss

    updater = hybrid.updater(
        world,
        normalizes,
        loss_fn,
        collate=lambda share: check("collate", hybrid.collate(share)),
        counts=lambda batch: hybrid.counts(check("counts", batch)),
    )
    marked = {**DATA[0], "marked": np.ones(1)}
    batches = [*DATA[:3], marked], [marked, *DATA[4:9]]
    before = updater.evaluate(batches)
    return before, updater.update(*batches), toys.state(updater.model), hybrid.state(updater.model)


@pytest.mark.pytorch
@pytest.mark.parametrize("normalizes", [False, True], ids=["plain", "sync_batch_norm"])
@pytest.mark.parametrize("where", ["collate", "counts"])
def test_a_skipped_share_leaves_every_denominator_and_statistic(pair, where, normalizes):
    expected, (terms,) = hybrid.plain_loop([[DATA[:2], DATA[6:9]]], normalizes)
    for before, step, _, state in pair(skip_marked, where, normalizes):
        assert step.weight == before.weight == 5
        assert list(step.terms.values()) == pytest.approx(terms, rel=1e-12)
        assert normalizes or before.terms == pytest.approx(step.terms, rel=1e-12)
        toys.assert_same(state, expected, 1e-12)


@pytest.mark.parametrize("normalizes", [False, True], ids=["plain", "sync_batch_norm"])
@pytest.mark.parametrize("where", ["before the forward pass", "after it"])
def test_a_late_skip_that_changes_the_ratio_of_two_terms_skips_the_step(pair, where, normalizes):
    for before, step, state, _ in pair(skip_marked, where, normalizes):
        assert (before.weight, step.skipped, step.step) == (5, True, 0)
        toys.assert_same(state, toys.state(hybrid.model(pair.backend, normalizes)))


def skip_one_term_late(world, where):
    def loss_fn(model, batch):
        calls.append(len(batch["x"]))
        if where == "after it" or not batch["marked"].any():
            loss = hybrid.terms(model, batch)[0]
        if batch["marked"].any():
            raise xb.SkipBatch
        return loss

    calls, updater = [], hybrid.updater(world, True, loss_fn, counts=None)
    step = updater.update([*DATA[:3], {**DATA[0], "marked": np.ones(1)}] if where else DATA[:2])
    return step.skipped, calls, hybrid.state(updater.model)


@pytest.mark.parametrize("where", ["before the forward pass", "after it"])
def test_a_late_skip_stands_unless_the_share_has_shaped_a_batch_norm(pair, where):
    expected = hybrid.state(hybrid.model(pair.backend, True))
    if where != "after it":
        expected = skip_one_term_late(toys.alone(pair.backend), None)[2]
    for skipped, calls, state in pair(skip_one_term_late, where):
        assert (skipped, calls) == (where == "after it", [2] * (2 // pair.size))
        toys.assert_same(state, expected, 1e-12)


def only_tokens(world, counted):
    def loss_fn(model, batch):
        by_token = hybrid.terms(model, batch)[1]
        return xb.Loss({"tokens": by_token}) if counted else xb.Loss(by_token, batch["mask"].sum())

    masks = [np.ones(4), np.ones(4), np.zeros(4), np.zeros(4)]
    updater = hybrid.updater(world, True, loss_fn, counts=hybrid.counts if counted else None)
    updater.update([{**each, "mask": mask} for each, mask in zip(DATA, masks, strict=False)])
    return hybrid.state(updater.model)


@pytest.mark.parametrize("counted", [False, True])
def test_a_share_with_no_token_still_shapes_the_statistics(pair, counted):
    for state in pair(only_tokens, counted):
        toys.assert_same(state, only_tokens(toys.alone(pair.backend), counted), 1e-12)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"counts": None}, "term 'utterances', but the Updater has no counts="),
        ({"counts": lambda batch: {"utterances": 1}}, r"'tokens', but counts gives \['utt"),
        ({"counts": lambda batch: 3}, "counts returned 3"),
        ({"counts": lambda batch: {"tokens": -1}}, r"counts\['tokens'\] is -1"),
        ({"loss_fn": lambda *a: hybrid.terms(*a)[0]}, "one scalar, but counts gives utterances, t"),
        ({"loss_fn": lambda m, b: xb.Loss({"tokens": b["x"]})}, "term 'tokens' has shape"),
    ],
)
def test_a_mistake_in_the_terms_gets_a_clear_error(backend, options, words):
    for method in ("update", "evaluate"):
        updater = hybrid.updater(toys.alone(backend), **options)
        with pytest.raises(xb.XBackendError, match=words):
            getattr(updater, method)(DATA if method == "update" else [DATA])


def corpus_rate(world):
    def loss_fn(model, batch):
        errors, words = batch["mask"][:, 0].sum(), batch["mask"].sum()
        stats = {"rate": xb.Ratio(errors, words), "none": xb.Ratio(0, 0)}
        return xb.Loss(hybrid.terms(model, batch)[0], stats=stats)

    updater, batches = hybrid.updater(world, False, loss_fn, counts=None), [DATA[:3], DATA[3:]]
    return updater.update(*batches).stats, updater.evaluate(batches).stats


def test_a_ratio_is_summed_and_then_divided(pair):
    masks = hybrid.collate(DATA)["mask"]
    for results in pair(corpus_rate):
        for stats in results:
            assert stats["rate"] == masks[:, 0].sum() / masks.sum() and math.isnan(stats["none"])


def seen_by_backward(world, how):
    seen = []

    def loss_fn(model, batch):
        loss = model(batch)
        if world.backend == "pytorch":
            loss.register_hook(lambda gradient: seen.append(gradient.item()))
        else:
            import chainer

            class Spy(chainer.FunctionNode):
                def forward(self, inputs):
                    return inputs

                def backward(self, indexes, incoming):
                    seen.append(incoming[0].array.item())
                    return incoming

            (loss,) = Spy().apply((loss,))
        return xb.Loss(loss, weight=1000) if how == "one share" else loss

    data = toys.examples(8)
    counts = (lambda batch: {"n": len(batch["x"])}) if how == "counts" else None
    updater = toys.updater(world, loss_fn=loss_fn, counts=counts)
    if how == "collated":
        own = [data[:5], data[5:]][world.rank :: world.size]
        updater.update(*map(toys.collate, own), collated=True)
    else:
        updater.update(*([data] if how == "one share" else [data[:5], data[5:]]))
    return seen


@pytest.mark.parametrize(
    ("how", "eighths"), [("scalar", [1, 2, 2, 3]), ("counts", [1, 2, 2, 3]), ("collated", [3, 5])]
)
def test_backward_starts_from_the_shares_fraction_of_the_step(pair, how, eighths):
    seen = sorted(value for own in pair(seen_by_backward, how) for value in own)
    assert seen == [each / 8 for each in eighths]


def test_backward_starts_from_1_for_a_sole_share(backend):
    assert seen_by_backward(toys.alone(backend), "one share") == [1]


def own_backward(world, *sizes):
    def loss_fn(model, batch):
        if batch["rare"].any():
            model(batch).backward()
        return model(batch) * (1 if batch["rare"].any() else 2)

    updater, data = toys.updater(world, loss_fn=loss_fn), toys.examples(7)
    try:
        updater.update(*(data[:size] for size in sizes))
    except xb.XBackendError as error:
        return str(error)
    return toys.state(updater.model)


def test_a_backward_inside_loss_fn_is_right_or_refused(backend):
    doubled = toys.updater(toys.alone(backend), options={"lr": 0.2})
    doubled.update(toys.examples(7))
    toys.assert_same(own_backward(toys.alone(backend), 7), toys.state(doubled.model), 1e-12)
    for sizes in ((7, 3), (3, 7)):
        assert "loss_fn called backward()" in own_backward(toys.alone(backend), *sizes)
