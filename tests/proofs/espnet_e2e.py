"""Trains ESPnet 0.10.6's own E2E model, tiny, on either backend: one script, one flag."""

import argparse
import json

import numpy as np

import xbackend as xb

xb.dropin.install()
np.int = int  # ESPnet 0.10.6 uses this alias, which NumPy 1.24 removed

BINS, LABELS = 8, 6
FLAGS = (
    "--etype blstmp --elayers 1 --eunits 8 --eprojs 8 --subsample 1_2 --dunits 8 "
    "--atype location --adim 8 --aconv-chans 2 --aconv-filts 3"
)


def corpus():
    """Each label lights one bin for six frames."""
    generator = np.random.default_rng(0)
    examples = []
    for _ in range(24):
        labels = generator.integers(1, LABELS - 1, generator.integers(2, 5)).astype(np.int32)
        frames = np.eye(BINS)[labels.repeat(6)] * 3 + generator.normal(
            0, 0.1, (6 * len(labels), BINS)
        )
        examples.append((frames.astype(np.float32), labels))
    return examples


def make_model(backend, mtlalpha, flags=""):
    """Without `mtlalpha` it is the transducer."""
    e2e = xb.pick(
        backend,
        chainer="espnet.nets.chainer_backend.e2e_asr:E2E",
        pytorch="espnet.nets.pytorch_backend.e2e_asr:E2E",
    )
    flags = f"{FLAGS} {flags}"
    if mtlalpha is None:
        from espnet.nets.pytorch_backend.e2e_asr_transducer import E2E as e2e

        flags = f"{FLAGS.partition('--atype')[0]} --dec-embed-dim 8 --joint-dim 16"
    args = e2e.add_arguments(argparse.ArgumentParser()).parse_args(flags.split())
    vars(args).update(
        mtlalpha=mtlalpha, ctc_type="warpctc", verbose=0, outdir=None, lsm_weight=0.0,
        char_list=["<blank>", *"abcd", "<eos>"], sym_space="<space>", sym_blank="<blank>",
        report_cer=False, report_wer=False,
    )  # fmt: skip
    return e2e(BINS, LABELS, args)


def chainer_inputs(share):
    from chainer import Variable

    lengths = np.array([len(x) for x, _ in share], np.int32)
    return [Variable(x) for x, _ in share], lengths, [Variable(y) for _, y in share]


def pytorch_inputs(share):
    return *xb.pad([x for x, _ in share]), xb.pad([y for _, y in share], -1)[0].astype(np.int64)


def loss_fn(model, batch):
    returned = model(*batch)
    return returned[0] if isinstance(returned, tuple) else returned


def main(world, args):
    from chainer import training

    xb.seed(1)
    model = make_model(world.backend, args.mtlalpha)
    inputs = xb.pick(world.backend, chainer=chainer_inputs, pytorch=pytorch_inputs)
    updater = xb.Updater(
        model,
        xb.make_optimizer(model, "adam", lr=0.03),
        loss_fn,
        collate=lambda share: inputs(sorted(share, key=lambda example: -len(example[0]))),
        clip_norm=5,
    )
    batches = xb.Batches(corpus(), batch_size=5, shuffle=True)
    trainer = training.Trainer(
        xb.dropin.chainer_trainer.TrainerUpdater(updater, batches), (args.epochs, "epoch"), args.out
    )
    log = training.extensions.LogReport(filename=f"log{world.rank}")
    trainer.extend(log)
    trainer.run()
    xb.save(f"{args.out}/model.safetensors", updater, batches=batches)
    sums = world.all_gather(sum(value.sum() for value in xb.get_state(model).values()))
    return {"replicas": world.replicas, "in_step": len(set(sums)) == 1, "log": log.log}


if __name__ == "__main__":
    parser = xb.add_arguments(argparse.ArgumentParser())
    parser.add_argument("--out", required=True)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--mtlalpha", type=float, default=0.5)
    parser.add_argument("--rnnt", dest="mtlalpha", action="store_const", const=None)
    args = parser.parse_args()
    print(json.dumps(xb.launch(main, args=(args,), backend=args.backend, devices=args.devices)))
