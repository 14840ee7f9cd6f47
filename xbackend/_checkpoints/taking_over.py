"""Reads a snapshot of Chainer's own updaters as the checkpoint of the Updater that loads it.

The file names neither the optimizer nor its options. So the live optimizer says what the arrays
mean, and keeps its own options.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from xbackend._checkpoints.contents import Checkpoint, Stored, TrainerState
from xbackend._checkpoints.resuming import refusal
from xbackend._checkpoints.weights_plan import WeightsPlan
from xbackend._core.state import options_by_name
from xbackend._params.names import listing
from xbackend._training.step import Stepper

_ADAM = {"m": "exp_avg", "v": "exp_avg_sq"}
# For each of make_optimizer's algorithms, its names for the arrays of Chainer's update rule.
_SLOTS = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "adadelta": {"msg": "square_avg", "msdx": "acc_delta"},
    "sgd": {"v": "momentum_buffer"},
}
_CHAINERS = {
    **dict.fromkeys(("Adam", "AdamW", "AMSGrad"), "adam"),
    **dict.fromkeys(("MomentumSGD", "SGD"), "sgd"),
    "AdaDelta": "adadelta",
}


def _slots(algorithm: str, options: dict[str, Any]) -> dict[str, str]:
    if algorithm == "sgd" and not options.get("momentum"):
        return {}
    return _SLOTS[algorithm] | ({"vhat": "max_exp_avg_sq"} if options.get("amsgrad") else {})


def _as_gradients(velocity: Stored, rate: float) -> Stored:
    """Chainer's momentum is a step of the weights, and PyTorch's is a sum of gradients."""
    if not rate:
        raise refusal("MomentumSGD's state includes the learning rate, and this one is 0.")
    return dataclasses.replace(velocity, fetch=lambda: velocity.read() / -rate)


def _optimizer(
    trainer: TrainerState, live: dict[str, Any], weights: WeightsPlan, factor: float
) -> dict[str, Any]:
    """`factor` turns the optimizer's rate into that of the snapshot's last step."""
    is_chainers = weights.backend == "chainer" and not live["algorithm"]
    algorithm = _CHAINERS.get(live["type"]) if is_chainers else live["algorithm"]
    if algorithm is None:
        raise refusal(
            f"a {live['type']} cannot take over the state in a Trainer's snapshot. Adam, AdaDelta "
            "and SGD with momentum can."
        )
    groups, state = [], {}
    for name, options in options_by_name(live).items():
        wanted = _slots(algorithm, options)
        for key in filter(trainer.rules.__contains__, weights.file_keys(name)):
            slots = dict(trainer.rules[key])
            steps = int(slots.pop("t").read()) if "t" in slots else 0
            if steps and set(slots) != set(wanted):
                raise refusal(
                    f"the file's optimizer keeps {_listed(slots)} for {key}, and this "
                    f"{live['algorithm'] or live['type']} needs {_listed(wanted)}. Resume with the "
                    "same kind of optimizer."
                )
            if not is_chainers:
                slots = {wanted[slot]: slots[slot] for slot in slots if steps}
            if "momentum_buffer" in slots:
                rate = float(options["lr"]) * factor
                slots["momentum_buffer"] = _as_gradients(slots["momentum_buffer"], rate)
            groups.append({"options": options, "parameters": [key]})
            state[key] = {"step": steps, "slots": slots}
    own = trainer.counters if weights.backend == "chainer" else None
    return {**live, "groups": groups, "state": state, "own": own}


def _listed(slots: Collection[str]) -> str:
    return listing(slots) if slots else "no arrays"


def _arithmetic(live: dict[str, Any], rate: float) -> list[str]:
    """How make_optimizer's algorithm differs from Chainer's own."""
    algorithm, options = live["algorithm"], live["defaults"]
    if algorithm in ("adam", "adamw"):
        eps = (
            "optimizer: Chainer's Adam adds eps before the bias correction, and this one after it, "
            "which matters only for tiny gradients in the first few thousand steps"
        )
        decay = (
            "optimizer: the learning rate multiplies this weight_decay, but not Chainer's "
            "weight_decay_rate, so it must be that rate over lr"
        )
        return [eps, decay] if algorithm == "adamw" and options["weight_decay"] else [eps]
    if algorithm == "sgd" and options["momentum"]:
        return [
            f"optimizer: MomentumSGD's state includes the learning rate, taken to be {rate:g}; "
            "here it does not, so a change of rate acts at once"
        ]
    if algorithm == "adadelta" and rate != 1:
        return [f"optimizer: Chainer's AdaDelta has a learning rate of 1, and this one {rate:g}"]
    return []


def as_checkpoint(
    saved: Checkpoint,
    weights: WeightsPlan,
    stepper: Stepper,
    has_batches: bool,
) -> tuple[Checkpoint, list[str]]:
    """Return what will differ from the snapshot's run, too."""
    if (trainer := saved.trainer()) is None:
        raise refusal("the file holds no state of an Updater.")
    if stepper.schedule.scheduler is not None:
        raise refusal("a scheduler cannot take over a snapshot. Pass a function as schedule.")
    step = trainer.counters["t"] if saved.step is None else saved.step
    rate, rates = stepper.schedule.rate(max(step, 1)), stepper.optimizers.rates()
    factor = rate / rates[0] if rates and rates[0] else 0.0
    lives = [each.state_dict() for each in stepper.optimizers.states]
    first, *others = (_optimizer(trainer, live, weights, factor) for live in lives)
    updater = {
        **stepper.schedule.state_dict(),
        "shares": stepper.shares.fixed,
        "progress": {**stepper.progress.state_dict(), "step": step, "steps_tried": step},
        "optimizer": first,
        "other_optimizers": others,
    }
    notes = [line for live in lives for line in _arithmetic(live, rate)]
    batches = None
    if has_batches and trainer.epoch is not None:
        batches = {"epoch": trainer.epoch, "used": 0}
        if trainer.position:
            notes.append(
                f"batches: the snapshot is inside epoch {trainer.epoch}, which starts anew"
            )
    return dataclasses.replace(saved, updater=updater, batches=batches), notes
