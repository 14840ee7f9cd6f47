"""What a step asks of a GPU, and the Updater's options there. Also run on the simulated GPUs."""

import contextlib
import itertools
import warnings

import numpy as np
import pytest
from builders import deep, hybrid, toys
from gpu import elementwise, pretend_cupy, simulator

import xbackend as xb

pytestmark = pytest.mark.gpu
DATA = hybrid.examples(12)


@contextlib.contextmanager
def waits(simulated):
    """Fill a list with an entry for each time that the host waits for the GPU."""
    found = []
    if simulated:
        pretend_cupy.downloads.clear()
        yield found
        found += pretend_cupy.downloads
        return
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [each.filename for each in caught if "called a synchronizing" in str(each.message)]


def operations_of(function):
    """PyTorch's operations on the device, less views and allocations, which launch nothing."""
    import torch
    from torch.utils import _pytree as tree
    from torch.utils._python_dispatch import TorchDispatchMode

    found = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            tensors = [each for each in tree.tree_leaves((args, result)) if torch.is_tensor(each)]
            launches = not op.is_view and op is not torch.ops.aten.empty_like.default
            if launches and not all(each.is_cpu for each in tensors):
                found.append((op.overloadpacket.__name__, kwargs or {}, tensors))
            return result

    with Recorder():
        function()
    return found


def warmed_up(backend, devices, blocks, **options):
    updater = deep.updater(xb.World(backend, tuple(devices)), blocks, **options)
    list(updater.run([deep.BATCH] * 3))
    return updater


@pytest.mark.parametrize("batches", [1, 3])
def test_a_step_waits_at_most_twice(backend, here, simulated, batches):
    if backend == "chainer" and not simulated:
        pytest.skip("only the simulator counts CuPy's waits")
    updater = warmed_up(backend, [here], 6, ema=0.9)
    with waits(simulated) as found:
        step = updater.update(*[deep.BATCH] * batches)
    assert 1 <= len(found) <= 2 and len(step.stats) == 8 and step.weight == 6 * batches


class Mirror:
    """The communicator of a rank whose one peer does all that it does."""

    rank, size = 0, 2

    def gather(self, obj, label):
        return [obj, obj]

    def broadcast(self, array, root, label):
        pass

    def sum(self, array, label):
        return array * 2

    def waiting(self, label, *, final=True):
        return contextlib.nullcontext()


@pytest.mark.chainer
@pytest.mark.parametrize("backend", ["chainer"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_chainer_waits_at_most_twice_on_several_gpus(gpus, simulated, ranks):
    if not simulated:
        pytest.skip("only the simulator counts CuPy's waits")
    world = xb.World("chainer", tuple(gpus))
    if ranks == 2:
        world = xb.World("chainer", (gpus[0],), rank=0, size=2, _communicator=Mirror())
    updater = deep.updater(world, 6, sync_batch_norm=False)
    list(updater.run([deep.BATCH] * 3))
    with waits(simulated) as found:
        step = updater.update(deep.BATCH)
    assert 1 <= len(found) <= 2 and not step.skipped


@pytest.mark.chainer
@pytest.mark.parametrize("backend", ["chainer"])
@pytest.mark.parametrize("blocks", [1, 6])
def test_a_synchronised_layer_makes_no_wait(gpus, simulated, blocks):
    if not simulated:
        pytest.skip("only the simulator counts CuPy's waits")
    updater = warmed_up("chainer", gpus, blocks)
    with waits(simulated) as found:
        updater.update(deep.BATCH)
    assert len(found) == 2  # One is for the weights, which are on the device.


@pytest.mark.pytorch
@pytest.mark.parametrize("backend", ["pytorch"])
def test_our_launches_do_not_grow_with_the_model_and_nothing_blocks(here):
    def ours_alone(blocks):
        updater = warmed_up("pytorch", [here], blocks)
        batch = xb.to_device(deep.collate(deep.BATCH), updater.model)

        def plain():
            updater.optimizer.zero_grad()
            deep.loss_fn(updater.model, batch)[0].backward()
            updater.optimizer.step()

        ours = operations_of(lambda: updater.update(deep.BATCH))
        uploads = [options for name, options, on in ours if name == "_to_copy" and on[0].is_cpu]
        assert len(uploads) == 2 and all(each["non_blocking"] for each in uploads)
        return len(ours) - len(operations_of(plain))

    assert ours_alone(2) == ours_alone(12)


OPTIMIZERS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("sgd", {"momentum": 0.8, "nesterov": True, "maximize": True, "lr": 1e-3}),
    ("adam", {"amsgrad": True, "betas": (0.8, 0.5), "weight_decay": 0.1}),
    ("adamw", {}),
    ("adadelta", {"rho": 0.95}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_each_optimizer_equals_the_cpus(backend, here, simulated, monkeypatch, name, options):
    def train(device):
        world, model = xb.World(backend, (device,)), hybrid.model(backend, normalizes=False)
        arguments = name, hybrid.loss_fn, hybrid.collate, model, {"lr": 0.01, **options}
        updater = toys.updater(world, *arguments, counts=hybrid.counts, ema=0.5)
        list(updater.run([DATA] * 4))
        with updater.averaged():
            return toys.state(updater.model)

    kernels, run = [], elementwise.run
    monkeypatch.setattr(elementwise, "run", lambda *a, **k: kernels.append(a[3]) or run(*a, **k))
    toys.assert_same(train(here), train(xb.device("cpu")), 1e-12)
    if backend == "chainer" and simulated:
        assert kernels.count(f"xb_{name}") == 4 * 6  # The model has six parameters.


def weightless_share(device, backend):
    def loss_fn(model, batch):
        return xb.Loss(hybrid.terms(model, batch)[1], batch["mask"].sum())

    world, empty = xb.World(backend, (device,)), {**DATA[0], "mask": np.zeros(4)}
    updater = hybrid.updater(world, True, loss_fn, counts=None)
    return updater.update(DATA, [empty] * 2).skipped, hybrid.state(updater.model)


def test_a_weight_of_0_that_is_on_the_gpu_keeps_its_nan_out(backend, here):
    skipped, state = weightless_share(here, backend)
    assert not skipped
    toys.assert_same(state, weightless_share(xb.device("cpu"), backend)[1], 1e-12)


def train_hybrid(world):
    updater = hybrid.updater(world)
    steps = list(updater.run([DATA[:5], DATA[5:6], DATA[6:]] * 2, accum_grad=2))
    return [step.loss for step in steps], hybrid.state(updater.model)


@pytest.mark.chainer
@pytest.mark.parametrize("backend", ["chainer"])
def test_chainers_replicas_meet_on_gpus(gpus):
    """With one card, both replicas are on it."""
    losses, state = train_hybrid(xb.World("chainer", (gpus[0], gpus[-1])))
    expected_losses, expected = train_hybrid(toys.alone("chainer"))
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-9)
    toys.assert_same(state, expected, 1e-9)


def test_dropout_follows_the_seed(backend, here):
    def losses(seed):
        xb.seed(0)
        model = toys.layers(backend, "linear", "dropout")
        xb.seed(seed)
        updater = toys.updater(xb.World(backend, (here,)), loss_fn=toys.square_loss, made=model)
        return [step.loss for step in updater.run([toys.examples(9, dtype="float32")] * 3)]

    assert losses(1) == losses(1) != losses(2)


@pytest.mark.chainer
@pytest.mark.parametrize("backend", ["chainer"])
def test_a_gpu_has_one_generator_for_all_steps(here):
    import cupy

    def loss_fn(model, batch):
        generators.append(cupy.random.get_random_state())
        return toys.square_loss(model, batch)

    generators, model = [], toys.layers("chainer", "linear", "dropout")
    updater = toys.updater(xb.World("chainer", (here,)), loss_fn=loss_fn, made=model)
    list(updater.run([toys.examples(9, dtype="float32")] * 3))
    assert len(generators) == 3 and len(set(map(id, generators))) == 1


@pytest.mark.chainer
@pytest.mark.parametrize("backend", ["chainer"])
def test_events_order_the_copies_between_gpus(gpus, simulated):
    if not simulated:
        pytest.skip("only the simulator keeps a record")
    updater = toys.updater(xb.World("chainer", tuple(gpus)))
    pretend_cupy.awaited.clear()
    updater.update(toys.examples(4))
    first, second = simulator.state.streams
    # The reader of a gradient waits for its writer, who then waits before it reuses the memory.
    assert ((first, second), (second, first)) in itertools.pairwise(pretend_cupy.awaited)


@pytest.mark.pytorch
@pytest.mark.parametrize("backend", ["pytorch"])
def test_bfloat16_is_refused_where_it_is_only_emulated(here, monkeypatch):
    import torch

    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation
    )
    model = toys.layers("pytorch", "linear")
    with pytest.raises(xb.XBackendError, match="has no bfloat16"):
        toys.updater(xb.World("pytorch", (here,)), made=model, precision="bfloat16")


def test_check_split_and_predict(backend, here, simulated):
    if simulated:
        pytest.skip("they draw on the device, which the simulator does not")
    model, options = xb.to_device(hybrid.model(backend), here), {"collate": hybrid.collate}
    result = xb.check_split(model, hybrid.loss_fn, DATA, counts=hybrid.counts, **options)
    assert (result.cause, result.layer) == ("batch statistics", "inner")
    outputs = xb.predict(model, lambda m, batch: m.first(batch["x"][:, 0]), [DATA], **options)
    state = toys.state(model)
    expected = hybrid.collate(DATA)["x"][:, 0] @ state["first.weight"].T + state["first.bias"]
    np.testing.assert_allclose(outputs, expected, rtol=1e-9)


def test_shares_give_the_same_bits_on_any_gpus(backend, gpus):
    def train(devices):
        updater = deep.updater(xb.World(backend, tuple(devices)), 2, "sgd", shares=3)
        return list(updater.run([deep.BATCH] * 3)), toys.state(updater.model)

    steps, state = train(gpus[-1:])
    on_the_cpu = [step.grad_norm for step in train([xb.device("cpu")])[0]]
    assert [step.grad_norm for step in steps] == pytest.approx(on_the_cpu, rel=1e-3)
    if backend == "chainer":
        toys.assert_same(train(gpus)[1], state)
