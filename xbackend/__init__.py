"""Losses, searches, multi-device training, parameters and devices over Chainer and PyTorch.

Importing this package imports no framework and touches no GPU.
"""

from xbackend import dropin
from xbackend._backends.chainer_backend import compat as _chainer_compat
from xbackend._backends.torch_backend import export as _torch_export
from xbackend._checkpoints.averaging import average_checkpoints
from xbackend._checkpoints.comparison import Comparison, compare
from xbackend._checkpoints.convert.counterparts import register_layer
from xbackend._checkpoints.loading import load
from xbackend._checkpoints.saving import save
from xbackend._core.devices import Device
from xbackend._core.host import pad, to_numpy
from xbackend._core.placement import asarray, device, device_of, to_device
from xbackend._core.registry import backend_of, resolve_backend
from xbackend._core.seeding import seed
from xbackend._core.selection import add_arguments, pick
from xbackend._ctc.alignment import Alignment, ctc_align
from xbackend._ctc.beam_search import CTCDecoder
from xbackend._ctc.decoding import ctc_greedy_decode
from xbackend._ctc.loss import ctc_loss, ctc_posteriors
from xbackend._ctc.prefix_scoring import CTCPrefixScorer
from xbackend._ctc.text_alignment import ctc_align_text
from xbackend._distributed.launching import launch
from xbackend._distributed.world import World
from xbackend._params.access import (
    LoadReport,
    freeze,
    get_state,
    named_parameters,
    set_state,
    unwrap,
)
from xbackend._text.hypothesis import Hypothesis, Span, Word
from xbackend._text.language_model import NGram
from xbackend._tools.doctor import Finding, diagnose
from xbackend._training.data.batches import Batches
from xbackend._training.evaluation import Evaluation, predict
from xbackend._training.losses import Loss, Ratio, SkipBatch
from xbackend._training.optimizers import make_optimizer
from xbackend._training.schedules import noam
from xbackend._training.split_check.check import check_split
from xbackend._training.split_check.report import SplitCheck
from xbackend._training.step import Step
from xbackend._training.updater import Updater
from xbackend._transducer.decoder import TransducerDecoder
from xbackend._transducer.loss import joint_transducer_loss, transducer_loss
from xbackend.errors import InfeasibleTargetWarning, SettingsWarning, SlowPathWarning, XBackendError

__all__ = [
    "Alignment",
    "Batches",
    "CTCDecoder",
    "CTCPrefixScorer",
    "Comparison",
    "Device",
    "Evaluation",
    "Finding",
    "Hypothesis",
    "InfeasibleTargetWarning",
    "LoadReport",
    "Loss",
    "NGram",
    "Ratio",
    "SettingsWarning",
    "SkipBatch",
    "SlowPathWarning",
    "Span",
    "SplitCheck",
    "Step",
    "TransducerDecoder",
    "Updater",
    "Word",
    "World",
    "XBackendError",
    "add_arguments",
    "asarray",
    "average_checkpoints",
    "backend_of",
    "check_split",
    "compare",
    "ctc_align",
    "ctc_align_text",
    "ctc_greedy_decode",
    "ctc_loss",
    "ctc_posteriors",
    "device",
    "device_of",
    "diagnose",
    "dropin",
    "freeze",
    "get_state",
    "joint_transducer_loss",
    "launch",
    "load",
    "make_optimizer",
    "named_parameters",
    "noam",
    "pad",
    "pick",
    "predict",
    "register_layer",
    "resolve_backend",
    "save",
    "seed",
    "set_state",
    "to_device",
    "to_numpy",
    "transducer_loss",
    "unwrap",
]

_chainer_compat.install()
_torch_export.install()
