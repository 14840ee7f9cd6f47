"""Pins the public names and signatures. A change that breaks a program goes in CHANGELOG.md."""

import dataclasses
import inspect
import re

import pytest

import xbackend as xb

TRANSDUCER = (
    "blank=0, durations=None, sigma=0.0, fastemit=0.0, delay_penalty=0.0, clamp=None, "
    "reduction='batch_mean', infeasible='zero', ignore_id=-1, normalize=True"
)
CTC_INPUTS = "logits, targets, input_lengths=None, target_lengths=None, *, blank=0, layout='BTV'"
SIGNATURES = {
    "add_arguments": "parser",
    "resolve_backend": "name=None",
    "backend_of": "obj",
    "pick": "backend, **choices",
    "seed": "value",
    "device": "spec",
    "device_of": "obj",
    "to_device": "obj, device",
    "asarray": "data, *, like=None, backend=None, device=None, dtype=None",
    "to_numpy": "obj",
    "pad": "sequences, value=0",
    "ctc_loss": f"{CTC_INPUTS}, reduction='batch_mean', infeasible='zero', ignore_id=-1, "
    "normalize=True",
    "transducer_loss": f"logits, targets, input_lengths=None, target_lengths=None, *, {TRANSDUCER}",
    "joint_transducer_loss": "encoder, predictor, weight, bias, targets, input_lengths=None, "
    f"target_lengths=None, *, activation='tanh', dropout=0.0, {TRANSDUCER}",
    "ctc_posteriors": f"{CTC_INPUTS}, ignore_id=-1, normalize=True",
    "ctc_greedy_decode": "logits, input_lengths=None, *, blank=0, layout='BTV'",
    "ctc_align": f"{CTC_INPUTS}, ignore_id=-1, free_ends=False, wildcard=None, "
    "wildcard_penalty=1.0",
    "CTCDecoder": "tokens=None, *, beam=32, nbest=1, blank=0, prune=10.0, lm=None, lm_weight=0.8, "
    "word_bonus=1.5, unknown_penalty=None, hotwords=(), hotword_bonus=None",
    "CTCDecoder.replace": "self, **options",
    "TransducerDecoder": "tokens, predict, join, *, blank=0, durations=None, beam=4, nbest=1, "
    "max_symbols=10, prune=10.0, lm=None, lm_weight=0.8, word_bonus=1.5, unknown_penalty=None, "
    "hotwords=(), hotword_bonus=None",
    "TransducerDecoder.__call__": "self, encoder, input_lengths=None",
    "TransducerDecoder.replace": "self, **options",
    "TransducerDecoder.stream": "self",
    "NGram": "path, *, unit=None",
    "ctc_align_text": "logits, texts, tokens, input_lengths=None, *, blank=0, layout='BTV'",
    "CTCDecoder.__call__": "self, logits, input_lengths=None, *, layout='BTV'",
    "CTCDecoder.stream": "self",
    "CTCPrefixScorer": "logits, input_lengths=None, *, blank=0, eos=None, layout='BTV'",
    "CTCPrefixScorer.start": "self",
    "CTCPrefixScorer.score": "self, states, candidates=None",
    "CTCPrefixScorer.advance": "self, states, labels",
    "CTCPrefixScorer.extend": "self, logits, input_lengths=None",
    "unwrap": "model",
    "named_parameters": "model",
    "get_state": "model",
    "set_state": "model, state, *, strict=True, only=None",
    "freeze": "model, prefixes",
    "launch": "fn, *, args=(), backend=None, devices='auto', timeout=600.0, grace=25.0",
    "World.barrier": "self",
    "World.all_gather": "self, obj",
    "make_optimizer": "model, name, *, lr, groups=None, **options",
    "noam": "model_size, warmup_steps, factor=1.0",
    "Updater": "model, optimizer, loss_fn, *, world=None, collate=None, clip_norm=None, "
    "schedule=None, precision='float32', nonfinite='skip', keep_on_host=(), max_nonfinite=25, "
    "counts=None, sync_batch_norm=None, buffers=None, ema=None, shares=None",
    "Updater.set_options": "self, **options",
    "Updater.averaged": "self",
    "Updater.sync": "self",
    "Ratio": "numerator, denominator",
    "Batches.of": "batches, *, shuffle=False, seed=0",
    "predict": "model, fn, batches, *, world=None, collate=None, keep_on_host=()",
    "check_split": "model, loss_fn, examples, *, collate=None, counts=None, parts=2, "
    "keep_on_host=()",
    "Updater.update": "self, *batches, sharded=False, collated=False",
    "Updater.run": "self, batches, *, accum_grad=1, sharded=False, collated=False, workers=0",
    "Updater.evaluate": "self, batches, *, sharded=False, collated=False, workers=0, collate=None",
    "Loss": "value, weight=None, stats=None",
    "Batches": "examples, *, batch_size=None, max_frames=None, length=None, shuffle=False, seed=0",
    "save": "path, model_or_updater, *, batches=None, extra=None, state=None",
    "load": "path, model_or_updater, *, batches=None, strict=True, only=None, rename=None, "
    "state=None",
    "average_checkpoints": "paths, out",
    "compare": "model_a, model_b, loss_fn, batch, *, rename=None, tolerance=1e-05, keep_on_host=()",
    "register_layer": "*, chainer, pytorch, to_pytorch=None, to_chainer=None",
    "diagnose": "backend=None, *, timeout=120.0",
    "dropin.install": "*, torch=False, espnet=False",
    "dropin.espnet.CTCPrefixScore": "x, blank, eos, xp",
    "dropin.espnet.CTCPrefixScorer": "ctc, eos, window_margin=0",
}
DROP_INS = {
    "pytorch": {
        "warpctc_pytorch.CTCLoss": "blank=0, size_average=False, length_average=False, reduce=True",
        "warpctc_pytorch.CTCLoss.forward": "self, acts, labels, act_lens, label_lens",
        "warprnnt_pytorch.RNNTLoss": "blank=0, fastemit_lambda=0.001, reduction='mean'",
        "warprnnt_pytorch.rnnt_loss": "acts, labels, act_lens, label_lens, blank=0, "
        "reduction='mean', fastemit_lambda=0.001",
        "torchaudio_functional.rnnt_loss": "logits, targets, logit_lengths, target_lengths, "
        "blank=-1, clamp=-1, reduction='mean', fused_log_softmax=True",
        "torch_nn.CTCLoss": "blank=0, reduction='mean', zero_infinity=False, *, normalize=False",
        "torch_functional.ctc_loss": "log_probs, targets, input_lengths, target_lengths, blank=0, "
        "reduction='mean', zero_infinity=False",
        "torch_nn.CTCLoss.forward": "self, log_probs, targets, input_lengths, target_lengths",
    },
    "chainer": {
        "chainer_ctc.ctc": "x, seq_lengths, labels",
        "chainer_trainer.TrainerUpdater": "updater, iterator, *, accum_grad=1",
        "chainer_trainer.TrainerUpdater.evaluator": "self, batches, *, name='validation'",
    },
}
ATTRIBUTES = {
    "Alignment": "path spans score",
    "Span": "label start end confidence",
    "Hypothesis": "labels score ctc_score lm_score spans text words",
    "Word": "text start end confidence",
    "Comparison": "ok layer quantity error skipped",
    "Device": "type index",
    "Evaluation": "loss weight stats terms stop_requested",
    "Finding": "check status message fix",
    "LoadReport": "loaded missing unexpected extra differences",
    "SplitCheck": "ok difference layer cause",
    "Step": "loss weight stats grad_norm lr skipped step stop_requested terms",
    "World": "backend devices rank size replicas device is_main barrier all_gather",
}
EXCEPTIONS = {
    "XBackendError": [Exception],
    "ArgumentError": [ValueError],
    "UnsupportedTypeError": [TypeError],
    "ReadOnlyError": [AttributeError],
    "BackendMissingError": [ModuleNotFoundError],
    "BackendBrokenError": [ImportError],
    "DeviceError": [ValueError, RuntimeError],
    "StateError": [ValueError],
    "CheckpointError": [ValueError, OSError],
    "CheckpointMissingError": [ValueError, FileNotFoundError],
    "LanguageModelError": [ValueError, OSError],
    "LanguageModelMissingError": [ValueError, FileNotFoundError],
    "TooLargeError": [MemoryError],
    "KernelError": [RuntimeError],
    "TrainingError": [RuntimeError],
}
WARNINGS = {"InfeasibleTargetWarning", "SettingsWarning", "SlowPathWarning"}


def signature_of(owner, path):
    for name in path.split("."):
        owner = getattr(owner, name)
    parameters = inspect.signature(owner).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))[
        1:-1
    ]


def test_the_exports():
    pinned = {name.partition(".")[0] for name in (*SIGNATURES, *ATTRIBUTES)}
    assert set(xb.__all__) == pinned | WARNINGS | {"SkipBatch", "XBackendError"}
    assert {name for name in vars(xb) if not name.startswith("_")} == {*xb.__all__, "errors"}


def test_the_signatures():
    assert {path: signature_of(xb, path) for path in SIGNATURES} == SIGNATURES


@pytest.mark.parametrize("name", [name for name in SIGNATURES if "." not in name])
def test_each_docstring_explains_each_argument_and_has_an_example(name):
    text = getattr(xb, name).__doc__
    arguments = inspect.signature(getattr(xb, name)).parameters
    assert [each for each in arguments if not re.search(rf"\b{each}\b[\w, ]*:", text)] == []
    assert ">>>" in text


def test_the_drop_ins(backend):
    assert {path: signature_of(xb.dropin, path) for path in DROP_INS[backend]} == DROP_INS[backend]


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_the_attributes_of_results(name):
    result = getattr(xb, name)
    present = {field.name for field in dataclasses.fields(result)} | set(vars(result))
    assert {each for each in present if not each.startswith("_")} >= set(ATTRIBUTES[name].split())


def test_the_errors():
    assert {name for name in vars(xb.errors) if not name.startswith("_")} == {
        *EXCEPTIONS,
        *WARNINGS,
    }
    for name, bases in EXCEPTIONS.items():
        assert all(
            issubclass(getattr(xb.errors, name), base) for base in (xb.XBackendError, *bases)
        )


@pytest.mark.chainer
@pytest.mark.parametrize("name", ["ParallelUpdater", "MultiprocessParallelUpdater"])
def test_an_updater_is_a_subclass_with_the_originals_signature(name):
    from chainer.training import updaters

    assert issubclass(getattr(xb.dropin.chainer_trainer, name), getattr(updaters, name))
    assert signature_of(xb.dropin.chainer_trainer, name) == signature_of(updaters, name)
