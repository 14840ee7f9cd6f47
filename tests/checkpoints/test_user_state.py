"""`state=` and arrays in `extra`, in one process and over real ranks."""

import collections
import random
import warnings

import numpy as np
import pytest
from builders.layers import assert_same_state, linear
from safetensors.numpy import load_file
from training_runs import make_job, train

import xbackend as xb
from xbackend._tools.inspection import describe
from xbackend.errors import CheckpointError, SettingsWarning, StateError, UnsupportedTypeError


class Box:
    """Takes a state into the dict that it gave out, and fails half way on a bad one."""

    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values.clear()
        self.values.update(values)
        if values.get("bad"):
            raise ValueError("a bad value")


def test_values_keep_their_types(backend, path):
    values = {
        "sets": [{"a", "b", (1, 2)}, frozenset([3])],
        "keys": {(1, "a"): b"\x00\xff", None: (), 2.5: [], frozenset([1]): 2**100},
        "order": collections.OrderedDict(b=1, a=2),
    }
    xb.save(path, model := linear(backend), state={"box": Box(**values)})
    xb.load(path, model, state={"box": (box := Box())})
    assert box.values == values
    assert [type(each) for each in box.values["sets"]] == [set, frozenset]
    assert type(box.values["order"]) is collections.OrderedDict


def test_random_generators_go_on_as_they_would_have(backend, path):
    def make(seed):
        return random.Random(seed), np.random.RandomState(seed), np.random.default_rng(seed)

    python, old, new = saved = make(1)
    box = Box(python=python.getstate(), old=old.get_state(), new=new.bit_generator.state)
    xb.save(path, model := linear(backend), state={"rng": box})
    xb.load(path, model, state={"rng": (box := Box())})
    python, old, new = restored = make(2)
    python.setstate(box.values["python"])
    old.set_state(box.values["old"])
    new.bit_generator.state = box.values["new"]
    assert [each.random() for each in restored] == [each.random() for each in saved]


@pytest.mark.pytorch
def test_pytorch_objects_get_tensors_back_beside_a_model_of_either_backend(backend, path):
    import torch

    def make():
        optimizer = torch.optim.SGD(linear("pytorch").parameters())
        return {
            "observer": torch.ao.quantization.MinMaxObserver(eps=random.random()),
            "teacher": linear("pytorch").bfloat16(),
            "plateau": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer),
        }

    saved, fresh = make(), make()
    saved["plateau"].step(np.float32(2))
    xb.save(path, model := linear(backend), state=saved, extra=torch.ones(2).bfloat16())
    assert xb.load(path, model, state=fresh).extra.dtype == torch.bfloat16
    assert fresh["plateau"].state_dict() == saved["plateau"].state_dict()
    # An observer drops the saved eps unless the state dict still has its versions.
    for name in ("observer", "teacher"):
        states = fresh[name].state_dict(), saved[name].state_dict()
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_extra_takes_arrays_and_inspect_checks_them(backend, path):
    mean = np.arange(6, dtype=np.int8).reshape(2, 3).T
    xb.save(path, model := linear(backend), extra={"mean": mean}, state={"box": Box()})
    np.testing.assert_array_equal(xb.load(path, model).extra["mean"], mean, strict=True)
    assert 'extra: {"mean": "<int8 (3, 2)>"} state: box' in " ".join(describe(path).split())
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(CheckpointError, match="@extra/mean fails its checksum"):
        describe(path)


def test_mistakes_are_named(backend, path):
    updater, _ = make_job(backend)
    for state, words in [
        (Box(), "got a Box as state"),
        ({"box": {"epoch": 1}}, r"state\['box'\] is a dict, which lacks state_dict"),
        ({"box": Box(rng=[random.Random()])}, "state/box/rng/0 is a Random"),
    ]:
        with pytest.raises(UnsupportedTypeError, match=words):
            xb.save(path, updater, state=state)
    assert not path.exists()
    xb.save(path, updater, state={"box": Box()})
    with pytest.raises(StateError, match="no state 'loader'; it has box"):
        xb.load(path, updater, state={"loader": Box()})
    with pytest.warns(SettingsWarning, match="the file has box, which load did not get"):
        xb.load(path, updater)
    assert xb.load(path, updater.model).differences == []


def own_boxes(rank):
    return {"own": Box(at=np.full(1 + rank, rank)), "shared": Box(at=np.ones(2), ids={*"abcdef"})}


def save_and_resume(world, folder):
    updater, _ = make_job(world.backend, world=world)
    xb.save(folder / "two", updater, state=own_boxes(world.rank))
    fresh = {"own": Box(), "shared": Box(), "from one": Box()}
    xb.load(folder / "two", updater, state={name: fresh[name] for name in ("own", "shared")})
    xb.load(folder / "one", updater.model, state={"from one": fresh["from one"]})
    return {name: box.values["at"].tolist() for name, box in fresh.items()}


def test_each_rank_gets_its_own_state_and_equal_state_loads_on_any_number(ranks, tmp_path):
    model = make_job(ranks.backend)[0].model
    xb.save(tmp_path / "one", model, state={"from one": Box(at=np.array(7))})
    assert ranks(save_and_resume, tmp_path) == [
        {"own": own, "shared": [1, 1], "from one": 7} for own in ([0], [1, 1])
    ]
    assert sum(name.startswith("@state/shared") for name in load_file(tmp_path / "two")) == 1
    fresh = {"shared": Box(), "own": Box()}
    with pytest.raises(StateError, match=r"'own' differs among the 2 ranks.*this job has 1"):
        xb.load(tmp_path / "two", model, state=fresh)
    assert fresh["shared"].values == {}
    xb.load(tmp_path / "two", model, state={"shared": fresh["shared"]})
    assert fresh["shared"].values["ids"] == {*"abcdef"}


def failure_of(function, *args, **options):
    with pytest.raises((xb.XBackendError, SettingsWarning)) as caught:
        function(*args, **options)
    return str(caught.value)


def fail_on_one_rank(world, folder):
    path, last = folder / "file", world.rank == 1
    trained, batches = make_job(world.backend, world=world)
    train(trained, batches, 1)
    xb.save(path, trained, state={"a": Box(n=1), "b": Box(bad=last)})
    updater, _ = make_job(world.backend, 1, world=world)
    before, content = xb.get_state(updater.model), path.read_bytes()
    boxes = {"a": Box(n=0), "b": Box(n=0)}
    failures = [
        failure_of(xb.save, path, updater, state={"a": Box(n=object() if last else 1)}),
        failure_of(xb.save, path, updater, state={"b" if last else "a": Box()}),
        failure_of(xb.save, folder, updater, state=boxes),
        failure_of(xb.load, path, updater, state=boxes),
        failure_of(xb.load, folder / "absent" if last else path, updater, state=boxes),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error" if last else "ignore", SettingsWarning)
        failures.append(failure_of(xb.load, path, updater, state={"a": boxes["a"]}))
    assert [box.values for box in boxes.values()] == [{"n": 0}] * 2
    assert (updater.step, path.read_bytes()) == (0, content)
    assert_same_state(before, updater.model)
    return failures


def test_an_error_on_one_rank_is_one_on_all_and_changes_nothing(ranks, tmp_path):
    causes = ["state/a/n is a object", "but b on rank 1", "no regular file", "a bad value"]
    causes += ["There is no file", "load did not get"]
    for failures in ranks(fail_on_one_rank, tmp_path):
        assert [cause in text for cause, text in zip(causes, failures, strict=True)] == [True] * 6


def save_alone(world, path):
    if world.is_main:
        return failure_of(xb.save, path, linear(world.backend), state={"box": Box()})
    return failure_of(world.barrier)


def test_rank_0_alone_gets_an_error(ranks, path):
    for failure in ranks(save_alone, path):
        assert "rank 0: at save(state=...), which every rank must call" in failure
    assert not path.exists()
