"""A toy corpus in which each letter is a pair of tones. It is not speech."""

from pathlib import Path

import numpy as np
import soundfile

RATE = 8000
WORDS = ("yes", "no", "up", "down", "left", "right", "stop", "go")
_LETTERS = sorted(set("".join(WORDS)))


def _letter(letter: str, generator: np.random.Generator) -> np.ndarray:
    high, low = divmod(_LETTERS.index(letter), 4)
    pitches = np.array([300 + 220 * low, 1500 + 450 * high]) * generator.uniform(0.97, 1.03)
    times = np.arange(int(RATE * generator.uniform(0.07, 0.12))) / RATE
    return np.sin(2 * np.pi * np.outer(times, pitches)).mean(1) * np.hanning(len(times)) / 2


def write_folder(folder: Path, count: int, seed: int) -> Path:
    """Write a Kaldi data folder of `count` utterances."""
    generator = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    pause = np.zeros(RATE // 10)
    recordings, texts = [], []
    for index in range(count):
        name = f"synthetic-{folder.name}{index:03d}"
        words = generator.choice(WORDS, generator.integers(1, 4))
        pieces = [pause]
        for word in words:
            pieces += [*(_letter(letter, generator) for letter in word), pause]
        samples = np.concatenate(pieces)
        soundfile.write(
            folder / f"{name}.wav", samples + generator.normal(0, 0.01, len(samples)), RATE
        )
        recordings.append(f"{name} {name}.wav\n")
        texts.append(f"{name} {' '.join(words)}\n")
    (folder / "wav.scp").write_text("".join(recordings))
    (folder / "text").write_text("".join(texts))
    return folder
