"""Train a small CTC or transducer recogniser on Chainer or PyTorch, on any number of devices."""

import argparse
import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

# Set before NumPy loads. The layers are so small that more threads only slow them down.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import results
import synthetic
from corpus import CorpusError, Utterance, read_folders
from recogniser import (
    MODELS,
    ON_HOST,
    Alphabet,
    collate,
    collate_augmented,
    loss_fn,
    make_model,
    read_settings,
    transcribe,
)
from tqdm import tqdm

import xbackend as xb

CHECKPOINT = "checkpoint.safetensors"
PEAK_RATE = 4e-3
WARM_UP = 0.15
SHARES = 2  # A resumed run keeps its own.


def one_cycle(total_steps: int, step: int) -> float:
    done = min(step / total_steps, 1.0)
    if done < WARM_UP:
        return PEAK_RATE * done / WARM_UP
    return PEAK_RATE * (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2


def make_batches(
    utterances: list[Utterance], args: argparse.Namespace, shuffle: bool
) -> xb.Batches:
    return xb.Batches(
        utterances,
        batch_size=args.batch_size,
        length=[len(utterance.features) for utterance in utterances],
        shuffle=shuffle,
        seed=args.seed,
    )


def main(
    world: xb.World,
    args: argparse.Namespace,
    train: list[Utterance],
    test: list[Utterance],
    rate: int,
) -> float | None:
    """Return the WER in percent, or None after SIGTERM."""
    alphabet = Alphabet(utterance.text for utterance in train)
    batches, test_batches = make_batches(train, args, True), make_batches(test, args, False)
    model = make_model(world.backend, alphabet, args.seed, args.dropout, args.model)
    plain = partial(collate, alphabet)
    updater = xb.Updater(
        model,
        xb.make_optimizer(model, "adamw", lr=PEAK_RATE, weight_decay=0.05),
        partial(loss_fn, alphabet),
        world=world,
        collate=partial(collate_augmented, alphabet, args.seed, batches),
        clip_norm=5.0,
        schedule=partial(one_cycle, args.epochs * len(batches)),
        keep_on_host=ON_HOST,
        shares=args.shares or (None if args.resume else SHARES),
    )
    trained_on = {"characters": alphabet.characters, "sample_rate": rate}
    run: dict[str, Any] = {"data": trained_on, "history": [], "loss": 0.0, "weight": 0.0}
    if args.resume:
        read_settings(args.resume, world.backend, args.model)
        run = xb.load(args.resume, updater, batches=batches).extra or {}
        if run.get("data") != trained_on:
            raise CorpusError(
                f"{args.resume} was trained on {run.get('data')}, but this corpus has "
                f"{trained_on}. Pass the same --train."
            )

    def save() -> None:
        xb.save(args.out / CHECKPOINT, updater, batches=batches, extra=run | {"model": args.model})

    title = f"{world.backend} on {world.replicas} x {world.device.type}"
    last_epoch = min(args.epochs, args.stop_after or args.epochs)
    total = last_epoch * len(batches)
    with tqdm(desc=title, total=total, initial=updater.step, disable=not world.is_main) as bar:
        while len(run["history"]) < last_epoch:
            # A run that was stopped while it was scored has finished that epoch's steps.
            is_trained = batches.epoch > len(run["history"])
            for step in () if is_trained else updater.run(batches, workers=args.workers):
                bar.update()
                if not step.skipped:
                    run["loss"] += step.loss * step.weight
                    run["weight"] += step.weight
                if step.stop_requested:
                    save()
                    return None
            scored = updater.evaluate(test_batches, collate=plain)
            if scored.stop_requested:
                save()
                return None
            wer = 100 * scored.stats["wer"]
            record = {
                "epoch": batches.epoch,
                "step": updater.step,
                "train_loss": run["loss"] / run["weight"] if run["weight"] else None,
                "test_loss": results.finite(scored.loss),
                "wer_percent": results.finite(wer),
            }
            run.update(history=[*run["history"], record], loss=0.0, weight=0.0)
            save()
            bar.set_postfix(epoch=batches.epoch, loss=record["train_loss"], wer=f"{wer:.1f}%")
            if world.is_main:
                results.write_log(args.out / "log.jsonl", run["history"])
    try:
        texts = xb.predict(
            model, partial(transcribe, alphabet), test_batches, collate=plain, keep_on_host=ON_HOST
        )
    except xb.errors.TrainingError:
        if updater.evaluate([]).stop_requested:
            return None
        raise
    scored = updater.evaluate(test_batches, collate=plain)
    if scored.stop_requested:
        return None
    wer = 100 * scored.stats["wer"]
    if world.is_main:
        hypotheses = {each.name: text for each, text in zip(test, texts, strict=True)}
        results.write_hypotheses(args.out / "hyp.txt", hypotheses)
        results.write_log(args.out / "log.jsonl", run["history"])
        data = "" if args.train else ", synthetic data"
        results.draw_curve(args.out / "curve.png", run["history"], title + data)
        print(f"WER {wer:.2f}% on {len(test)} utterances{data}. Results are in {args.out}")
    return wer


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = xb.add_arguments(argparse.ArgumentParser(description=__doc__))
    add = parser.add_argument
    add("--model", choices=MODELS, default="ctc", help="default: %(default)s")
    add("--train", type=Path, metavar="DIR", help="Kaldi data folder (default: synthetic tones)")
    add("--test", type=Path, metavar="DIR", help="Kaldi data folder to score")
    add("--out", type=Path, metavar="DIR", default=Path("exp"), help="default: %(default)s")
    add("--epochs", type=positive, default=30, help="default: %(default)s")
    add("--stop-after", type=positive, metavar="EPOCH", help="stop early, on the full schedule")
    add("--batch-size", type=positive, default=8, help="over all devices (default: %(default)s)")
    add("--workers", type=int, default=0, help="processes that augment, for each rank (default: 0)")
    add("--dropout", type=float, default=0.1, help="default: %(default)s")
    add("--seed", type=int, default=1)
    add(
        "--resume",
        nargs="?",
        const=True,
        metavar="FILE",
        help=f"go on from FILE (default: OUT/{CHECKPOINT}), on any backend and devices",
    )
    add("--overwrite", action="store_true", help="start afresh where OUT has a checkpoint")
    args = parser.parse_args()
    if (args.train is None) != (args.test is None):
        parser.error("pass both --train and --test, or neither for synthetic data")
    if args.resume is True:
        args.resume = args.out / CHECKPOINT
    if args.resume and not Path(args.resume).is_file():
        parser.error(f"there is no checkpoint {args.resume}; leave out --resume to start afresh")
    if (args.out / CHECKPOINT).exists() and not (args.resume or args.overwrite):
        parser.error(f"{args.out} has a checkpoint; pass --resume, --overwrite or another --out")
    return args


def read_data(args: argparse.Namespace) -> tuple[list[list[Utterance]], int]:
    if args.train:
        return read_folders(args.train, args.test)
    print("No --train was given, so the data is synthetic: tones that spell words, not speech.")
    with tempfile.TemporaryDirectory() as folder:
        return read_folders(
            synthetic.write_folder(Path(folder, "train"), 120, seed=0),
            synthetic.write_folder(Path(folder, "test"), 30, seed=1),
        )


if __name__ == "__main__":
    args = parse_arguments()
    try:
        backend = xb.resolve_backend(args.backend)
        xb.seed(args.seed)
        (train, test), rate = read_data(args)
        args.out.mkdir(parents=True, exist_ok=True)
        wer = xb.launch(main, args=(args, train, test, rate), backend=backend, devices=args.devices)
    except (CorpusError, xb.XBackendError, OSError) as error:
        sys.exit(f"error: {error}")
    if wer is None:
        print(f"Stopped by SIGTERM and saved in {args.out}. Go on with --resume.")
