"""ESPnet 0.10.6's asr_train.py, with one `train` for both backends and any number of devices."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from adapters import loss_fn, make_collate, read_batches
from espnet.bin import asr_train
from espnet.utils.dynamic_import import dynamic_import
from tensorboardX import SummaryWriter

import xbackend as xb

UNSUPPORTED = ("grad_noise", "num_encs", "num_spkrs", "rnnlm", "sortagrad", "use_frontend")
PRECISIONS = {"float32": "float32", "O0": "float32", "O1": "float16", "O2": "float16"}
EXPORT = {"chainer": "chainer.serializers:save_npz", "pytorch": "espnet.asr.asr_utils:torch_save"}


def starting_with(prefixes: list[str], names: Iterable[str]) -> list[str]:
    """ESPnet's lists of modules match the start of a name, as "dec.dec" does."""
    if not (found := [name for name in names if name.startswith(tuple(prefixes))]):
        raise ValueError(f"No name in the model starts with {' or '.join(prefixes)}.")
    return found


def make_model(dims: list[int], args: argparse.Namespace) -> Any:
    model = dynamic_import(args.model_module)(*dims, args)
    for path, modules in (args.enc_init, args.enc_init_mods), (args.dec_init, args.dec_init_mods):
        if path:
            xb.load(path, model, only=starting_with(modules, xb.get_state(model)))
    if args.freeze_mods:
        xb.freeze(model, starting_with(args.freeze_mods, dict(xb.named_parameters(model))))
    return model


def make_noam(args: argparse.Namespace) -> Callable[[int], float]:
    if "transducer" in args.model_module:
        return xb.noam(args.noam_adim, args.optimizer_warmup_steps, args.noam_lr)
    return xb.noam(args.adim, args.transformer_warmup_steps, args.transformer_lr)


def make_updater(model: Any, args: argparse.Namespace) -> xb.Updater:
    name, options = {
        "adadelta": ("adadelta", {"lr": 1.0, "rho": 0.95, "eps": args.eps}),
        "adam": ("adam", {"lr": 1e-3}),
        "noam": ("adam", {"lr": 1.0, "betas": (0.9, 0.98), "eps": 1e-9}),
    }[args.opt]
    optimizer = xb.make_optimizer(model, name, weight_decay=args.weight_decay, **options)
    return xb.Updater(
        model,
        optimizer,
        loss_fn,
        collate=make_collate(model, args, trains=True),
        clip_norm=args.grad_clip,
        schedule=make_noam(args) if args.opt == "noam" else None,
        precision=PRECISIONS[args.train_dtype],
    )


def since_best(log: list[dict[str, float]], key: str) -> int | None:
    """The epochs since `key` last improved, or None if the model does not report it."""
    scores = [each.get(key, np.nan) * (1 if "acc" in key else -1) for each in log]
    return None if np.isnan(scores).all() else len(log) - 1 - int(np.nanargmax(scores))


def train(world: xb.World, args: argparse.Namespace) -> None:
    xb.seed(args.seed)
    out, workers = Path(args.outdir), args.n_iter_processes
    batches = xb.Batches.of(read_batches(args.train_json, args), shuffle=True, seed=args.seed)
    valid = read_batches(args.valid_json, args)
    dims = [valid[0][0][1][side][0]["shape"][-1] for side in ("input", "output")]
    model = make_model(dims, args)
    updater, plain = make_updater(model, args), make_collate(model, args, trains=False)
    log = xb.load(args.resume, updater, batches=batches).extra if args.resume else []
    watched, stopper = "acc" if args.criterion == "acc" else "loss", args.early_stop_criterion
    interval = args.save_interval_iters

    def report(values: dict[str, float]) -> None:
        if world.is_main:
            print(f"step {updater.step}:", *(f"{k} {v:.4g}" for k, v in values.items()), flush=True)
        for key, value in values.items():
            board.add_scalar(key, value, updater.step)

    writes = world.is_main and bool(args.tensorboard_dir)
    with SummaryWriter(args.tensorboard_dir, write_to_disk=writes) as board:
        while batches.epoch < args.epochs:
            if 0 < args.patience <= (since_best(log, stopper) or 0):
                logging.warning(f"Stopping early, since {stopper} no longer improves.")
                return
            for step in updater.run(batches, accum_grad=args.accum_grad, workers=workers):
                if step.step % args.report_interval_iters == 0 and not step.skipped:
                    report({**step.stats, "grad_norm": step.grad_norm, "lr": step.lr})
                if step.stop_requested or (interval and step.step % interval == 0):
                    xb.save(out / f"snapshot.iter.{step.step}", updater, batches=batches, extra=log)
                if step.stop_requested:
                    return
            stats = updater.evaluate(valid, collate=plain, workers=workers).stats
            log.append({"epoch": batches.epoch, **{f"validation/{k}": v for k, v in stats.items()}})
            if args.patience and stopper not in log[-1]:
                logging.warning(f"The model reports no {stopper}, so it never stops early.")
            stale = {key: since_best(log, f"validation/main/{key}") for key in ("loss", "acc")}
            if args.opt == "adadelta":
                eps = log[-2]["eps"] if len(log) > 1 else args.eps
                log[-1]["eps"] = eps * args.eps_decay if stale[watched] else eps
                updater.set_options(eps=log[-1]["eps"])
                if stale[watched] and args.criterion != "loss_eps_decay_only":
                    xb.load(out / f"model.{watched}.best", model)
            report(log[-1])
            if world.is_main:
                (out / "model.json").write_text(json.dumps([*dims, vars(args)], indent=4))
                (out / "log").write_text(json.dumps(log, indent=4))
                for key in (key for key in stale if stale[key] == 0):
                    xb.pick(world.backend, **EXPORT)(str(out / f"model.{key}.best"), model)
            xb.save(out / f"snapshot.ep.{batches.epoch}", updater, batches=batches, extra=log)


def launch(devices: str | None, args: argparse.Namespace) -> None:
    for name in UNSUPPORTED:
        if getattr(args, name) != asr_train.get_parser().get_default(name):
            sys.exit(f"error: this script has no --{name.replace('_', '-')}. Leave it out.")
    if args.train_dtype not in PRECISIONS:
        sys.exit(f"error: this script's --train-dtype is one of {', '.join(PRECISIONS)}.")
    Path(args.outdir).mkdir(parents=True, exist_ok=True)
    by_count = "auto" if args.ngpu is None else list(range(args.ngpu)) or "cpu"
    xb.launch(train, args=(args,), backend=args.backend, devices=devices or by_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--devices")
    own, espnets = parser.parse_known_args()
    # ESPnet's `main` reads its command line, and then imports `train` from one of these modules.
    for module in ("chainer_backend.asr", "pytorch_backend.asr", "pytorch_backend.asr_mix"):
        sys.modules[f"espnet.asr.{module}"] = SimpleNamespace(train=partial(launch, own.devices))
    asr_train.main(espnets)
