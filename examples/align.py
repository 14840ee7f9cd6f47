"""Print the time of each word of a transcript in a recording, and draw the alignment.

Write * in the transcript where it leaves speech out. Speech before its first word or after its last
needs no *. The acoustic model is any CTC model with character labels that transformers can load.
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
WILDCARD = -2  # No class has this id.
# Attention costs the square of its input's length, so the model hears one piece at a time, with
# some context on each side whose frames are dropped.
PIECE_SECONDS, CONTEXT_SECONDS = 15, 2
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


def spell(word: str, vocabulary: dict[str, int]) -> list[int]:
    """Punctuation that the model lacks is dropped; anything else that it lacks is an error."""
    labels = []
    for character in word:
        known = [
            each for each in (character, character.upper(), character.lower()) if each in vocabulary
        ]
        if known:
            labels.append(vocabulary[known[0]])
        elif character.isalnum():
            raise ValueError(
                f"The model has no label for {character!r}, in {word!r}. Spell the word as it is "
                "spoken, in the model's alphabet."
            )
    return labels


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


def spell_transcript(transcript: str, tokenizer: Any) -> list[tuple[str, list[int]]]:
    """Each word or *, with its labels."""
    vocabulary = tokenizer.get_vocab()
    del vocabulary[tokenizer.word_delimiter_token]
    spelt = [
        (word, labels)
        for word in re.findall(r"\*|[^\s*]+", transcript)
        if (labels := [WILDCARD] if word == LEFT_OUT else spell(word, vocabulary))
    ]
    if all(word == LEFT_OUT for word, _ in spelt):
        raise ValueError("The transcript has no words. Pass what is said, in quotes.")
    return spelt


def align(samples: np.ndarray, transcript: str, model: Any, processor: Any) -> list[Word]:
    tokenizer = processor.tokenizer
    spelt = spell_transcript(transcript, tokenizer)
    if len(samples) < processor.feature_extractor.sampling_rate / 10:
        raise ValueError("The recording is shorter than 0.1 s. Pass the whole of it.")
    target: list[int] = []
    places = []
    for text, labels in spelt:
        # A wildcard takes the space after it, since it may match nothing at all.
        if target and target[-1] != WILDCARD:
            target.append(tokenizer.word_delimiter_token_id)
        places.append((text, slice(len(target), len(target) + len(labels))))
        target += labels
    logits, seconds = run_in_pieces(samples, model, processor)
    (alignment,) = xb.ctc_align(
        logits[None], [target], blank=tokenizer.pad_token_id, free_ends=True, wildcard=WILDCARD
    )
    words = []
    for text, place in places:
        spans = alignment.spans[place]
        confidence = float(np.mean([span.confidence for span in spans]))
        words.append(Word(text, spans[0].start * seconds, spans[-1].end * seconds, confidence))
    return words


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
        transcript = args.transcript
        if os.path.isfile(transcript):
            transcript = Path(transcript).read_text(encoding="utf-8-sig")
        processor = AutoProcessor.from_pretrained(args.model)
        model = AutoModelForCTC.from_pretrained(args.model)
        rate = processor.feature_extractor.sampling_rate
        samples = read_recording(args.recording, rate)
        words = align(samples, transcript, model, processor)
        print("start\tend\tconfidence\tword")
        for word in words:
            print(f"{word.start:.2f}\t{word.end:.2f}\t{word.confidence:.2f}\t{word.text}")
        draw(args.out, samples, rate, words)
    except (ValueError, OSError, soundfile.SoundFileError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
