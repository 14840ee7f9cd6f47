"""The beam searches that are compared. Each makes a function that decodes every utterance.

A peer gets its input in the form that it wants before the clock starts. xbackend gets raw logits.
"""

import logging

import numpy as np

import xbackend as xb

FIRST_LETTER = 0x4E00


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def letters(classes):
    """A character for each class, for the peers that return only text. The blank is 0."""
    return ["", *(chr(FIRST_LETTER + label) for label in range(1, classes))]


def labels_of(text):
    return [ord(letter) - FIRST_LETTER for letter in text]


def ours(utterances, beam):
    decoder, batches = xb.CTCDecoder(beam=beam), [each[None] for each in utterances]
    return lambda: [decoder(batch)[0][0].labels for batch in batches]


def ours_in_one_call(utterances, beam):
    decoder, (logits, lengths) = xb.CTCDecoder(beam=beam), xb.pad(utterances)
    return lambda: [nbest[0].labels for nbest in decoder(logits, lengths)]


def fast_ctc_decode(utterances, beam):
    from fast_ctc_decode import beam_search

    classes = utterances[0].shape[1]
    alphabet = ["_", *letters(classes)[1:]]
    cut = min(0.001, 0.9 / classes)  # with no cut it takes 20 GB at 5000 classes
    inputs = [np.exp(log_softmax(each)) for each in utterances]
    return lambda: [labels_of(beam_search(each, alphabet, beam, cut)[0]) for each in inputs]


def text_decoder(build, utterances, beam):
    decoder = build(letters(utterances[0].shape[1]))
    inputs = list(map(log_softmax, utterances))
    return lambda: [labels_of(decoder.decode(each, beam_width=beam)) for each in inputs]


def ctc_beam_decoder(utterances, beam):
    from ctc_beam_decoder import build_ctcdecoder

    return text_decoder(build_ctcdecoder, utterances, beam)


def pyctcdecode(utterances, beam):
    logging.getLogger("pyctcdecode").setLevel(logging.ERROR)
    from pyctcdecode import build_ctcdecoder

    return text_decoder(build_ctcdecoder, utterances, beam)


def flashlight_text(utterances, beam):
    from flashlight.lib.text import decoder as flashlight

    options = flashlight.LexiconFreeDecoderOptions(
        beam_size=beam,
        beam_size_token=10,
        beam_threshold=50,
        lm_weight=0,
        sil_score=0,
        log_add=True,  # by default it takes the best path, not the sum
        criterion_type=flashlight.CriterionType.CTC,
    )
    decoder = flashlight.LexiconFreeDecoder(options, flashlight.ZeroLM(), 0, 0, [])
    inputs = list(map(log_softmax, utterances))

    def decode(frames):
        path = np.array(decoder.decode(frames.ctypes.data, *frames.shape)[0].tokens)
        return path[1:][(path[1:] != path[:-1]) & (path[1:] > 0)].tolist()

    return lambda: list(map(decode, inputs))


OURS = {"xbackend": ours, "xbackend, one call": ours_in_one_call}
# By the name of the package.
PEERS = {
    "fast-ctc-decode": fast_ctc_decode,
    "ctc-beam-decoder": ctc_beam_decoder,
    "flashlight-text": flashlight_text,
    "pyctcdecode": pyctcdecode,
}


def ours_with_words(utterances, tokens, **options):
    decoder, batches = xb.CTCDecoder(tokens, **options), [each[None] for each in utterances]
    return lambda: [decoder(batch)[0][0].text for batch in batches]


def ctc_beam_decoder_with_words(utterances, tokens, lm=None, hotwords=None):
    from ctc_beam_decoder import build_ctcdecoder

    decoder = build_ctcdecoder(tokens, kenlm_model_path=lm and str(lm))
    inputs = list(map(log_softmax, utterances))
    return lambda: [decoder.decode(each, hotwords=hotwords) for each in inputs]


WITH_WORDS = {"xbackend": ours_with_words, "ctc-beam-decoder": ctc_beam_decoder_with_words}
