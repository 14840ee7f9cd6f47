"""What ESPnet 0.10.6 needs on today's NumPy and PyTorch. Chainer's part is in its compat.py."""

import importlib
import importlib.util
import os
import sys

import numpy as np

from xbackend._core.import_hooks import edit_on_import, when_imported
from xbackend.errors import BackendBrokenError

_VERSION = "0.10.6"
_ANNOUNCED = "XBACKEND_ESPNET_ANNOUNCED"
_ITEM = "(lambda x: x.item() if hasattr(x, 'item') else x)"

EDITS: dict[str, list[tuple[str, str]]] = {
    # NumPy 2.4 makes no int of an array that has an axis.
    "espnet.nets.chainer_backend.rnn.decoders": [("char_list[int(x)]", "char_list[x.item()]")],
    "espnet.lm.chainer_backend.extlm": [("xi = int(x)", f"xi = int({_ITEM}(x))")],
    "espnet.asr.asr_utils": [
        ('map(int, hyp["yseq"][1:])', f'int({_ITEM}(x)) for x in hyp["yseq"][1:]'),
        ('float(hyp["score"])', f'float({_ITEM}(hyp["score"]))'),
    ],
    # These take the lengths before `--subsample` drops input frames.
    "espnet.nets.pytorch_backend.e2e_asr": [
        ("ilens = [x.shape[0]]", "ilens = [len(x[:: self.subsample[0]])]"),
        ("fromiter((xx.shape[0] for", "fromiter((len(xx[:: self.subsample[0]]) for"),
    ],
    "espnet.nets.pytorch_backend.e2e_asr_transducer": [
        (
            "feats_len = [feats.shape[0]]\n\n        feats = feats[::",
            "feats_len = [len(feats[:: self.subsample[0]])]\n\n        feats = feats[::",
        )
    ],
    # Matplotlib wants as many labels as ticks.
    "espnet.nets.pytorch_backend.transformer.plot": [('tokens + [""]', "tokens")],
}


def _allow_arrays() -> None:
    """A snapshot holds the Trainer's state as NumPy arrays, and building those runs no code."""
    import torch

    rebuild = np.empty(0).__reduce__()[0]
    names = [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdUSO"}
    torch.serialization.add_safe_globals([*names, np.ndarray, np.dtype, *dtypes])


def _apply() -> None:
    if getattr(sys.modules["espnet"], "__version__", None) != _VERSION:
        return
    if importlib.util.find_spec("distutils") is None:
        raise BackendBrokenError(
            f"ESPnet {_VERSION} imports distutils, which Python 3.12 removed. Run "
            "`pip install setuptools`, which brings it back.",
            name="distutils",
        )
    vars(np)["int"] = int
    edit_on_import(EDITS)
    when_imported("torch", _allow_arrays, "ESPnet's snapshots")
    if not os.environ.get(_ANNOUNCED):
        os.environ[_ANNOUNCED] = "1"  # Its workers need not say it again.
        print(
            f"xbackend: ESPnet {_VERSION} runs with numpy.int, mended searches and plots, and "
            "NumPy arrays allowed in its snapshots.",
            file=sys.stderr,
        )


def install() -> None:
    when_imported("espnet", _apply, "remedies")
