"""examples/espnet, and ESPnet's own programs under `xbackend run`, as a user runs them."""

import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import synthetic
from processes import LOOPBACK, TESTS, environment

import xbackend as xb

pytestmark = pytest.mark.timeout(900)

RECIPE = Path(__file__).resolve().parents[2] / "examples" / "espnet"
ENVIRONMENT = environment(**LOOPBACK, OMP_NUM_THREADS="1")
RNN = (
    "--etype blstmp --elayers 1 --eunits 8 --eprojs 8 --subsample 4_1 --dunits 8 --adim 8 "
    "--atype location --aconv-chans 2 --aconv-filts 3 --eps 1e-3"
)
TRANSFORMER = (
    "--elayers 1 --eunits 8 --dlayers 1 --dunits 8 --adim 8 --aheads 2 --opt noam "
    "--transformer-warmup-steps 4 --transformer-lr 0.2"
)
TRANSDUCER = (
    "--etype blstmp --elayers 1 --eunits 8 --eprojs 8 --subsample 4_1 --dunits 8 --dec-embed-dim 8 "
    "--joint-dim 8 --criterion loss "
    "--model-module espnet.nets.pytorch_backend.e2e_asr_transducer:E2E"
)


def command(script, *flags):
    return [sys.executable, RECIPE / script, *map(str, flags)]


def run(script, *flags):
    return subprocess.run(command(script, *flags), capture_output=True, text=True, env=ENVIRONMENT)


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    train = synthetic.write_folder(folder / "train", 20, seed=0)
    test = synthetic.write_folder(folder / "test", 2, seed=1)
    done = run("prepare.py", train, test, "--out", folder / "dump", "--units", "word")
    assert done.returncode == 0, done.stderr
    return folder / "dump"


def arguments(dump, out, backend, flags):
    data = "--train-json", dump / "train.json", "--valid-json", dump / "valid.json"
    common = "--dict", dump / "dict.txt", "--outdir", out, "--backend", backend, "--batch-size", 6
    augment = "--preprocess-conf", RECIPE / "specaug.yaml"
    return "asr_train.py", *data, *common, *augment, *flags.split()


def asr_train(dump, out, backend, flags, *more):
    return run(*arguments(dump, out, backend, flags), *more)


def log_of(done, out):
    assert done.returncode == 0, done.stderr
    return json.loads((out / "log").read_text())


def scalars(folder, tag):
    """A TensorBoard file is a row of records: a length, a checksum, the event and a checksum."""
    from tensorboardX.proto.event_pb2 import Event

    (path,) = folder.iterdir()
    content, found = path.read_bytes(), {}
    while content:
        (size,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        for each in event.summary.value:
            if each.tag == tag:
                found[event.step] = each.simple_value
    return found


def espnets_model(backend, path):
    """As ESPnet's asr_recog.py loads it."""
    import espnet_e2e  # noqa: F401 - gives ESPnet its warp-ctc and numpy.int
    from espnet.asr import asr_utils
    from espnet.utils.dynamic_import import dynamic_import

    *dims, args = asr_utils.get_model_conf(str(path))
    model = dynamic_import(args.model_module)(*dims, args)
    xb.pick(backend, chainer=asr_utils.chainer_load, pytorch=asr_utils.torch_load)(str(path), model)
    return model


def weights_in(backend, snapshot):
    model = espnets_model(backend, snapshot.with_name("model.loss.best"))
    xb.load(snapshot, model)
    return xb.get_state(model)


def test_two_replicas_learn_and_resume_bit_for_bit(backend, dump, tmp_path):
    flags = f"{RNN} --devices cpu,cpu --n-iter-processes 1 --epochs 3 --criterion loss"
    done = asr_train(dump, tmp_path, backend, flags, "--tensorboard-dir", tmp_path / "board")
    log = log_of(done, tmp_path)
    losses = [each["validation/main/loss"] for each in log]
    assert len(losses) == 3 and losses[2] < losses[0]
    expected = dict(zip((3, 6, 9), losses, strict=True))
    assert scalars(tmp_path / "board", "validation/main/loss") == pytest.approx(expected)
    best = xb.get_state(espnets_model(backend, tmp_path / "model.loss.best"))
    np.testing.assert_equal(
        best, weights_in(backend, tmp_path / f"snapshot.ep.{np.argmin(losses) + 1}")
    )

    scored = run("score.py", tmp_path / "model.loss.best", dump / "test.json")
    assert re.fullmatch(r"WER [\d.]+% on 2 utterances\n", scored.stdout), scored.stderr

    unbroken = weights_in(backend, tmp_path / "snapshot.ep.3")
    (tmp_path / "snapshot.ep.3").unlink()
    done = asr_train(dump, tmp_path, backend, flags, "--resume", tmp_path / "snapshot.ep.1")
    assert re.findall(r"epoch (\d)", done.stdout) == ["2", "3"]
    assert log_of(done, tmp_path) == log
    np.testing.assert_equal(weights_in(backend, tmp_path / "snapshot.ep.3"), unbroken)


@pytest.mark.chainer
def test_sigterm_leaves_a_snapshot_that_resumes_bit_for_bit(dump, tmp_path):
    flags = f"{RNN} --ngpu 0 --n-iter-processes 1 --patience 0 --report-interval-iters 1"
    split, whole = tmp_path / "split", tmp_path / "whole"
    endless = command(*arguments(dump, split, "chainer", flags), "--epochs", 999)
    with subprocess.Popen(endless, stdout=subprocess.PIPE, env=ENVIRONMENT) as first:
        first.stdout.readline()
        first.terminate()
        first.stdout.read()
    assert first.returncode == 0
    (snapshot,) = split.glob("snapshot.iter.*")
    flags += f" --epochs {int(snapshot.suffix[1:]) // 3 + 1}"
    resumed = log_of(asr_train(dump, split, "chainer", flags, "--resume", snapshot), split)
    assert resumed == log_of(asr_train(dump, whole, "chainer", flags), whole)


def test_worse_epochs_restore_the_best_decay_eps_and_stop_early(backend, dump, tmp_path):
    # Training never says <unk>, so a validation set of nothing else gets worse and worse.
    valid = json.loads((dump / "valid.json").read_text())
    for each in valid["utts"].values():
        each["output"][0]["tokenid"] = "1 1 1 1 1 1"
    (tmp_path / "valid.json").write_text(json.dumps(valid))
    flags = (
        f"{RNN} --ngpu 0 --mtlalpha 0 --epochs 9 --criterion loss --eps-decay 0.5 --patience 2 "
        "--early-stop-criterion validation/main/loss"
    )
    done = asr_train(dump, tmp_path, backend, flags, "--valid-json", tmp_path / "valid.json")
    assert [each["eps"] for each in log_of(done, tmp_path)] == [1e-3, 5e-4, 2.5e-4]
    assert "Stopping early" in done.stderr
    first, last = (weights_in(backend, tmp_path / f"snapshot.ep.{epoch}") for epoch in (1, 3))
    np.testing.assert_equal(last, first)


def test_the_transformer_follows_noams_schedule(backend, dump, tmp_path):
    from espnet.nets.pytorch_backend.transformer.optimizer import NoamOpt

    module = f"espnet.nets.{backend}_backend.e2e_asr_transformer:E2E"
    flags = f"{TRANSFORMER} --model-module {module} --ngpu 0 --epochs 2 --report-interval-iters 1"
    done = asr_train(dump, tmp_path, backend, flags, "--tensorboard-dir", tmp_path / "board")
    first, last = log_of(done, tmp_path)
    assert last["validation/main/loss"] < first["validation/main/loss"]
    expected = {step: NoamOpt(8, 0.2, 4, None).rate(step) for step in range(1, 7)}
    assert scalars(tmp_path / "board", "lr") == pytest.approx(expected)


@pytest.mark.parametrize("units", ["word", "char"])
def test_labels_spell_the_transcripts_again(units, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RECIPE)
    from prepare import prepare
    from score import as_text

    folder = synthetic.write_folder(tmp_path / "data", 11, seed=0)
    prepare(folder, folder, tmp_path, units)
    tokens = [line.split()[0] for line in (tmp_path / "dict.txt").read_text().splitlines()]
    train, valid, test = (
        json.loads((tmp_path / f"{name}.json").read_text())["utts"]
        for name in ("train", "valid", "test")
    )
    assert len(valid) == 2 and sorted([*train, *valid]) == sorted(test)
    for (target,) in (each["output"] for each in test.values()):
        labels = [int(label) for label in target["tokenid"].split()]
        assert as_text(labels, ["<blank>", *tokens]) == target["text"]
        assert target["shape"] == [len(labels), len(tokens) + 2]


@pytest.mark.chainer
def test_a_flag_that_would_be_ignored_is_refused(dump, tmp_path):
    done = asr_train(dump, tmp_path / "out", "chainer", f"{RNN} --ngpu 0 --sortagrad 1")
    assert done.returncode == 1
    assert done.stderr.endswith("error: this script has no --sortagrad. Leave it out.\n")
    assert not (tmp_path / "out").exists()


@pytest.mark.pytorch
def test_espnets_transducer_learns_on_two_ranks(dump, tmp_path):
    # On the command line, ESPnet's transducer would read --opt as short for another flag.
    (tmp_path / "noam.yaml").write_text("opt: noam")
    noam = f"--config {tmp_path}/noam.yaml --noam-adim 8 --noam-lr 0.2 --optimizer-warmup-steps 4"
    done = asr_train(dump, tmp_path, "pytorch", f"{TRANSDUCER} {noam} --devices cpu,cpu --epochs 3")
    first, _, last = (each["validation/main/loss"] for each in log_of(done, tmp_path))
    assert last < first / 2


def test_a_frozen_encoder_keeps_the_weights_that_it_was_given(backend, dump, tmp_path):
    flags, source, out = f"{RNN} --ngpu 0 --epochs 1", tmp_path / "source", tmp_path / "out"
    log_of(asr_train(dump, source, backend, flags), source)
    flags += " --seed 2 --freeze-mods enc.enc,dec.emb --dec-init-mods dec. --save-interval-iters 2"
    best = source / "model.loss.best"
    log_of(asr_train(dump, out, backend, flags, "--enc-init", best, "--dec-init", best), out)
    before, after = (
        weights_in(backend, source / "snapshot.ep.1"),
        weights_in(backend, out / "snapshot.iter.2"),
    )
    kept = {name for name in before if np.array_equal(before[name], after[name])}
    assert kept == {name for name in before if name.startswith(("enc.enc.", "dec.embed."))} != set()


@pytest.mark.pytorch
def test_apexs_level_is_autocast(dump, tmp_path):
    module = "espnet.nets.pytorch_backend.e2e_asr_transformer:E2E"
    flags = f"{TRANSFORMER} --model-module {module} --devices cpu --epochs 1"
    flags += " --transformer-lr 1e-9 --train-dtype"
    full, half = (
        log_of(asr_train(dump, tmp_path / x, "pytorch", flags, x), tmp_path / x)[0]
        for x in ("O0", "O1")
    )
    assert full != half and half["validation/main/loss"] == pytest.approx(
        full["validation/main/loss"], rel=0.01
    )


def espnet(program, *flags):
    line = [sys.executable, "-m", "xbackend", "run", "-m", f"espnet.bin.{program}", "--ngpu", "0"]
    line += map(str, flags)
    # In the checkout's root, `-m` would import the unbuilt source.
    done = subprocess.run(line, capture_output=True, text=True, cwd=TESTS, env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("xbackend: ESPnet 0.10.6 runs with") == 1


@pytest.mark.parametrize("kind", ["rnn", "transformer", "builtin ctc", "transducer"])
def test_espnets_own_programs_train_resume_and_recognise(backend, kind, dump, tmp_path):
    if (kind, backend) in [("transducer", "chainer"), ("builtin ctc", "pytorch")]:
        pytest.skip("ESPnet has no such model")
    module = f"--model-module espnet.nets.{backend}_backend.e2e_asr_transformer:E2E"
    flags = {
        "rnn": RNN,
        "transformer": f"{TRANSFORMER} {module}",
        "builtin ctc": f"{TRANSFORMER} {module} --ctc_type builtin",
        "transducer": f"{TRANSDUCER} --eps 1e-3",
    }[kind]
    _, *given = arguments(dump, tmp_path, backend, f"{flags} --report-interval-iters 3")
    espnet("asr_train", *given, "--epochs", 1)
    espnet("asr_train", *given, "--epochs", 3, "--resume", tmp_path / "snapshot.ep.1")
    log = json.loads((tmp_path / "log").read_text())
    assert log[-1]["epoch"] == 3 and log[-1]["iteration"] == 9
    assert log[-1]["main/loss"] < log[0]["main/loss"]

    files = "--recog-json", dump / "test.json", "--model", tmp_path / "model.loss.best"
    search = ["--beam-size", "2", "--ctc-weight", "0.3"] + ["--batchsize", 0] * (kind != "rnn")
    espnet("asr_recog", "--backend", backend, *files, *search, "--result-label", tmp_path / "found")
    found = json.loads((tmp_path / "found").read_text())["utts"]
    assert len(found) == 2 and all(each["output"][0]["score"] < 0 for each in found.values())


def test_every_remedy_finds_its_text():
    import espnet

    from xbackend.dropin._espnet_remedies import EDITS

    for module, edits in EDITS.items():
        path = Path(espnet.__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
        assert [old for old, _ in edits if old not in path.read_text()] == [], module


@pytest.mark.pytorch
def test_safe_loading_stays_on_beside_espnet(tmp_path):
    (tmp_path / "program.py").write_text(
        "import argparse, espnet.asr.asr_utils, torch\n"
        "torch.save(argparse.Namespace(), 'file'); torch.load('file')"
    )
    line = [sys.executable, "-m", "xbackend", "run", "program.py"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, env=ENVIRONMENT)
    assert done.returncode == 1 and "Weights only load failed" in done.stderr


@pytest.mark.chainer
@pytest.mark.filterwarnings("ignore::xbackend.errors.SettingsWarning")
def test_an_updater_takes_over_from_espnets_own(dump, tmp_path):
    _, *given = arguments(dump, tmp_path, "chainer", RNN)
    espnet("asr_train", *given, "--epochs", 1)
    model = espnets_model("chainer", tmp_path / "model.loss.best")
    updater = xb.Updater(model, xb.make_optimizer(model, "adadelta", lr=1), lambda *_: None)
    xb.load(tmp_path / "snapshot.ep.1", updater)
    with np.load(tmp_path / "snapshot.ep.1") as file:
        expected = file["updater/optimizer:main/ctc/ctc_lo/W/msdx"]
    assert updater.step == 3 and expected.any()
    np.testing.assert_array_equal(model.ctc.ctc_lo.W.update_rule.state["acc_delta"], expected)
