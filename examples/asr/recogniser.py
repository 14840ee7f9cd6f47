"""The model, its labels, and how utterances become a loss. Nothing here knows the backend."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from corpus import Utterance
from features import BINS, augment

import xbackend as xb

CHANNELS = 96
DILATIONS = (1, 2, 3, 4)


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


def make_model(backend: str, alphabet: Alphabet, seed: int) -> Any:
    """The frameworks initialise differently, so the first weights come from NumPy."""
    encoder = xb.pick(
        backend, chainer="nets.chainer_encoder:Encoder", pytorch="nets.torch_encoder:Encoder"
    )
    model = encoder(BINS, len(alphabet.characters) + 1, CHANNELS, DILATIONS)
    state = {}
    for name, value in xb.get_state(model).items():
        if value.ndim > 1:
            layer, bound = name.rpartition(".")[0], value[0].size ** -0.5
            state[f"{layer}.weight"] = _generator(layer, seed).uniform(-bound, bound, value.shape)
            state[f"{layer}.bias"] = np.zeros(len(value))
    xb.set_state(model, state, strict=False)
    return model


class Recogniser:
    """`collate` and `loss_fn` for the Updater. An example is an utterance and whether it trains."""

    def __init__(self, alphabet: Alphabet, seed: int, epoch: Callable[[], int]) -> None:
        self._alphabet, self._seed, self._epoch = alphabet, seed, epoch
        self.hypotheses: dict[str, str] = {}

    def _features(self, utterance: Utterance, trains: bool) -> np.ndarray:
        if not trains:
            return utterance.features
        # Seeded by the utterance, so it changes alike on whichever device it lands.
        return augment(utterance.features, _generator(utterance.name, self._seed, self._epoch()))

    def collate(self, examples: list[tuple[Utterance, bool]]) -> dict[str, Any]:
        x, x_len = xb.pad([self._features(*example) for example in examples])
        y, _ = xb.pad([self._alphabet.encode(each.text) for each, _ in examples], value=-1)
        to_decode = [utterance.name for utterance, trains in examples if not trains]
        return {"x": x, "x_len": x_len, "y": y, "to_decode": to_decode}

    def loss_fn(self, model: Any, batch: dict[str, Any]) -> Any:
        logits, lengths = model(batch["x"], batch["x_len"])
        if batch["to_decode"]:
            texts = map(self._alphabet.decode, xb.ctc_greedy_decode(logits, lengths))
            self.hypotheses.update(zip(batch["to_decode"], texts, strict=True))
        return xb.ctc_loss(logits, batch["y"], lengths)
