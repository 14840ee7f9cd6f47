"""A small transducer in any framework, and plain searches that share no code with the library."""

import numpy as np
from builders.speech import leaf

import xbackend as xb

UNITS = 6


class Toy:
    """Its predictor is recurrent, so each prefix has an output of its own."""

    def __init__(self, classes=4, durations=None, blank=0, seed=0, lean=1.5):
        random = np.random.default_rng(seed)
        self.classes, self.durations, self.blank = classes, durations, blank
        self.embedding = random.standard_normal((classes, UNITS))
        self.recurrence = random.standard_normal((UNITS, UNITS)) / 2
        self.weight = random.standard_normal((UNITS, classes + len(durations or ())))
        self.bias = lean * np.eye(self.weight.shape[1])[blank]

    def predict(self, labels, state):
        hidden = np.tanh(self.embedding[labels] + (0 if state is None else state @ self.recurrence))
        return hidden, hidden

    def join(self, frames, outputs):
        return np.tanh(frames + outputs) @ self.weight + self.bias

    @property
    def options(self):
        return {
            "predict": self.predict,
            "join": self.join,
            "durations": self.durations,
            "blank": self.blank,
        }

    def logits(self, frames, labels):
        """(1, T, U + 1, V), as for the loss."""
        states = [None]
        for label in [self.blank, *labels]:
            states.append(self.predict([label], states[-1])[1])
        return self.join(frames[:, None], np.concatenate(states[1:]))[None]

    def greedy(self, frames, max_symbols=10):
        """Each label with its frame."""
        found, t, here = [], 0, 0
        output, state = self.predict([self.blank], None)
        while t < len(frames):
            logits = self.join(frames[t], output[0])
            label = logits[: self.classes].argmax()
            step = self.durations[logits[self.classes :].argmax()] if self.durations else 0
            if label == self.blank:
                step = max(step, 1)
            elif here == max_symbols:
                step = 1
            else:
                found.append((label, t))
                output, state = self.predict([label], state)
            t, here = t + step, 0 if step else here + 1
        return found


def frames_of(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, UNITS))


def scripted(tokens, choices, sure=12.0):
    """Frames and networks that give one label for each of `choices`, a {token: logit}.

    A frame holds its number and its logits. Once its label has come, the blank is sure.
    """
    frames = np.full((len(choices), 1 + len(tokens)), -30.0)
    for number, (row, logits) in enumerate(zip(frames, choices, strict=True)):
        row[0] = number
        for token, logit in logits.items():
            row[1 + tokens.index(token)] = logit

    def predict(labels, count):
        count = np.zeros(len(labels)) if count is None else count + 1
        return count, count

    def join(frames, counts):
        return np.where(
            (counts > frames[:, 0])[:, None], sure * np.eye(len(tokens))[0], frames[:, 1:]
        )

    return frames[None], {"predict": predict, "join": join}


def decodes_as_numpy_does(backend, device, beam):
    """The toy's arithmetic stays in NumPy, but all that the search sees is the framework's."""
    toy, frames, lengths = Toy(4, [0, 1, 2], lean=0), frames_of(3, 40), [40, 7, 33]
    encoder = leaf(frames, backend, device)

    def on_device(function):
        def call(*given):
            arrays = [each for each in given if each is not None]
            assert {type(each) for each in arrays} == {type(encoder)}
            assert xb.device_of(arrays) == xb.device(device)
            result = function(*(each if each is None else xb.to_numpy(each) for each in given))
            if isinstance(result, tuple):
                return [leaf(each, backend, device) for each in result]
            return leaf(result, backend, device)

        return call

    decoder = xb.TransducerDecoder(None, **toy.options, beam=beam)
    placed = decoder.replace(predict=on_device(toy.predict), join=on_device(toy.join))
    found = placed(encoder, lengths)
    assert found == decoder(frames, lengths) and len(found[0][0].labels) > 5
