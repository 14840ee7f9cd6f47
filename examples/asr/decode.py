"""Recognise recordings or a Kaldi data folder with a checkpoint of train.py, by beam search."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

# Set before NumPy loads. The layers are so small that more threads only slow them down.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jiwer
import results
from corpus import CorpusError, Reader, Recording, Utterance, list_file, list_folder
from recogniser import (
    FRAME_SECONDS,
    MODELS,
    ON_HOST,
    Alphabet,
    collate,
    is_transducer,
    make_model,
    networks,
    read_settings,
)
from tqdm import tqdm

import xbackend as xb

MOST_FRAMES = 10_000  # in a batch, over all devices
DECODER_OPTIONS = {"beam": int, "lm_weight": float, "word_bonus": float, "hotword_bonus": float}


Decoder = xb.CTCDecoder | xb.TransducerDecoder


def recognise(decoder: Decoder, model: Any, batch: dict[str, Any]) -> list[xb.Hypothesis]:
    if is_transducer(model):  # Each device has its own copy of the networks.
        decoder = decoder.replace(**networks(model))
    return [nbest[0] for nbest in decoder(*model(batch["x"], batch["x_len"]))]


def main(
    world: xb.World,
    checkpoint: Path,
    alphabet: Alphabet,
    kind: str,
    decoder: Decoder,
    utterances: list[Utterance],
) -> list[tuple[Utterance, xb.Hypothesis]]:
    model = make_model(world.backend, alphabet, seed=0, kind=kind)
    xb.load(checkpoint, model)
    lengths = [len(each.features) for each in utterances]
    batches = list(xb.Batches(utterances, max_frames=max(MOST_FRAMES, *lengths), length=lengths))
    title = f"{world.backend} on {world.replicas} x {world.device.type}"
    hypotheses = xb.predict(
        model,
        partial(recognise, decoder),
        tqdm(batches, desc=title, unit="batch", disable=not world.is_main),
        collate=partial(collate, alphabet),
        keep_on_host=ON_HOST,
    )
    return list(zip((each for batch in batches for each in batch), hypotheses, strict=True))


def list_inputs(paths: list[Path]) -> list[Recording]:
    if len(paths) == 1 and paths[0].is_dir():
        return list_folder(paths[0], needs_text=False)
    recordings: dict[str, Recording] = {}
    for path in paths:
        if path.is_dir():
            raise CorpusError(f"{path} is a folder. Pass one data folder, or only recordings.")
        recording = list_file(path)
        if (first := recordings.setdefault(recording.name, recording)) is not recording:
            raise CorpusError(
                f"{first.path} and {path} would both have the id {first.name}. Rename one of them."
            )
    return list(recordings.values())


def read_hotwords(given: list[str]) -> list[str]:
    if len(given) != 1 or not os.path.isfile(given[0]):
        return given
    try:
        lines = Path(given[0]).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise CorpusError(f"{given[0]} is not UTF-8. Save the file as UTF-8.") from None
    return [line for line in lines if line.strip()]


def write_results(out: Path, found: list[tuple[Utterance, xb.Hypothesis]]) -> None:
    results.write_hypotheses(out / "hyp.txt", {each.name: best.text for each, best in found})
    words = [
        (
            each.recording,
            each.start + word.start * FRAME_SECONDS,
            each.start + word.end * FRAME_SECONDS,
            word.text,
            word.confidence,
        )
        for each, best in found
        for word in best.words
    ]
    results.write_ctm(out / "words.ctm", words)


def parse_arguments() -> argparse.Namespace:
    parser = xb.add_arguments(argparse.ArgumentParser(description=__doc__))
    add = parser.add_argument
    add("checkpoint", type=Path, help="from either backend")
    add("inputs", type=Path, nargs="+", metavar="input", help="recordings, or one data folder")
    add("--model", choices=MODELS, help="default: the checkpoint's")
    add("--out", type=Path, metavar="DIR", default=Path("decoded"), help="default: %(default)s")
    add("--lm", type=Path, metavar="ARPA", help="an n-gram model, plain or gzipped")
    add("--hotwords", nargs="+", default=[], help="words or phrases, or a file with one on a line")
    for name, kind in DECODER_OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        add(flag, type=kind, default=argparse.SUPPRESS, help="default: the decoder's")
    return parser.parse_args()


def decode(args: argparse.Namespace) -> None:
    backend, recordings = xb.resolve_backend(args.backend), list_inputs(args.inputs)
    alphabet, rate, kind = read_settings(args.checkpoint, backend, args.model)
    model = make_model(backend, alphabet, seed=0, kind=kind)
    make = (
        partial(xb.TransducerDecoder, **networks(model)) if is_transducer(model) else xb.CTCDecoder
    )
    decoder = make(
        ["<blank>", *alphabet.characters],
        lm=args.lm,
        hotwords=read_hotwords(args.hotwords),
        **{name: value for name, value in vars(args).items() if name in DECODER_OPTIONS},
    )
    with tqdm(recordings, desc="reading", unit="recording", delay=2) as listed:
        utterances = Reader(rate, f"in the data of {args.checkpoint}").read(listed)
    args.out.mkdir(parents=True, exist_ok=True)
    arguments = args.checkpoint, alphabet, kind, decoder, utterances
    found = xb.launch(main, args=arguments, backend=backend, devices=args.devices)
    write_results(args.out, found)
    if any(each.text for each in utterances):
        wer = 100 * jiwer.wer([each.text for each, _ in found], [best.text for _, best in found])
        print(f"WER {wer:.2f}% on {len(found)} utterances. Results are in {args.out}")
    else:
        print((args.out / "hyp.txt").read_text(encoding="utf-8"), end="")


if __name__ == "__main__":
    try:
        decode(parse_arguments())
    except (CorpusError, xb.XBackendError, OSError) as error:
        sys.exit(f"error: {error}")
