"""Print the time of each word of a transcript in a recording, and draw the alignment.

Write * in the transcript where it leaves speech out. Speech before its first word or after its last
needs no *. The acoustic model is any CTC model that transformers can load.
"""

import argparse
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from matplotlib.figure import Figure
from scipy.signal import resample_poly
from tqdm import tqdm
from transformers import AutoModelForCTC, AutoProcessor

import xbackend as xb

LEFT_OUT = "*"
# Attention costs the square of its input's length, so the model hears one piece at a time, with
# some context on each side whose frames are dropped.
PIECE_SECONDS, CONTEXT_SECONDS = 15, 2
# One word with a slash or an extension, or anything that ends as a transcript's file does.
PATH = re.compile(r"\S*[/\\]\S*|\S+\.[a-zA-Z]\w+|.*\.(txt|lab|text|trans)", re.IGNORECASE)
MOST_WORDS_NAMED = 150  # More would overlap in the picture.


@dataclass(frozen=True)
class Word:
    text: str
    start: float
    end: float
    confidence: float


def read_recording(path: Path, rate: int) -> np.ndarray:
    """Mono, at `rate`."""
    samples, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample_poly(samples.mean(1), rate, own_rate).astype(np.float32)


def read_transcript(given: str) -> str:
    """The words themselves, or those of a file."""
    if os.path.isfile(given):
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{given} is not UTF-8. Save the file as UTF-8.") from None
    if PATH.fullmatch(given):
        raise ValueError(f"There is no transcript at {given}. Pass a file, or the words in quotes.")
    return given


def run_in_pieces(samples: np.ndarray, model: Any, processor: Any) -> tuple[np.ndarray, float]:
    """The whole recording's (T, V) logits, and the seconds from one frame to the next."""
    rate = processor.feature_extractor.sampling_rate

    @torch.no_grad()
    def run(piece: np.ndarray) -> np.ndarray:
        return model(**processor(piece, sampling_rate=rate, return_tensors="pt")).logits[0].numpy()

    # Models state their frame rate in different ways, so count what two more seconds add.
    few, more = (len(run(np.zeros(length, np.float32))) for length in (rate // 2, rate * 5 // 2))
    hop = round(2 * rate / (more - few))
    frames, context = PIECE_SECONDS * rate // hop, CONTEXT_SECONDS * rate // hop
    kept = []
    for first in tqdm(range(0, len(samples) // hop, frames), unit="piece", delay=2):
        start = max(0, first - context)
        logits = run(samples[start * hop : (first + frames + context) * hop])
        kept.append(logits[first - start :][:frames])
    return np.concatenate(kept), hop / rate


def align(samples: np.ndarray, transcript: str, model: Any, processor: Any) -> list[Word]:
    if len(samples) < processor.feature_extractor.sampling_rate / 10:
        raise ValueError("The recording is shorter than 0.1 s. Pass the whole of it.")
    logits, seconds = run_in_pieces(samples, model, processor)
    tokenizer = processor.tokenizer
    tokens = tokenizer.convert_ids_to_tokens(range(logits.shape[1]))
    # The MMS aligner has a blank of its own. In the others, the padding token is the blank.
    blank = tokens.index("<blank>") if "<blank>" in tokens else tokenizer.pad_token_id
    (words,) = xb.ctc_align_text(logits[None], [transcript], tokens, blank=blank)
    if all(word.text == LEFT_OUT for word in words):
        raise ValueError("The transcript has no words. Pass what is said, in quotes.")
    return [Word(w.text, w.start * seconds, w.end * seconds, w.confidence) for w in words]


def draw(path: Path, samples: np.ndarray, rate: int, words: list[Word]) -> None:
    duration = len(samples) / rate
    figure = Figure(figsize=(min(max(8, 2 * duration), 60), 3), layout="constrained")
    axes = figure.subplots()
    columns = np.arange(0, len(samples), max(1, len(samples) // 8000))
    envelope = (extreme.reduceat(samples, columns) for extreme in (np.minimum, np.maximum))
    axes.fill_between(columns / rate, *envelope, color="0.3", linewidth=0.4)
    axes.broken_barh(
        [(word.start, word.end - word.start) for word in words],
        (0, 1),
        facecolors=["C3" if word.text == LEFT_OUT else "C0" for word in words],
        alpha=0.25,
        transform=axes.get_xaxis_transform(),
    )
    for word in words if len(words) <= MOST_WORDS_NAMED else ():
        axes.text(
            (word.start + word.end) / 2,
            1.02,
            f"{word.text}\n{word.confidence:.2f}",
            transform=axes.get_xaxis_transform(),
            horizontalalignment="center",
            parse_math=False,
        )
    axes.set(xlabel="seconds", xlim=(0, duration), yticks=[])
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("transcript", help="the words, in quotes, or a UTF-8 file that holds them")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="name or folder")
    parser.add_argument("--out", type=Path, default=Path("alignment.png"), help="the picture")
    args = parser.parse_args()
    if not args.recording.is_file():
        parser.error(f"there is no recording {args.recording}")
    try:
        transcript = read_transcript(args.transcript)
        processor = AutoProcessor.from_pretrained(args.model)
        model = AutoModelForCTC.from_pretrained(args.model)
        rate = processor.feature_extractor.sampling_rate
        samples = read_recording(args.recording, rate)
        words = align(samples, transcript, model, processor)
        print("start\tend\tconfidence\tword")
        for word in words:
            print(f"{word.start:.2f}\t{word.end:.2f}\t{word.confidence:.2f}\t{word.text}")
        draw(args.out, samples, rate, words)
    except (ValueError, OSError, xb.XBackendError, soundfile.SoundFileError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
