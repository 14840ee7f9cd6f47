"""The example, as a user runs it."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import pytest
import synthetic
from corpus import Utterance, read_folders
from processes import environment
from recogniser import Alphabet, collate, collate_augmented, loss_fn, make_model, transcribe
from safetensors.numpy import load_file

import xbackend as xb

TRAIN = Path(synthetic.__file__).with_name("train.py")


def command(out, backend, devices, *flags):
    return [sys.executable, TRAIN, "--backend", backend, "--devices", devices, "--out", out, *flags]


def train(*arguments):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    return done.stdout


def history(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def test_it_learns_across_a_sigterm_and_a_change_of_devices(backend, tmp_path):
    arguments = tmp_path, backend, "cpu,cpu", "--epochs", "14", "--workers", "1"
    with subprocess.Popen(
        command(*arguments), stdout=subprocess.PIPE, text=True, env=environment()
    ) as first:
        while not (tmp_path / "log.jsonl").exists() and first.poll() is None:
            time.sleep(0.02)
        first.terminate()
        assert "Go on with --resume" in first.stdout.read()
    assert first.returncode == 0
    assert len(history(tmp_path)) < 14

    again = subprocess.run(command(*arguments), capture_output=True, text=True)
    assert again.returncode == 2 and "--resume, --overwrite" in again.stderr

    printed = train(tmp_path, backend, "cpu", "--epochs", "14", "--resume")
    records = history(tmp_path)
    assert [(each["epoch"], each["step"]) for each in records] == [
        (n, 15 * n) for n in range(1, 15)
    ]
    assert records[-1]["wer_percent"] < 10
    assert f"WER {records[-1]['wer_percent']:.2f}% on 30 utterances, synthetic data" in printed
    lines = [line.partition(" ") for line in (tmp_path / "hyp.txt").read_text().splitlines()]
    assert [name for name, _, _ in lines] == [f"synthetic-test{index:03d}" for index in range(30)]
    (test,), _ = read_folders(synthetic.write_folder(tmp_path / "test", 30, seed=1))
    wer = jiwer.wer([each.text for each in test], [text for _, _, text in lines])
    assert records[-1]["wer_percent"] == pytest.approx(100 * wer)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_weights_are_the_same_bits_on_one_device_and_two(backend, tmp_path):
    states = []
    for devices in ("cpu", "cpu,cpu"):
        train(tmp_path / devices, backend, devices, "--epochs", "1")
        states.append(load_file(tmp_path / devices / "checkpoint.safetensors"))
    np.testing.assert_equal(*states)


def make_updater(backend, utterances, kind="ctc"):
    alphabet = Alphabet(each.text for each in utterances)
    model = make_model(backend, alphabet, 1, kind=kind)
    batches = xb.Batches(utterances, batch_size=4)
    updater = xb.Updater(
        model,
        xb.make_optimizer(model, "sgd", lr=0.02),
        partial(loss_fn, alphabet),
        collate=partial(collate_augmented, alphabet, 1, batches),
        clip_norm=5,
    )
    return updater, batches


def test_workers_change_no_loss_in_any_epoch(backend, tmp_path):
    (utterances,), _ = read_folders(synthetic.write_folder(tmp_path / "data", 8, seed=0))

    def losses(workers):
        updater, batches = make_updater(backend, utterances)
        return [step.loss for _ in range(2) for step in updater.run(batches, workers=workers)]

    assert losses(2) == losses(0)


def test_the_wer_is_a_count_of_errors_over_a_count_of_words():
    alphabet = Alphabet(["abcde "])
    texts, heard = ["a b c", "d e", "a"], ["a c", "d a", "a b c"]
    labels, lengths = xb.pad([alphabet.encode(text) for text in heard])
    batch = collate(alphabet, [Utterance("", text, np.zeros((1, 1))) for text in texts])

    def model(x, x_len):
        return np.eye(7)[labels.repeat(2, axis=1)], 2 * lengths

    assert transcribe(alphabet, model, batch) == heard
    assert loss_fn(alphabet, model, batch).stats["wer"] == xb.Ratio(1 + 1 + 2, 6)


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
@pytest.mark.parametrize("kind", ["ctc", "transducer"])
def test_both_backends_give_the_same_loss_at_each_of_twenty_sgd_steps(kind, tmp_path):
    (utterances,), _ = read_folders(synthetic.write_folder(tmp_path / "data", 80, seed=0))

    def losses(world):
        updater, batches = make_updater(world.backend, utterances, kind)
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


@pytest.mark.pytorch
@pytest.mark.chainer
def test_a_transducer_learns_and_its_checkpoint_decodes_on_the_other_backend(tmp_path):
    arguments = tmp_path, "pytorch", "cpu", "--epochs", "16", "--shares", "1"
    train(*arguments, "--model", "transducer")
    assert history(tmp_path)[-1]["wer_percent"] < 10

    decode = [sys.executable, TRAIN.with_name("decode.py"), tmp_path / "checkpoint.safetensors"]
    decode += [synthetic.write_folder(tmp_path / "test", 10, seed=5), "--backend", "chainer"]
    decode += ["--devices", "cpu,cpu", "--out", tmp_path]
    done = subprocess.run(decode, capture_output=True, text=True, env=environment())
    assert float(done.stdout.partition("WER ")[2].partition("%")[0]) < 10, done.stderr

    wrong = subprocess.run(command(*arguments, "--resume"), capture_output=True, text=True)
    assert wrong.returncode == 1 and "Pass --model transducer" in wrong.stderr
