"""The model, its labels, and how utterances become a loss. Nothing here knows the backend."""

import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
from corpus import CorpusError, Utterance
from features import BINS, augment

import xbackend as xb

CHANNELS = 96
DILATIONS = (1, 2, 3, 4)
FRAME_SECONDS = 0.03  # The encoder gives one frame for three of the features'.
ON_HOST = ("x_len", "y")
MODELS = {"ctc": "Encoder", "transducer": "Transducer"}
CTC_WEIGHT = 0.5  # A transducer finds its alignments sooner with a CTC loss on its encoder.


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


def make_model(
    backend: str, alphabet: Alphabet, seed: int, dropout: float = 0.0, kind: str = "ctc"
) -> Any:
    """The frameworks initialise differently, so the first weights come from NumPy."""
    name = MODELS[kind]
    make = xb.pick(
        backend, chainer=f"nets.chainer_encoder:{name}", pytorch=f"nets.torch_encoder:{name}"
    )
    model = make(BINS, len(alphabet.characters) + 1, CHANNELS, DILATIONS, dropout)
    state = {}
    for name, value in xb.get_state(model).items():
        if value.ndim > 1:
            layer, bound = name.rpartition(".")[0], value[0].size ** -0.5
            state[f"{layer}.weight"] = _generator(layer, seed).uniform(-bound, bound, value.shape)
            state[f"{layer}.bias"] = np.zeros(len(value))
    xb.set_state(model, state, strict=False)
    return model


def read_settings(checkpoint: Path, backend: str, kind: str | None) -> tuple[Alphabet, int, str]:
    """A checkpoint's alphabet, sample rate and kind of model, which must be `kind` if given."""
    any_model = make_model(backend, Alphabet([]), seed=0)  # All have the same first layer.
    extra = xb.load(checkpoint, any_model, strict=False, only="subsample").extra
    if not isinstance(extra, dict) or "data" not in extra:
        raise CorpusError(f"{checkpoint} holds no alphabet. Pass a checkpoint of train.py.")
    saved = extra.get("model", "ctc")
    if kind not in (None, saved):
        raise CorpusError(f"{checkpoint} holds a {saved} model. Pass --model {saved}.")
    return Alphabet([extra["data"]["characters"]]), extra["data"]["sample_rate"], saved


def _batch(alphabet: Alphabet, features: list[np.ndarray], texts: list[str]) -> dict[str, Any]:
    x, x_len = xb.pad(features)
    y, _ = xb.pad([alphabet.encode(text) for text in texts], value=-1)
    history = np.pad(y.clip(0), [(0, 0), (2, 0)]).astype(np.int64)  # It starts with two blanks.
    return {"x": x, "x_len": x_len, "y": y, "history": history}


def collate(alphabet: Alphabet, share: list[Utterance]) -> dict[str, Any]:
    texts = [each.text for each in share]
    return {**_batch(alphabet, [each.features for each in share], texts), "texts": texts}


def collate_augmented(
    alphabet: Alphabet, seed: int, batches: xb.Batches, share: list[Utterance]
) -> dict[str, Any]:
    """Seeded by the utterance and the epoch, so it changes alike on any device or worker."""
    features = [
        augment(each.features, _generator(each.name, seed, batches.epoch)) for each in share
    ]
    return _batch(alphabet, features, [each.text for each in share])


def is_transducer(model: Any) -> bool:
    return hasattr(model, "joiner")


def _predict(model: Any, labels: Any, earlier: Any) -> tuple[Any, Any]:
    """A hypothesis's state is its last label. The first call gets the blank, and no state."""
    return model.predict(labels, labels if earlier is None else earlier), labels


def networks(model: Any) -> dict[str, Any]:
    """A transducer's, as its decoder takes them."""
    return {"predict": partial(_predict, model), "join": model.join}


def _texts(alphabet: Alphabet, model: Any, frames: Any, lengths: Any) -> list[str]:
    """By greedy search."""
    if not is_transducer(model):
        return list(map(alphabet.decode, xb.ctc_greedy_decode(frames, lengths)))
    found = xb.TransducerDecoder(None, **networks(model), beam=1)(frames, lengths)
    return [alphabet.decode(nbest[0].labels) for nbest in found]


def transcribe(alphabet: Alphabet, model: Any, batch: dict[str, Any]) -> list[str]:
    return _texts(alphabet, model, *model(batch["x"], batch["x_len"]))


def _loss(model: Any, frames: Any, lengths: Any, batch: dict[str, Any]) -> Any:
    if not is_transducer(model):
        return xb.ctc_loss(frames, batch["y"], lengths)
    predicted = model.predict(batch["history"][:, 1:], batch["history"][:, :-1])
    loss = xb.joint_transducer_loss(frames, predicted, *model.last_layer(), batch["y"], lengths)
    return loss + CTC_WEIGHT * xb.ctc_loss(model.ctc_logits(frames), batch["y"], lengths)


def loss_fn(alphabet: Alphabet, model: Any, batch: dict[str, Any]) -> xb.Loss:
    """A batch that has its texts, as one to be scored does, also gets its WER."""
    frames, lengths = model(batch["x"], batch["x_len"])
    stats = {}
    if "texts" in batch:
        words = jiwer.process_words(batch["texts"], _texts(alphabet, model, frames, lengths))
        missed = words.substitutions + words.deletions
        stats["wer"] = xb.Ratio(missed + words.insertions, missed + words.hits)
    return xb.Loss(_loss(model, frames, lengths, batch), stats=stats)
