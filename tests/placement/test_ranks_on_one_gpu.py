"""The paths of several GPUs, as far as one card goes: NCCL alone, and two ranks on gloo."""

import numpy as np
import pytest
from builders import deep, hybrid, toys
from placement.test_step_on_gpus import operations_of, train_hybrid, waits

import xbackend as xb
from xbackend._distributed.running import Task
from xbackend._distributed.supervisor import supervise

pytestmark = [pytest.mark.gpu, pytest.mark.pytorch, pytest.mark.parametrize("backend", ["pytorch"])]


@pytest.fixture
def on_ranks(here, simulated):
    if simulated:
        pytest.skip("DDP needs a real device")
    return lambda count, fn: supervise(Task(fn, (), "pytorch", 60.0, 25.0), [here] * count)


def assert_trained_as_on_one_cpu(result):
    losses, state = train_hybrid(toys.alone("pytorch"))
    np.testing.assert_allclose(result[0], losses, rtol=1e-9)
    toys.assert_same(result[1], state, 1e-9)


def costs(world):
    """The waits and the launches of a step, less those of DDP, for a small and a large model."""
    results = []
    for blocks in (2, 12):
        updater = deep.updater(world, blocks, sync_batch_norm=False)
        list(updater.run([deep.BATCH] * 3))
        with waits(False) as found:
            updater.update(deep.BATCH)
        names = [name for name, _, _ in operations_of(lambda: updater.update(deep.BATCH))]  # noqa: B023
        ours = [name for name in names if name in ("cat", "stack", "_to_copy") or "foreach" in name]
        results.append((len([each for each in found if "xbackend" in each]), len(ours)))
    return results


def in_a_group_of_one(world):
    import torch

    from xbackend._backends.torch_backend.engine import TorchEngine

    TorchEngine.needs_reducer = lambda self: True
    updater = deep.updater(world, 2)
    updater.update(deep.BATCH)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        updater.update(deep.BATCH)
    return {event.name for event in profile.events()}, train_hybrid(world), costs(world)


def test_ddp_on_nccl(on_ranks):
    events, trained, (small, large) = on_ranks(1, in_a_group_of_one)
    assert {"DistributedDataParallel.forward", "nccl:all_reduce"} <= events
    assert_trained_as_on_one_cpu(trained)
    assert small == large and 1 <= small[0] <= 2


def convolve(world, precision):
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model = nn.Sequential(nn.Conv2d(1, 8, 2), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 1, 2))
    updater = toys.updater(
        world,
        loss_fn=lambda model, batch: (
            (model(batch["x"][:, None].float()).float() - 1).square().mean()
        ),
        collate=hybrid.collate,
        made=model.to(memory_format=torch.channels_last),
        precision=precision,
    )
    while updater.update(hybrid.examples(33)).skipped:
        pass
    return xb.to_numpy(model[0].weight.grad)


def train_on_shares(world):
    updater = deep.updater(world, 2, shares=3)
    list(updater.run([deep.BATCH] * 3))
    return toys.state(updater.model)


def on_a_shared_card(world):
    gradients = {each: convolve(world, each) for each in ("float32", "bfloat16", "float16")}
    return train_hybrid(world), gradients, costs(world), train_on_shares(world)


def test_two_ranks_on_gloo(on_ranks):
    trained, gradients, (small, large), state = on_ranks(2, on_a_shared_card)
    toys.assert_same(state, on_ranks(1, train_on_shares))
    assert_trained_as_on_one_cpu(trained)
    expected = convolve(toys.alone("pytorch"), "float32")
    for precision, tolerance in {"float32": 1e-4, "bfloat16": 1e-1, "float16": 2e-2}.items():
        assert np.linalg.norm(gradients[precision] - expected) < tolerance * np.linalg.norm(
            expected
        )
    assert small == large and 1 <= small[0] <= 2
