"""`check_split` on small models whose faults are known, because the tests put them there."""

import functools
import random
import types

import numpy as np
import pytest

import xbackend as xb

RANDOM, STATISTICS, PADDING = "random draws", "batch statistics", "padding"
WEIGHTS = "the loss's weights"
BINS = 3


@functools.cache
def framework(backend):
    """What the model below needs, under one set of names."""
    if backend == "pytorch":
        import torch
        from torch import nn

        class Layer(nn.Module):
            def __init__(self, function, **children):
                super().__init__()
                self.function = function
                for name, child in children.items():
                    self.add_module(name, child)

            def forward(self, *inputs):
                return self.function(self, *inputs)

        def linear(dtype, lazy):
            dtype = getattr(torch, dtype)
            return nn.LazyLinear(BINS, dtype=dtype) if lazy else nn.Linear(BINS, BINS, dtype=dtype)

        def batch_norm(dtype, lazy):
            dtype = getattr(torch, dtype)
            return nn.LazyBatchNorm1d(dtype=dtype) if lazy else nn.BatchNorm1d(BINS, dtype=dtype)

        return types.SimpleNamespace(
            Layer=Layer, linear=linear, batch_norm=batch_norm, tanh=torch.tanh, sum=torch.sum,
            max=torch.max, swap=lambda x: x.transpose(0, 1), is_training=lambda it: it.training,
            dropout=lambda it, x: nn.functional.dropout(x, 0.3, it.training),
            draw=lambda: torch.rand(()).item(), sin=torch.sin,
        )  # fmt: skip
    import chainer
    from chainer import functions, initializers, links

    class Layer(chainer.Chain):
        def __init__(self, function, **children):
            super().__init__(**children)
            self.function = function

        def __call__(self, *inputs):  # Link hooks do not see this.
            return self.function(self, *inputs)

    def linear(dtype, lazy):
        weights, bias = (initializers.Normal(0.5, dtype=np.dtype(dtype)) for _ in range(2))
        return links.Linear(None if lazy else BINS, BINS, initialW=weights, initial_bias=bias)

    def batch_norm(dtype, lazy):
        return links.BatchNormalization(**{"axis": 0} if lazy else {"size": BINS}, dtype=dtype)

    return types.SimpleNamespace(
        Layer=Layer, linear=linear, batch_norm=batch_norm, tanh=functions.tanh, sum=functions.sum,
        max=functions.max, swap=lambda x: functions.swapaxes(x, 0, 1),
        is_training=lambda it: chainer.config.train,
        dropout=lambda it, x: functions.dropout(x, 0.3), draw=np.random.random, sin=functions.sin,
    )  # fmt: skip


def make_model(backend, *steps, dtype="float64", lazy=False, time_major=False):
    """`steps` come between two linear layers, and each is a layer of its name."""
    f = framework(backend)
    xb.seed(0)
    time = 0 if time_major else 1

    def flattened(layer, x):
        return layer(x.reshape(-1, BINS)).reshape(x.shape)

    def time_mean(x, frames):
        return f.sum(x, axis=time, keepdims=True) / frames

    own = np.random.default_rng(0)
    functions = {
        "dropout": lambda it, x, mask: f.dropout(it, x),
        "rare_drop": lambda it, x, mask: x if f.is_training(it) and f.draw() < 0.03 else x * 2,
        "idle_draw": lambda it, x, mask: x * 2 if f.draw() > 2 else x,
        "own_noise": lambda it, x, mask: x * (1 + it.generator.random()),
        "unmasked": lambda it, x, mask: x - time_mean(x, x.shape[time]),
        "masked": lambda it, x, mask: x - time_mean(x * mask, mask.sum(time, keepdims=True)),
        "centred": lambda it, x, mask: x - f.sum(x * mask) / float(mask.sum()),
        "peak": lambda it, x, mask: x / f.max(x * x * mask),
        "amplifying": lambda it, x, mask: f.sin(x * len(x) / len(x) * it.gain),
    }
    layers = {name: type(name, (f.Layer,), {})(functions[name]) for name in {*steps} - {"norm"}}
    if "norm" in steps:
        layers["norm"] = f.batch_norm(dtype, lazy)
    if "own_noise" in steps:
        layers["own_noise"].generator = own

    def forward(it, x, mask):
        x, mask = (f.swap(x), mask.swapaxes(0, 1)) if time_major else (x, mask)
        x = flattened(it.first, x)
        for name in steps:
            x = flattened(it.norm, x) if name == "norm" else getattr(it, name)(x, mask)
        x = flattened(it.last, f.tanh(x))
        return f.swap(x) if time_major else x

    return f.Layer(forward, first=f.linear(dtype, lazy), last=f.linear(dtype, lazy), **layers)


def corpus(lengths=(9, 8, 6, 5, 3), dtype="float64"):
    generator = np.random.default_rng(1)
    return [generator.normal(size=(count, BINS)).astype(dtype) for count in lengths]


def collate(share):
    x, lengths = xb.pad(share)
    return x, (np.arange(x.shape[1]) < lengths[:, None])[..., None].astype(x.dtype)


def total(model, batch):
    return framework(xb.backend_of(model)).sum(model(*batch) ** 2 * batch[1])


def by_example(model, batch):
    return total(model, batch) / len(batch[0])


def by_frame(model, batch):
    return total(model, batch) / float(batch[1].sum())


def weighted_by_frame(model, batch):
    return xb.Loss(by_frame(model, batch), weight=batch[1].sum())


def check(model, loss_fn=by_example, examples=None, **options):
    examples = corpus() if examples is None else examples
    return xb.check_split(model, loss_fn, examples, **{"collate": collate, **options})


EQUAL, UNEQUAL = (6,) * 5, (9, 8, 6, 5, 3)


@pytest.mark.parametrize(("dtype", "time_major"), [("float64", False), ("float32", True)])
@pytest.mark.parametrize(
    ("steps", "loss_fn", "lengths", "layer", "causes"),
    [
        (["masked"], by_example, UNEQUAL, None, []),
        (["masked"], weighted_by_frame, UNEQUAL, None, []),
        (["unmasked"], by_frame, EQUAL, None, []),
        (["norm"], by_example, EQUAL, "norm", [STATISTICS]),
        (["norm"], by_example, UNEQUAL, "norm", [STATISTICS]),
        (["centred"], by_example, UNEQUAL, "centred", [STATISTICS]),
        (["peak"], by_example, EQUAL, "peak", [STATISTICS]),
        (["masked", "unmasked"], by_example, UNEQUAL, "unmasked", [PADDING]),
        (["masked", "dropout"], by_example, UNEQUAL, "dropout", [RANDOM]),
        (["rare_drop"], by_example, UNEQUAL, "rare_drop", [RANDOM]),
        (["own_noise"], by_example, UNEQUAL, "own_noise", [RANDOM]),
        (["masked"], by_frame, UNEQUAL, None, [WEIGHTS]),
        ([], total, EQUAL, None, [WEIGHTS]),
        (["norm", "dropout"], by_example, EQUAL, "norm", [STATISTICS, RANDOM]),
        (["unmasked", "own_noise"], by_example, UNEQUAL, "unmasked", [PADDING, RANDOM]),
        (
            ["dropout", "unmasked", "norm"],
            by_frame,
            UNEQUAL,
            "dropout",
            [RANDOM, PADDING, STATISTICS, WEIGHTS],
        ),
    ],
)
def test_the_layer_and_causes(backend, steps, loss_fn, lengths, layer, causes, dtype, time_major):
    model = make_model(backend, *steps, dtype=dtype, time_major=time_major)
    result = check(model, loss_fn, corpus(lengths, dtype))
    assert (result.layer, result.cause) == (layer, ", ".join(causes) or None)
    assert result.ok == bool(result) == (not causes) == (result.difference < 1e-5)


def gradients(model):
    return [each.grad for each in dict(xb.named_parameters(model)).values()]


def two_terms(model, batch):
    return xb.Loss({"examples": by_example(model, batch), "frames": by_frame(model, batch)})


def counts(batch):
    return {"examples": len(batch[0]), "frames": batch[1].sum()}


def gradient_of_a_step(world):
    model = make_model(world.backend, "unmasked")
    optimizer = xb.make_optimizer(model, "sgd", lr=0.1)
    xb.Updater(model, optimizer, two_terms, collate=collate, counts=counts).update(corpus())
    return np.concatenate([xb.to_numpy(each).ravel() for each in gradients(model)])


def test_the_difference_is_that_of_real_replicas(backend, open_job):
    one, three = (open_job(backend, size)(gradient_of_a_step)[0] for size in (1, 3))
    result = check(make_model(backend, "unmasked"), two_terms, counts=counts, parts=3)
    assert result.cause == PADDING
    assert result.difference == pytest.approx(np.linalg.norm(three - one) / np.linalg.norm(one))


def weights_after_two_steps(world, is_checked):
    model = make_model(world.backend, "dropout", "norm")
    optimizer = xb.make_optimizer(model, "adam", lr=0.1)
    updater = xb.Updater(model, optimizer, by_example, collate=collate, sync_batch_norm=True)
    updater.update(corpus())
    if is_checked and world.is_main:
        assert check(model).layer == "dropout"
    updater.update(corpus())
    return xb.get_state(model)


def test_one_rank_can_check_between_the_steps_of_a_job(pair):
    checked, plain = (pair(weights_after_two_steps, each) for each in (True, False))
    np.testing.assert_equal(checked, plain)


@pytest.mark.parametrize("parts", [2, 4, 100])
def test_counts_put_two_terms_right(backend, parts):
    model = make_model(backend, "masked")
    assert check(model, two_terms, counts=counts, parts=parts).difference < 1e-12
    summed = check(model, lambda *given: by_example(*given) + by_frame(*given), parts=parts)
    assert summed.cause == WEIGHTS


def test_a_loss_that_counts_padded_frames(backend):
    def loss_fn(model, batch):
        return framework(backend).sum(model(*batch) ** 2) / len(batch[0])

    result = check(make_model(backend), loss_fn)
    assert (result.layer, result.cause) == (None, PADDING)


def test_padding_that_leaks_in_a_method_other_than_forward(backend):
    f = framework(backend)

    class Encoder(f.Layer):
        def encode(self, x):
            x = self.first(x.reshape(-1, BINS)).reshape(x.shape)
            x = x - f.sum(x, axis=1, keepdims=True) / x.shape[1]
            return self.last(x.reshape(-1, BINS)).reshape(x.shape)

    def loss_fn(model, batch):
        return f.sum(model.encode(batch[0]) ** 2 * batch[1]) / len(batch[0])

    layers = {name: f.linear("float64", False) for name in ("first", "last")}
    result = check(Encoder(None, **layers), loss_fn)
    assert (result.layer, result.cause) == (None, PADDING)
    assert "1. Padding, in collate, loss_fn or a model's method other than forward" in str(result)


@pytest.mark.parametrize("given", [None, counts])
def test_a_rare_augmentation_in_collate(backend, given):
    def augmenting(share):
        return collate([x * 2 for x in share] if random.random() < 0.05 else share)

    loss_fn = two_terms if given else by_example
    result = check(make_model(backend), loss_fn, collate=augmenting, counts=given)
    assert (result.layer, result.cause) == (None, RANDOM)
    assert "in collate, loss_fn or a" in str(result)


def test_draws_that_change_nothing_are_no_cause(backend):
    result = check(make_model(backend, "idle_draw"))
    assert result.ok and "changed nothing" in str(result)


@pytest.mark.parametrize(("gain", "cause"), [(1e4, None), (1e6, "unknown")])
def test_amplified_rounding_is_blamed_on_no_layer(backend, gain, cause):
    """The scale that depends on the batch's size stands for a kernel that rounds differently."""
    model = make_model(backend, "amplifying", dtype="float32")
    model.amplifying.gain = gain
    result = check(model, examples=corpus(dtype="float32"))
    assert (result.ok, result.layer, result.cause) == (cause is None, None, cause)
    assert result.difference > 1e-4 and "float64" in str(result)


def test_the_report(backend):
    result = check(make_model(backend, "norm"), examples=corpus(EQUAL))
    kind = xb.pick(backend, chainer="BatchNormalization", pytorch="BatchNorm1d")
    headline, cause = str(result).split("\n\n")
    assert headline == (
        f"Splitting 5 examples into 3 + 2 changes the gradient by {result.difference:.1%}."
    )
    assert cause.startswith(f"1. Batch statistics, in norm ({kind})\n")
    assert "the Updater synchronises BatchNorm" in " ".join(cause.split())
    assert "synchronises" not in str(check(make_model(backend, "centred")))


@pytest.mark.parametrize("step", ["dropout", "norm", "centred", "unmasked", "masked"])
def test_shares_are_the_fix_for_every_cause_but_the_weights(backend, step):
    result = check(make_model(backend, step), by_frame if step == "masked" else by_example)
    assert not result.ok and ("Fix: Pass shares=N" in str(result)) == (step != "masked")


def test_an_experiment_that_the_model_refuses_is_reported(backend):
    def no_repeats(share):
        assert len({len(x) for x in share}) == len(share), "a repeated example"
        return collate(share)

    result = check(make_model(backend, "unmasked"), collate=no_repeats)
    assert (result.ok, result.cause) == (False, "unknown")
    assert "a repeated example" in " ".join(str(result).split())


def next_draws(backend, model):
    f = framework(backend)
    return random.random(), np.random.random(), f.draw(), model.own_noise.generator.random()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_as_if_nothing_had_been_checked(backend, lazy, fails):
    def meddling(model, batch):
        loss = by_example(model, batch)
        model.calls.append(1)
        model.cache = model.cache + 1
        xb.to_numpy(dict(xb.named_parameters(model.first)).popitem()[1])[...] *= 0.5
        if fails and len(batch[0]) < 5:
            raise KeyError("from loss_fn")
        return loss

    def later(is_checked):
        model = make_model(backend, "dropout", "norm", "own_noise", lazy=lazy)
        model.calls, model.cache = [], 0
        batch = [xb.asarray(each, backend=backend) for each in collate(corpus())]
        if backend == "chainer":
            model.cleargrads()
        if not lazy:
            by_example(model, batch).backward()
        held, kinds = gradients(model), [type(model), type(model.first), type(model.norm)]
        if is_checked and fails:
            with pytest.raises(KeyError, match="from loss_fn"):
                check(model, meddling)
        elif is_checked:
            assert RANDOM in check(model, meddling).cause
        assert all(now is before for now, before in zip(gradients(model), held, strict=True))
        assert kinds == [type(model), type(model.first), type(model.norm)]
        draws, loss = next_draws(backend, model), by_example(model, batch)
        values = xb.to_numpy([loss, held])
        return draws, values, xb.get_state(model), model.calls, model.cache

    np.testing.assert_equal(later(True), later(False))


def test_a_lazily_shaped_model_is_diagnosed(backend):
    result = check(make_model(backend, "norm", lazy=True), examples=corpus(EQUAL))
    assert (result.layer, result.cause) == ("norm", STATISTICS)


def test_a_pass_may_change_its_examples(backend):
    def doubling(share):
        for x in share:
            x *= 2
        return collate(share)

    examples = corpus()
    assert check(make_model(backend), examples=examples, collate=doubling).ok
    np.testing.assert_equal(examples, corpus())


@pytest.mark.pytorch
def test_modes_hooks_unsaved_buffers_and_a_held_graph_survive():
    import torch

    model = make_model("pytorch", "dropout", "norm", "masked")
    model.masked.eval()
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    model.first.register_forward_hook(lambda *_: setattr(model, "cache", model.cache.repeat(2)))
    held = by_example(model, [torch.from_numpy(each) for each in collate(corpus())])

    def look():
        layers = model.modules()
        return [(x.training, {*x._forward_hooks}, {*x._forward_pre_hooks}) for x in layers]

    before, cache = look(), model.cache
    assert check(model).cause.startswith(f"{RANDOM}, {STATISTICS}")
    assert look() == before and model.cache is cache
    held.backward()
    assert "evaluation mode, which hides" in str(check(model.eval()))


@pytest.mark.pytorch
@pytest.mark.parametrize("is_packed", [True, False])
def test_a_checkpointed_bidirectional_lstm_with_dropout(is_packed):
    import torch
    from torch.nn.utils import rnn
    from torch.utils import checkpoint

    def forward(it, x, mask):
        if not is_packed:
            return checkpoint.checkpoint(it.lstm, x, use_reentrant=False)[0]
        packed = rnn.pack_padded_sequence(x, mask.sum((1, 2)), batch_first=True)
        return rnn.pad_packed_sequence(it.lstm(packed)[0], batch_first=True)[0]

    torch.manual_seed(0)
    lstm = torch.nn.LSTM(BINS, 4, 2, batch_first=True, bidirectional=True, dropout=0.2)
    result = check(framework("pytorch").Layer(forward, lstm=lstm), examples=corpus(dtype="f"))
    assert (result.layer, result.cause) == ("lstm", RANDOM if is_packed else f"{RANDOM}, {PADDING}")
    assert lstm.dropout == 0.2


def skipping(model, batch):
    raise xb.SkipBatch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": 1}, "parts is 1"),
        ({"examples": corpus()[:1]}, "2 or more"),
        ({"examples": {"x": 1, "y": 2}}, "Pass a list"),
        ({"loss_fn": skipping}, "skipped"),
        ({"loss_fn": lambda *given: by_example(*given) * np.nan}, "loss is nan"),
        ({"loss_fn": lambda *given: by_example(*given) * 0}, "gradient is 0"),
        ({"loss_fn": lambda *given: 1.0}, "no gradient"),
        ({"loss_fn": lambda *given: by_example(*given).backward() or total(*given)}, "backward"),
    ],
)
def test_what_cannot_be_checked_is_an_error(backend, options, message):
    with pytest.raises(xb.XBackendError, match=message):
        check(make_model(backend), **options)


def test_half_precision_is_refused(backend):
    with pytest.raises(xb.XBackendError, match="float16"):
        check(make_model(backend, dtype="float16"), examples=corpus(dtype="float16"))
