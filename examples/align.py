"""Print the time of each word of a transcript in a recording, and draw the alignment.

The acoustic model is any CTC model with character labels that transformers can load.
"""

import argparse
import itertools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from matplotlib.figure import Figure
from scipy.signal import resample_poly
from transformers import AutoModelForCTC, AutoProcessor

import xbackend as xb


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


def align(samples: np.ndarray, transcript: str, model: Any, processor: Any) -> list[Word]:
    tokenizer, rate = processor.tokenizer, processor.feature_extractor.sampling_rate
    vocabulary = tokenizer.get_vocab()
    gap = vocabulary.pop(tokenizer.word_delimiter_token)
    spelt = [(word, labels) for word in transcript.split() if (labels := spell(word, vocabulary))]
    if not spelt:
        raise ValueError("The transcript has no words. Pass what is said, in quotes.")
    if len(samples) < rate / 10:
        raise ValueError("The recording is shorter than 0.1 s. Pass the whole of it.")
    target = [label for _, labels in spelt for label in (*labels, gap)][:-1]
    with torch.no_grad():
        logits = model(**processor(samples, sampling_rate=rate, return_tensors="pt")).logits
    (alignment,) = xb.ctc_align(logits, [target], blank=tokenizer.pad_token_id)
    seconds = len(samples) / rate / logits.shape[1]
    runs = itertools.groupby(alignment.spans, lambda span: span.label == gap)
    spans_of_words = [list(spans) for is_gap, spans in runs if not is_gap]
    return [
        Word(
            text,
            spans[0].start * seconds,
            spans[-1].end * seconds,
            float(np.mean([span.confidence for span in spans])),
        )
        for (text, _), spans in zip(spelt, spans_of_words, strict=True)
    ]


def draw(path: Path, samples: np.ndarray, rate: int, words: list[Word]) -> None:
    duration = len(samples) / rate
    figure = Figure(figsize=(min(max(8, 2 * duration), 60), 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(len(samples)) / rate, samples, color="0.3", linewidth=0.4)
    for word in words:
        axes.axvspan(word.start, word.end, alpha=0.25)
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
