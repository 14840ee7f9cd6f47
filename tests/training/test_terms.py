"""Losses of several terms, ratios, and the gradient that backward sees."""

import math

import numpy as np
import pytest
from builders import hybrid, toys
from builders.layers import mean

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


def part_ways(world, how):
    def loss_fn(model, batch):
        hidden = model.first(batch["x"].reshape(-1, 3))
        if not batch["marked"].any():
            hidden = model.inner(hidden)
        elif how == "another layer":
            hidden = model.outer(hidden)
        return mean(hidden**3)

    updater = hybrid.updater(world, True, loss_fn, counts=None)
    before = toys.state(updater.model)
    with pytest.raises(xb.XBackendError) as caught:
        updater.update([*DATA[:3], {**DATA[3], "marked": np.ones(1)}])
    toys.assert_same(toys.state(updater.model), before)
    assert not updater.update(DATA).skipped
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "words"), [("another layer", "at outer, going forward"), ("none", "at the end")]
)
def test_replicas_that_reach_different_layers_are_told_which(pair, how, words):
    for text in pair(part_ways, how):
        assert "replica 0: at inner, going forward" in text and f"replica 1: {words}" in text


def sharded_and_noisy(world):
    def collate(share):
        masks.append(np.random.rand())
        return hybrid.collate(share)

    def loss_fn(model, batch):
        loss = hybrid.loss_fn(model, batch)
        masks.append(np.random.rand())
        return loss

    results = []
    for is_synchronized in (False, True):
        masks = []
        xb.seed(0)
        updater = hybrid.updater(
            world, True, loss_fn, collate=collate, sync_batch_norm=is_synchronized
        )
        own = [DATA[:4], DATA[4:6], DATA[6:9]][: 3 - 2 * world.rank]
        results.append(([step.weight for step in updater.run(own, sharded=True)], sorted(masks)))
    return results


def test_synchronising_changes_no_draw_and_outlasts_a_rank_that_has_run_out(pair):
    for plain, synchronized in pair(sharded_and_noisy):
        assert plain == synchronized and len(plain[0]) == 3


def unusual_layers(world):
    import torch
    from torch import nn

    class Activated(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 2, 2),
        Activated(2, momentum=None),
        nn.BatchNorm2d(2, affine=False, track_running_stats=False),
        nn.Flatten(),
        nn.LazyBatchNorm1d(),
        nn.Linear(12, 2),
        nn.SyncBatchNorm(2) if world.size > 1 else nn.BatchNorm1d(2),
    ).double()
    updater = toys.updater(
        world,
        loss_fn=lambda model, batch: model(batch["x"][:, None]).sin().mean(),
        collate=hybrid.collate,
        made=model,
        sync_batch_norm=True,
    )
    list(updater.run([DATA[:2], DATA[2:5], DATA[5:]]))
    assert not any("forward" in vars(layer) for layer in model)
    return toys.state(model)


@pytest.mark.pytorch
def test_subclasses_and_options_of_pytorchs_batch_norm(open_job):
    for state in open_job("pytorch", 3)(unusual_layers):
        toys.assert_same(state, unusual_layers(toys.alone("pytorch")), 1e-9)
