"""Looks inside a decoder, to compare its beam with the textbook's."""

import math

import numpy as np

import xbackend as xb
from xbackend._core.protocols.operations import Threads
from xbackend._kernels.beam_search import cpu


def whole_beam(decoder, logits):
    """As {labels: log-probability}. An n-best would drop the prefixes that repeat a text."""
    beam, prune = decoder._options["beam"], decoder._options["prune"] or math.inf
    search = cpu.BeamSearch(beam, beam + 1, beam + 1, prune, decoder._scorer, ())
    (found,) = search.run(logits[None], np.int32([len(logits)]), 0, Threads(1))
    return {tuple(xb.Hypothesis(0, 0, spans, None).labels): ctc for _, ctc, _, spans in found}
