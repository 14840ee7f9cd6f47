"""One small training job on either backend, which can be stopped, saved and resumed."""

import warnings

import numpy as np
from builders.layers import batch_norm, container, in_float64, layer, linear, randomised, total

import xbackend as xb
from xbackend.errors import SettingsWarning

# The files in version_1/ were trained on these, so they come from a stream that NumPy has frozen.
_rng = np.random.RandomState(0)
EXAMPLES = [(_rng.normal(size=(3, 2)), _rng.normal(size=2)) for _ in range(13)]
OPTIMIZERS = {
    "sgd": {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
    "adam": {"lr": 0.01, "amsgrad": True, "betas": (0.8, 0.9)},
    "adamw": {"lr": 0.01},
    "adadelta": {"lr": 1.0},
}


def collate(examples):
    return {"x": np.stack([x for x, _ in examples]), "y": np.stack([y for _, y in examples])}


def make_model(backend, seed, *, noisy=False, cell=False):
    """In float64: a GRU or an LSTM cell, a layer that is never used, and a linear layer."""
    with in_float64(backend):
        rnn = layer(
            backend,
            chainer=lambda L: L.StatelessLSTM(2, 3) if cell else L.NStepGRU(1, 2, 3, 0.0),
            pytorch=lambda nn: nn.LSTMCell(2, 3) if cell else nn.GRU(2, 3, batch_first=True),
        )
        parts = {"rnn": rnn, "out": linear(backend, 3, 2), "unused": linear(backend, 1, 1)}
        if noisy:
            parts["norm"] = batch_norm(backend)
    return randomised(container(backend, **parts), seed)


def _torch_hidden(model, x):
    import torch

    if isinstance(model.rnn, torch.nn.LSTMCell):
        return model.rnn(x[:, 1], model.rnn(x[:, 0]))[0]
    frames = model.rnn(x)[0]
    if hasattr(model, "norm"):
        frames = model.norm(frames.transpose(1, 2)).transpose(1, 2)
        frames = torch.nn.functional.dropout(frames, 0.3, model.training)
    return frames[:, -1]


def _chainer_hidden(model, x):
    from chainer import functions, links

    if isinstance(model.rnn, links.StatelessLSTM):
        return model.rnn(*model.rnn(None, None, x[:, 0]), x[:, 1])[1]
    frames = functions.stack(model.rnn(None, list(x))[1])
    if hasattr(model, "norm"):
        frames = model.norm(frames.transpose(0, 2, 1)).transpose(0, 2, 1)
        frames = functions.dropout(frames, 0.3)
    return frames[:, -1]


def loss_fn(model, batch):
    hidden = _torch_hidden if xb.backend_of(model) == "pytorch" else _chainer_hidden
    error = model.out(hidden(model, batch["x"])) - batch["y"]
    return total(error * error) / len(batch["y"])


def make_job(backend, seed=0, optimizer="adam", *, world=None, schedule=None, **model_options):
    """`optimizer` is a name or a function of the model; `schedule` a function of the optimizer."""
    xb.seed(seed)
    model = make_model(backend, seed, **model_options)
    if isinstance(optimizer, str):
        optimizer = xb.make_optimizer(model, optimizer, **OPTIMIZERS[optimizer])
    else:
        optimizer = optimizer(model)
    updater = xb.Updater(
        model,
        optimizer,
        loss_fn,
        world=world,
        collate=collate,
        clip_norm=None if model_options.get("cell") else 1.0,  # a norm counts both biases
        schedule=schedule and schedule(optimizer),
    )
    return updater, xb.Batches(EXAMPLES, batch_size=4, shuffle=True, seed=seed)


def train(updater, batches, until):
    """Return the losses up to step `until`. An epoch has four steps."""
    losses = []
    while updater.step < until:
        for step in updater.run(batches):
            losses.append(step.loss)
            if step.step == until:
                break
    return losses


def unbroken(path, backend, *args, stop=6, end=11, **options):
    """Train to `end`, saving at `stop`. Return the losses after the save, and the last state."""
    updater, batches = make_job(backend, 0, *args, **options)
    train(updater, batches, stop)
    xb.save(path, updater, batches=batches)
    updater.world.barrier()
    return train(updater, batches, end), xb.get_state(updater.model)


def resumed(path, backend, *args, end=11, **options):
    """The same from a job whose weights, seed and order of batches all start out different."""
    updater, batches = make_job(backend, 1, *args, **options)
    xb.load(path, updater, batches=batches)
    return train(updater, batches, end), xb.get_state(updater.model)


def on_two_devices(world, folder):
    options = {"world": world, "schedule": lambda optimizer: xb.noam(64, 3)}
    with warnings.catch_warnings():
        warnings.simplefilter("error", SettingsWarning)
        results = {
            "noisy": [run(folder / "noisy", world.backend, noisy=True, **options) for run in RUNS],
            "from two": unbroken(folder / "two", world.backend, world=world),
            "from one": resumed(folder / "one", world.backend, world=world),
        }
    updater, _ = make_job(world.backend, world=world)
    if world.is_main:
        xb.save(folder / "rank 0 alone", updater)
    xb.save(folder / f"model of rank {world.rank}", updater.model)
    return results


RUNS = (unbroken, resumed)
