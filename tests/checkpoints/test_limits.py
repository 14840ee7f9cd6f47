"""Files that declare too much or make no sense, and the cost of large sound ones."""

import copy
import functools
import itertools
import operator
import pickle
import sys
import tracemalloc
import types
import zipfile

import numpy as np
import pytest
from builders.layers import container, inputs, linear, write
from hostile_files import (
    call,
    manifest_of,
    npy_member,
    opcodes,
    rewrite,
    safetensors_file,
    tensor,
    torch_file,
    with_manifest,
    zipped,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from processes import run_python

import xbackend as xb
from xbackend._checkpoints.formats import limits
from xbackend._tools.inspection import describe
from xbackend.errors import CheckpointError, StateError

KEY = opcodes("key")
capped = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")


def outcomes_under_a_cap(paths, megabytes):
    """Inspect each file in a process with that much memory to spare, and 20 s of CPU time."""
    code = f"""
        import resource, psutil
        from xbackend._tools.inspection import describe
        room = psutil.Process().memory_info().vms + {megabytes} * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for path in {list(map(str, paths))}:
            try:
                print(describe(path)[:6])
            except Exception as error:
                print(isinstance(error, MemoryError), type(error).__name__, error)
        """
    return run_python(code, OMP_NUM_THREADS="1").stdout.splitlines()


def lists_that_double_after_they_are_shared(count):
    made = b"".join(b"]q%c0" % n for n in range(count + 1))
    return made + b"".join(b"h%c(h%ch%ce0" % (n, n + 1, n + 1) for n in range(count)) + b"h\0"


@capped
def test_small_files_that_declare_too_much_are_refused_under_a_cap(tmp_path):
    snapshot = {"updater/model:main/b.npy": npy_member((3,), size=12)}
    cases = [
        (torch_file(b")" + pickle.TUPLE1 * 300_000, b"N"), "nested more than 100 deep"),
        (torch_file(KEY, b"]" * 5000 + pickle.APPEND * 4999), "nested more than 100 deep"),
        (torch_file(KEY, b"]2a"), "nested more than 100 deep"),
        (torch_file(b")" + (pickle.DUP + pickle.TUPLE2) * 60, b"N"), "5,000,000 objects"),
        (torch_file(KEY, lists_that_double_after_they_are_shared(60)), "5,000,000 objects"),
        (torch_file(KEY, pickle.BYTEARRAY8 + (2**40).to_bytes(8, "little")), "ends early"),
        (torch_file(b"N0" * 10**6), "compressed over 50-fold"),
        (torch_file(KEY, tensor((30_000, 30_000), (0, 0))), "far larger than the data"),
        (torch_file(KEY, tensor((2**30, 2**30), (0, 0))), "1,099,511,627,776 elements"),
        (torch_file(KEY, tensor((7,), (1,))), "outside its storage"),
        (torch_file(opcodes("a." * 100_000), tensor((), ())), "name of more than 1000"),
        (safetensors_file([0, 2**62]), "1,099,511,627,776 elements"),
        (safetensors_file([1] * 100, size=4), "more than 32 axes"),
        (zipped({"a/W.npy": npy_member((2**17, 2**17))}), "is truncated"),
        (zipped({"a/W.npy": npy_member((10**9,), "<U0")}), "5,000,000 objects"),
        (zipped({"a/W.npy": npy_member((10**9, 0), "<U1")}), "5,000,000 objects"),
        (zipped({"a/W.npy": npy_member(())}, zipfile.ZIP_BZIP2), "other than deflate"),
        (zipped({**snapshot, "iteration.npy": npy_member((2,), size=8)}), "not one whole number"),
        (b'{"weight_map":' + b"[" * 100_000, "corrupt"),
    ]
    for number, (content, _) in enumerate(cases):
        (tmp_path / str(number)).write_bytes(content)
    outcomes = outcomes_under_a_cap([tmp_path / str(n) for n in range(len(cases))], 200)
    for outcome, (_, words) in zip(outcomes, cases, strict=True):
        assert outcome.startswith("False CheckpointError") and words in outcome, outcome


@pytest.mark.parametrize(
    ("content", "limit", "words"),
    [
        (torch_file(b"N0" * 600), "OBJECTS", "more than 1,000 objects"),
        (safetensors_file([0], name="w" * 990), "INDEX_BYTES", "index of more than 1,000"),
    ],
    ids=["objects", "index"],
)
def test_the_limits_that_only_large_files_reach(content, limit, words, path, monkeypatch):
    path.write_bytes(content)
    assert "float32" in describe(path)
    monkeypatch.setattr(limits, limit, 1000)
    with pytest.raises(CheckpointError, match=words):
        describe(path)


@pytest.mark.parametrize("opcode", [b"(", b"]", b"\x8f", b"N\x85", b"\x8c\x02ab", b"I999\n"])
def test_a_long_stream_is_refused_before_any_object_is_made(opcode, path, monkeypatch):
    monkeypatch.setattr(limits, "OBJECTS", 50_000)
    path.write_bytes(torch_file(stream := opcode * 50_000))
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match="more than 50,000 objects"):
            describe(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(stream) + 500_000
    finally:
        tracemalloc.stop()


def test_save_writes_nothing_that_load_would_refuse(backend, path):
    model, extra = linear(backend), 0
    for _ in range(limits.DEPTH):
        extra = (extra,)
    xb.save(path, model, extra=extra)
    assert xb.load(path, model).extra == extra
    with pytest.raises(CheckpointError, match="nested at most 100 deep"):
        xb.save(path, model, extra=[extra])


@capped
def test_too_little_memory_is_not_called_corruption(backend, tmp_path):
    model = linear(backend, None, 2500)
    # Chainer compresses its files, which takes long for random weights.
    xb.set_state(model, {"W": np.eye(2500, dtype=np.float32), "b": np.zeros(2500)})
    for writer in ("xbackend", "framework"):
        write(tmp_path / writer, model, writer)
    outcomes = outcomes_under_a_cap(tmp_path.iterdir(), 15)
    assert [each.split()[0] for each in outcomes] == ["True", "True"], outcomes


def test_names_and_shapes_are_checked_before_any_data_is_read(backend, path):
    xb.save(path, container(backend, a=linear(backend), b=linear(backend)))
    path.write_bytes(path.read_bytes()[:-96] + bytes(96))
    for other, words in [({"b": linear(backend, 4)}, r"\(3, 4\) in the"), ({}, "not in the model")]:
        with pytest.raises(StateError, match=words):
            xb.load(path, container(backend, a=linear(backend), **other))


def lines_run(function, *args):
    """A measure of work that, unlike time, is the same in every run."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.chainer
@pytest.mark.pytorch
@pytest.mark.parametrize("nested", [False, True])
def test_the_work_for_a_list_in_an_npz_is_linear(nested, path):
    import chainer
    from torch import nn

    def work(count):
        if nested:
            source = [chainer.Sequential(*map(linear, ["chainer"] * 3)) for _ in range(count)]
            target = [nn.Sequential(*map(linear, ["pytorch"] * 3)) for _ in range(count)]
        else:
            source = [chainer.links.StatelessLSTM(1, 1) for _ in range(count)]
            target = [nn.LSTMCell(1, 1) for _ in range(count)]
        write(path, chainer.ChainList(*source), "framework")
        return lines_run(refusal, nn.ModuleList(target))

    def refusal(model):
        with pytest.raises(StateError, match="several orders"):
            xb.load(path, model)

    assert work(48) < 4.4 * work(12)


SIZES = st.sampled_from([0, 1, 2, 3, 6, -1, 2**31, 2**64])
SHAPES = st.lists(SIZES, max_size=3).map(tuple)
VALUES = st.recursive(
    st.none() | SIZES | st.sampled_from([1.5, "", "f4", "model", "bias", "$", "_metadata", "step"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("$a.", max_size=2), inner),
    max_leaves=4,
)
FUNCTIONS = [
    *("collections.OrderedDict", "numpy.dtype", "numpy.core.multiarray.scalar", "os.getpid"),
    *("numpy.core.multiarray._reconstruct", "torch._utils._rebuild_tensor_v2", "_codecs.encode"),
]
PUSHES = st.recursive(
    VALUES.map(opcodes) | st.builds(tensor, SHAPES, SHAPES, SIZES) | st.just(tensor((2,), (3,))),
    lambda inner: (
        st.builds(lambda f, args: call(f, *args), st.sampled_from(FUNCTIONS), st.lists(inner))
        | st.tuples(inner, inner, st.sampled_from([b"\x86", b"b", b"a", b"R", b"0"])).map(b"".join)
        | st.tuples(st.just(b"}"), inner, inner, st.just(pickle.SETITEM)).map(b"".join)
        | st.tuples(inner, st.sampled_from([b"2\x86", b"\x85", b"Q", b"q\0"])).map(b"".join)
    ),
    max_leaves=5,
)
FILES = st.one_of(
    st.builds(torch_file, VALUES.map(opcodes), PUSHES),
    st.builds(torch_file, st.sampled_from(["weight", "model", "step"]).map(opcodes), PUSHES),
    st.builds(safetensors_file, SHAPES | VALUES, st.sampled_from(["F32", "BF16", "F8_E5M2", "x"])),
    st.builds(npy_member, SHAPES, st.sampled_from(["<f4", ">i8", "<U1", "O", "V4", "<M8[s]"]))
    .map(lambda header: header + bytes(12))
    .map(lambda member: zipped({"/b.npy": member})),
)
fuzzing = settings(max_examples=150, suppress_health_check=list(HealthCheck))


def loads_or_is_refused(path, subject, **options):
    before = xb.get_state(model := getattr(subject, "model", subject))
    try:
        describe(path)
        xb.load(path, subject, strict=False, **options)
    except (CheckpointError, StateError):
        np.testing.assert_equal(xb.get_state(model), before)


@fuzzing
@given(FILES)
def test_any_structure_loads_or_is_refused(backend, path, content):
    rewrite(path, content)
    loads_or_is_refused(path, linear(backend))


@pytest.mark.filterwarnings("ignore::xbackend.errors.SettingsWarning")
@fuzzing
@given(st.data())
def test_any_manifest_with_a_right_checksum_loads_or_is_refused(backend, path, data):
    if not (sound := path.with_name("sound")).exists():
        xb.save(sound, linear(backend), extra=(1,))
    manifest = manifest_of(sound)
    model = manifest["model"]
    part = data.draw(st.sampled_from([manifest, model, model["layers"], model["layers"][""]]))
    part[data.draw(st.sampled_from([*part, "bases", "hooks"]))] = data.draw(VALUES)
    rewrite(path, with_manifest(sound, manifest))
    loads_or_is_refused(path, linear(backend))


def places(node):
    """The keys that lead to each value in a manifest's `node`."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield (key,)
        if isinstance(node[key], dict | list):
            yield from ((key, *inner) for inner in places(node[key]))


@pytest.mark.filterwarnings("ignore::xbackend.errors.SettingsWarning")
def test_a_forged_run_resumes_or_is_refused(backend, path):
    def start():
        optimizer = xb.make_optimizer(model := linear(backend), "adam", lr=0.1)
        return xb.Updater(model, optimizer, lambda m, x: m(x)[0, 0], collate=np.stack, ema=0.5)

    (updater := start()).update(list(inputs(2, 3)))
    state = {"own": types.SimpleNamespace(state_dict=dict, load_state_dict=repr)}
    xb.save(sound := path.with_name("sound"), updater, state=state)
    manifest, updater = manifest_of(sound), start()
    wrong = itertools.cycle([None, "x", [[]], {"x": 1}, -1, "absent", []])
    for *parents, last in places({key: manifest[key] for key in ("updater", "state")}):
        forged = copy.deepcopy(manifest)
        parent = functools.reduce(operator.getitem, parents, forged)
        parent[last] = next(wrong)
        if parent[last] == "absent":
            del parent[last]
        rewrite(path, with_manifest(sound, forged))
        loads_or_is_refused(path, updater, state=state)
