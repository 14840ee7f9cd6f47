"""The model, its labels, and how utterances become a loss. Nothing here knows the backend."""

import zlib
from collections.abc import Iterable
from typing import Any

import jiwer
import numpy as np
from corpus import Utterance
from features import BINS, augment

import xbackend as xb

CHANNELS = 96
DILATIONS = (1, 2, 3, 4)
FRAME_SECONDS = 0.03  # The encoder gives one frame for three of the features'.
ON_HOST = ("x_len", "y")


class Alphabet:
    """Characters as labels, from 1; 0 is the blank."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.characters = "".join(sorted(set("".join(texts))))
        self._labels = {character: label for label, character in enumerate(self.characters, 1)}

    def encode(self, text: str) -> list[int]:
        """A character that training never saw is left out. The WER still counts its word."""
        return [self._labels[character] for character in text if character in self._labels]

    def decode(self, labels: list[int]) -> str:
        return " ".join("".join(self.characters[label - 1] for label in labels).split())


def _generator(name: str, *numbers: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), *numbers])


def make_model(backend: str, alphabet: Alphabet, seed: int, dropout: float = 0.0) -> Any:
    """The frameworks initialise differently, so the first weights come from NumPy."""
    encoder = xb.pick(
        backend, chainer="nets.chainer_encoder:Encoder", pytorch="nets.torch_encoder:Encoder"
    )
    model = encoder(BINS, len(alphabet.characters) + 1, CHANNELS, DILATIONS, dropout)
    state = {}
    for name, value in xb.get_state(model).items():
        if value.ndim > 1:
            layer, bound = name.rpartition(".")[0], value[0].size ** -0.5
            state[f"{layer}.weight"] = _generator(layer, seed).uniform(-bound, bound, value.shape)
            state[f"{layer}.bias"] = np.zeros(len(value))
    xb.set_state(model, state, strict=False)
    return model


def _batch(alphabet: Alphabet, features: list[np.ndarray], texts: list[str]) -> dict[str, Any]:
    x, x_len = xb.pad(features)
    y, _ = xb.pad([alphabet.encode(text) for text in texts], value=-1)
    return {"x": x, "x_len": x_len, "y": y, "texts": texts}


def collate(alphabet: Alphabet, share: list[Utterance]) -> dict[str, Any]:
    return _batch(alphabet, [each.features for each in share], [each.text for each in share])


def collate_augmented(
    alphabet: Alphabet, seed: int, batches: xb.Batches, share: list[Utterance]
) -> dict[str, Any]:
    """Seeded by the utterance and the epoch, so it changes alike on any device or worker."""
    features = [
        augment(each.features, _generator(each.name, seed, batches.epoch)) for each in share
    ]
    return _batch(alphabet, features, [each.text for each in share])


def _texts(alphabet: Alphabet, logits: Any, lengths: Any) -> list[str]:
    return [alphabet.decode(labels) for labels in xb.ctc_greedy_decode(logits, lengths)]


def transcribe(alphabet: Alphabet, model: Any, batch: dict[str, Any]) -> list[str]:
    return _texts(alphabet, *model(batch["x"], batch["x_len"]))


def loss_fn(alphabet: Alphabet, model: Any, batch: dict[str, Any]) -> xb.Loss:
    logits, lengths = model(batch["x"], batch["x_len"])
    words = jiwer.process_words(batch["texts"], _texts(alphabet, logits, lengths))
    missed = words.substitutions + words.deletions
    wer = xb.Ratio(missed + words.insertions, missed + words.hits)
    return xb.Loss(xb.ctc_loss(logits, batch["y"], lengths), stats={"wer": wer})
