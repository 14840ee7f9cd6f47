"""Writes files without a framework or pytest, so that a child process starts quickly."""

import numpy as np

from xbackend._checkpoints.contents import Checkpoint, Stored, Weights
from xbackend._checkpoints.formats import own_format


def write_arrays(path, *reads):
    tensors = {f"w{i}": Stored("float32", (100_000,), read) for i, read in enumerate(reads)}
    own_format.write(path, Checkpoint(Weights(None, tensors)))


def ones():
    return np.ones(100_000, np.float32)
