"""The example, as a user runs it."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import synthetic
from corpus import read_folders
from recogniser import Alphabet, Recogniser, make_model

import xbackend as xb

TRAIN = Path(synthetic.__file__).with_name("train.py")


def command(out, backend, devices, *flags):
    return [sys.executable, TRAIN, "--backend", backend, "--devices", devices, "--out", out, *flags]


def train(*arguments):
    done = subprocess.run(command(*arguments), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def history(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def test_it_learns_the_synthetic_corpus_on_two_devices_across_a_sigterm(backend, tmp_path):
    arguments = tmp_path, backend, "cpu,cpu", "--epochs", "14"
    with subprocess.Popen(command(*arguments), stdout=subprocess.PIPE, text=True) as first:
        while not (tmp_path / "log.jsonl").exists() and first.poll() is None:
            time.sleep(0.02)
        first.terminate()
        assert "Go on with --resume" in first.stdout.read()
    assert first.returncode == 0
    assert len(history(tmp_path)) < 14

    printed = train(*arguments, "--resume")
    records = history(tmp_path)
    assert [(each["epoch"], each["step"]) for each in records] == [
        (n, 15 * n) for n in range(1, 15)
    ]
    assert records[-1]["wer_percent"] < 10
    assert f"WER {records[-1]['wer_percent']:.2f}% on 30 utterances, synthetic data" in printed
    names = [line.split()[0] for line in (tmp_path / "hyp.txt").read_text().splitlines()]
    assert names == [f"synthetic-test{index:03d}" for index in range(30)]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_faulty_corpus_is_one_line_and_no_training(backend, tmp_path):
    folder = synthetic.write_folder(tmp_path / "data", 2, seed=0)
    (folder / "synthetic-data001.wav").unlink()
    flags = "--train", folder, "--test", folder
    done = subprocess.run(
        command(tmp_path / "out", backend, "cpu", *flags), capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: {folder}/wav.scp:2: there is no recording")
    assert not (tmp_path / "out").exists()


@pytest.mark.pytorch
@pytest.mark.chainer
def test_both_backends_give_the_same_loss_at_each_of_twenty_sgd_steps(tmp_path):
    (utterances,), _ = read_folders(synthetic.write_folder(tmp_path / "data", 80, seed=0))
    alphabet = Alphabet(each.text for each in utterances)

    def losses(world):
        model, recogniser = make_model(world.backend, alphabet, 1), Recogniser(alphabet, 1, int)
        optimizer = xb.make_optimizer(model, "sgd", lr=0.02)
        updater = xb.Updater(
            model, optimizer, recogniser.loss_fn, collate=recogniser.collate, clip_norm=5
        )
        batches = xb.Batches([(each, True) for each in utterances], batch_size=4)
        return [step.loss for step in updater.run(batches)]

    expected = xb.launch(losses, backend="pytorch", devices="cpu")
    assert len(expected) == 20 and expected[-1] < expected[0] / 2
    for devices in ("cpu", "cpu,cpu"):
        np.testing.assert_allclose(
            xb.launch(losses, backend="chainer", devices=devices), expected, 1e-4
        )


@pytest.mark.pytorch
@pytest.mark.chainer
def test_a_run_resumes_on_the_other_backend(tmp_path):
    train(tmp_path / "whole", "chainer", "cpu", "--epochs", "2")
    train(tmp_path / "split", "chainer", "cpu,cpu", "--epochs", "2", "--stop-after", "1")
    train(tmp_path / "split", "pytorch", "cpu", "--epochs", "2", "--resume")
    whole, split = history(tmp_path / "whole"), history(tmp_path / "split")
    assert [each["step"] for each in split] == [15, 30]
    assert split[1]["train_loss"] == pytest.approx(whole[1]["train_loss"], rel=0.02)
