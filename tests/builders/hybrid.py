"""A float64 model with two BatchNorms and two heads, one scored by utterance and one by token."""

import numpy as np

import xbackend as xb
from builders import toys
from builders.layers import batch_norm, container, in_float64, linear, mean, total

FRAMES = 4


def examples(count, seed=0):
    """A third of them have no token."""
    generator = np.random.default_rng(seed)
    return [
        {
            "x": generator.normal(3, 1, (FRAMES, 3)),
            "mask": 1.0 * (np.arange(FRAMES) < generator.integers(0, 3) * 2),
            "marked": np.zeros(1),
        }
        for _ in range(count)
    ]


def collate(share):
    return {key: np.stack([example[key] for example in share]) for key in share[0]}


def counts(batch):
    return {"utterances": len(batch["x"]), "tokens": int(batch["mask"].sum())}


def model(backend, normalizes=True):
    with in_float64(backend):
        parts = {name: linear(backend) for name in ("first", "utterance", "token")}
        if normalizes:
            parts |= {"inner": batch_norm(backend), "outer": batch_norm(backend)}
    made, generator = container(backend, **parts), np.random.default_rng(1)
    shapes = {name: each.shape for name, each in sorted(toys.state(made).items())}
    trained = [name for name in shapes if name.endswith(("weight", "bias"))]
    xb.set_state(
        made, {name: generator.normal(size=shapes[name]) for name in trained}, strict=False
    )
    return made


def terms(model, batch):
    """The mean over utterances, and that over tokens, which is NaN where there are none."""
    tanh = xb.pick(xb.backend_of(model), chainer="chainer.functions:tanh", pytorch="torch:tanh")
    size, hidden = len(batch["x"]), batch["x"].reshape(-1, 3)
    hidden = tanh(model.first(hidden) / 4)
    if hasattr(model, "inner"):
        channels_first = tanh(model.inner(hidden)).reshape(size, FRAMES, 3)
        swap = (1, 2) if xb.backend_of(model) == "pytorch" else (0, 2, 1)
        hidden = model.outer(channels_first.transpose(*swap)).transpose(*swap).reshape(-1, 3)
    with np.errstate(all="ignore"):
        errors = total(model.token(hidden) ** 2 * batch["mask"].reshape(-1, 1))
        return mean((model.utterance(hidden) - 1) ** 2), errors / batch["mask"].sum()


def loss_fn(model, batch):
    by_utterance, by_token = terms(model, batch)
    return xb.Loss({"utterances": 0.3 * by_utterance, "tokens": 0.7 * by_token})


def updater(world, normalizes=True, loss_fn=loss_fn, **options):
    made = model(world.backend, normalizes)
    options = {"counts": counts, "collate": collate, **options}
    optimizer = xb.make_optimizer(made, "sgd", lr=0.02, momentum=0.5)
    return xb.Updater(made, optimizer, loss_fn, world=world, **options)


def plain_loop(steps, normalizes=True):
    """PyTorch alone, on one device. Return the state without counters, and each step's terms."""
    import torch

    made, history = model("pytorch", normalizes), []
    optimizer = torch.optim.SGD(made.parameters(), lr=0.02, momentum=0.5)
    for batches in steps:
        batches = [{k: torch.tensor(v) for k, v in collate(each).items()} for each in batches]
        pairs = [(terms(made, batch), len(batch["x"]), batch["mask"].sum()) for batch in batches]
        first = 0.3 * sum(a * n for (a, _), n, _ in pairs) / sum(n for _, n, _ in pairs)
        tokens = sum(n for _, _, n in pairs)
        second = 0.7 * sum(b * n for (_, b), _, n in pairs if n) / tokens if tokens else None
        optimizer.zero_grad()
        (first if second is None else first + second).backward()
        optimizer.step()
        history.append((first.item(), np.nan if second is None else second.item()))
    return state(made), history


def state(model):
    return {k: v for k, v in toys.state(model).items() if not k.endswith((".N", "_tracked"))}
