"""An Updater's state in a checkpoint, and its translation for the Updater that resumes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from xbackend._checkpoints import capture, differences
from xbackend._checkpoints.contents import Stored, is_stored
from xbackend._checkpoints.convert.layouts import Transform
from xbackend._checkpoints.transaction import Transaction
from xbackend._checkpoints.weights_plan import WeightsPlan
from xbackend._core import registry
from xbackend._core.devices import CPU
from xbackend._core.host import host_array
from xbackend._core.protocols import HostArray
from xbackend._core.state import options_by_name
from xbackend._params import names
from xbackend._training.step import Stepper
from xbackend.errors import StateError

_FILE_WINS = ", whose value is used"

# The options of make_optimizer's algorithms. Each is off when it is absent.
_PORTABLE_OPTIONS = (
    *("lr", "weight_decay", "maximize", "eps"),
    *("momentum", "dampening", "nesterov", "betas", "amsgrad", "rho"),
)


def refusal(why: str) -> StateError:
    return StateError(
        f"Cannot resume, and nothing has changed: {why} To load the weights alone, call "
        "load(path, updater.model)."
    )


def _title(optimizer: dict[str, Any], backend: str | None) -> str:
    if optimizer["algorithm"]:
        return repr(optimizer["algorithm"])
    return f"{registry.FRAMEWORKS[backend or ''].title}'s own {optimizer['type']}"


def _plain(value: Any) -> Any:
    """An option without arrays in it, such as a learning rate that is kept in a tensor."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if type(value) is dict:
        return _all_plain(value)
    if is_stored(value):
        return value.read().tolist()
    return host_array(value).tolist() if registry.array_backend(value) else value


def _all_plain(options: dict[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in options.items()}


class _OptimizerPlan:
    """One optimizer's saved state, translated for the live one.

    `scheduled` names the options that a schedule sets, which are not reported as differing.
    """

    def __init__(
        self, saved: dict[str, Any], live: dict[str, Any], weights: WeightsPlan, scheduled: set[str]
    ) -> None:
        self._saved, self._live, self._weights = saved, live, weights
        self._backend, self._crosses = weights.backend, weights.translation.crosses
        self._check_algorithm()
        self._saved_options, self._live_options = map(options_by_name, (saved, live))
        # The optimizer knows a tied parameter by one name, and the model may ask by another.
        source, keys = weights.source, weights.keys
        self._owners = {source.tensors.get(name, name): key for name, key in keys.items()}
        self._owners |= {
            source.tensors.get(name, name): key
            for name, key in keys.items()
            if key in saved["state"]
        }
        self._options: dict[str, dict[str, Any]] = {}
        self._state: dict[str, dict[str, Any]] = {}
        self._used: set[str] = set()
        for name in self._live["state"]:
            self._plan_parameter(name)
        self._check_groups()
        self._defaults = self._usable(saved["defaults"], self._live["defaults"])
        self._own = None if self._crosses else capture.live_tree(saved["own"], self._backend)
        self.overridden, self.differences = self._overridden(scheduled), self._differences()

    def _check_algorithm(self) -> None:
        saved, live = self._saved, self._live
        same_type = saved["algorithm"] or (not self._crosses and saved["type"] == live["type"])
        if saved["algorithm"] != live["algorithm"] or not same_type:
            theirs = _title(saved, self._weights.source.backend)
            fix = "Resume with the same optimizer."
            if self._crosses and not saved["algorithm"]:
                fix = "Only make_optimizer's algorithms cross backends, so resume on the file's."
            raise refusal(
                f"the file's optimizer is {theirs}, and this one is {_title(live, self._backend)}. "
                + fix
            )

    def _usable(self, saved: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
        if not self._crosses:
            return capture.live_tree(saved, self._backend)
        for key in _PORTABLE_OPTIONS:
            if (key in saved) != (key in live) and _plain(saved.get(key) or live.get(key)):
                raise refusal(f"the optimizer's option {key} exists on only one of the backends.")
        return {
            key: _plain(saved[key]) for key in _PORTABLE_OPTIONS if key in saved and key in live
        }

    def _plan_parameter(self, name: str) -> None:
        if (transform := self._weights.translation.transforms.get(name)) is None:
            return
        try:
            transform = transform.gradient()
        except StateError as error:
            raise refusal(str(error)) from error
        tensors = self._weights.source.tensors
        keys = [self._owners[tensors.get(source, source)] for source in transform.sources]
        entries = [self._saved["state"][key] for key in keys if key in self._saved["state"]]
        if not entries:
            return
        options = [_all_plain(self._saved_options.get(key, {})) for key in keys]
        stages = {(entry["step"], *entry["slots"]) for entry in entries}
        if len(stages) > 1 or any(each != options[0] for each in options):
            raise refusal(
                f"{name} joins {names.listing(keys)}, which were not trained alike: some were "
                "frozen, or had options of their own."
            )
        self._used.update(keys)
        self._options[name] = self._usable(self._saved_options[keys[0]], self._live_options[name])
        slots = {
            slot: self._plan_slot(slot, [entry["slots"][slot] for entry in entries], transform)
            for slot, value in entries[0]["slots"].items()
            if value is not None or not self._crosses
        }
        self._state[name] = {"step": entries[0]["step"], "slots": slots}

    def _plan_slot(
        self, slot: str, values: list[Any], transform: Transform
    ) -> Callable[[Any], Any]:
        """Read a slot now. The result makes it for a parameter, which may have no dtype yet."""
        weight: Stored | None = self._weights.source.tensors.get(transform.sources[0])
        first = values[0]
        # Only a moment takes the parameter's dtype; a count must not become bfloat16.
        is_moment = (
            is_stored(first)
            and weight is not None
            and first.dtype == weight.dtype
            and (first.shape or not weight.shape)
            and slot != "step"
        )
        if not self._crosses and not is_moment:
            kept = capture.live_tree(first, self._backend)
            return lambda parameter: kept
        parts = (value.read_for(self._backend) for value in values)
        moment = np.require(transform.build(*parts), requirements=["C", "W"])
        if not self._crosses and not first.native:
            return lambda parameter: moment.astype(self._dtype(parameter), copy=False)
        arrays = registry.for_arrays(self._backend).arrays
        return lambda parameter: arrays.convert(moment, CPU, self._dtype(parameter))

    def _dtype(self, parameter: Any) -> str | None:
        return registry.lookup(self._backend).models.dtype_of(parameter)

    def _check_groups(self) -> None:
        shared = registry.lookup(self._backend).optimizer_state.GROUPS_SHARE_OPTIONS
        for group in self._live["groups"] if shared else []:
            members = [name for name in group["parameters"] if name in self._options]
            options = [_all_plain(self._options[name]) for name in members]
            for name, each in zip(members, options, strict=True):
                if each != options[0]:
                    raise refusal(
                        f"{members[0]} and {name} share a parameter group here, but have "
                        "different options in the file. Build the optimizer with the same groups."
                    )

    def _overridden(self, scheduled: set[str]) -> list[str]:
        found = []
        for name, options in self._options.items():
            live = {k: v for k, v in self._live_options[name].items() if k not in scheduled}
            found += differences.of_settings("optimizer", _all_plain(live), _all_plain(options))
        return list(dict.fromkeys(found))

    def _differences(self) -> list[str]:
        found = []
        if fresh := [name for name in self._live["state"] if name not in self._state]:
            found.append(f"optimizer: the file has no state for {names.listing(fresh)}")
        # Of an LSTM cell's two biases, one gives the moments for both.
        used = self._used.union(*map(self._weights.file_keys, self._state))
        state = self._saved["state"]
        if dropped := [key for key in state if state[key]["slots"] and key not in used]:
            found.append(
                f"optimizer: it does not train {names.listing(dropped)}, as the file's did"
            )
        return found

    def state(self) -> dict[str, Any]:
        """The file's state, in the live optimizer's terms."""
        parameters = registry.lookup(self._backend).models.parameters(self._weights.model)
        state = {
            name: {
                "step": entry["step"],
                "slots": {slot: make(parameters[name]) for slot, make in entry["slots"].items()},
            }
            for name, entry in self._state.items()
        }
        groups = [{"options": each, "parameters": [name]} for name, each in self._options.items()]
        return {"defaults": self._defaults, "groups": groups, "state": state, "own": self._own}


def _scheduler_title(scheduler: dict[str, Any] | None, with_parts: bool) -> str:
    if scheduler is None:
        return "none"
    parts = [_scheduler_title(each, True) for each in scheduler.get("parts", ()) if with_parts]
    return scheduler["type"] + (f"({', '.join(parts)})" if parts else "")


def _scheduler_differences(
    where: str, live: dict[str, Any], saved: dict[str, Any]
) -> Iterator[str]:
    here, stored = (
        {key.lstrip("_"): _plain(each[key]) for key in live["settings"] if key in each}
        for each in (live["state"], saved["state"])
    )
    yield from differences.of_settings(where, here, stored)
    for index, pair in enumerate(zip(live.get("parts", ()), saved.get("parts", ()), strict=False)):
        yield from _scheduler_differences(f"{where}, part {index}", *pair)


def _check_scheduler(
    saved: dict[str, Any] | None, live: dict[str, Any] | None, weights: WeightsPlan
) -> list[str]:
    """Refuse another kind of scheduler, and return the settings that differ."""
    if saved is None and live is None:
        return []
    with_parts = saved is None or "parts" in saved
    theirs, ours = (_scheduler_title(each, with_parts) for each in (saved, live))
    if weights.translation.crosses:
        raise refusal(
            f"a framework's own scheduler cannot cross backends (the file has {theirs}, this "
            f"Updater has {ours}); a schedule that is a function of the step can."
        )
    if saved is None or live is None or theirs != ours:
        raise refusal(
            f"the file's scheduler is {theirs}, and this one is {ours}. Resume with the same one."
        )
    return list(_scheduler_differences("scheduler", live, saved))


def state_of(stepper: Stepper, streams: list[Any]) -> dict[str, Any]:
    stepper.average.require_own_weights("save an Updater")
    first, *others = (each.state_dict(whole=True) for each in stepper.optimizers.states)
    return capture.stored_tree(
        {
            "progress": stepper.progress.state_dict(),
            "optimizer": first,
            "other_optimizers": others,
            **stepper.schedule.state_dict(),
            "ema": stepper.average.state_dict(),
            "local_buffers": streams,
            **stepper.shares.state_dict(),
            **stepper.batch_norm_order.state_dict(),
        }
    )


def _converted_average(saved: dict[str, Stored], weights: WeightsPlan) -> dict[str, HostArray]:
    """Convert the moving average as the weights were. An untrained parameter is its own average."""
    tensors = weights.source.tensors
    averages = {tensors[name]: saved[key] for name, key in weights.keys.items() if key in saved}
    converted = {}
    for name, transform in weights.translation.transforms.items():
        sources = [tensors[source] for source in transform.sources if source in tensors]
        if any(each in averages for each in sources):
            parts = (averages.get(each, each).read() for each in sources)
            converted[name] = np.asarray(transform.build(*parts))
    return converted


def _average_differences(saved: dict[str, Any] | None, decay: float | None) -> list[str]:
    if saved is None:
        return [] if decay is None else ["ema: the file has none, so it starts from these weights"]
    if decay is None:
        return ["ema: the file has a moving average of the weights, but this Updater has no ema="]
    return differences.of_settings("ema", {"decay": decay}, saved)


class ResumePlan:
    """An Updater's saved state, checked and translated. Making the plan changes nothing.

    `overridden` lists the settings that the file replaces, and `differences` all the others.
    """

    def __init__(
        self,
        saved: dict[str, Any],
        weights: WeightsPlan,
        stepper: Stepper,
        owners: Mapping[str, Any],
    ) -> None:
        stepper.average.require_own_weights("load an Updater")
        self._stepper, schedule, live = stepper, stepper.schedule, stepper.schedule.state_dict()
        overridden = _check_scheduler(saved["scheduler"], live["scheduler"], weights)
        moved = set(saved.get("adjusted_options", ()))
        if schedule.function is not None or "lr" in moved:
            moved |= {"lr", "alpha"}
        held = (
            id(each)
            for owner in owners.values()
            for each in getattr(owner, "__dict__", {}).values()
        )
        # An object that holds an optimizer schedules it, and a cyclic one moves the momentum too.
        if schedule.scheduler is not None or {*held} & set(map(id, stepper.optimizers.natives)):
            moved |= {"lr", "alpha", "momentum", "betas"}
        theirs, ours = [saved["optimizer"], *saved.get("other_optimizers", ())], stepper.optimizers
        if len(theirs) != len(ours.states):
            raise refusal(
                f"the file has {len(theirs)} optimizer(s), and this Updater has "
                f"{len(ours.states)}. Resume with the same ones, in the same order."
            )
        self._optimizers = [
            _OptimizerPlan(each, owner.state_dict(), weights, moved)
            for each, owner in zip(theirs, ours.states, strict=True)
        ]
        self._progress = capture.live_tree(saved["progress"], weights.backend)
        scheduled = {key: saved[key] for key in live if key in saved}
        self._schedule = capture.live_tree(scheduled, weights.backend)
        average, self._average = saved.get("ema"), None
        if average is not None and stepper.average.decay is not None:
            self._average = {**average, "weights": _converted_average(average["weights"], weights)}
        overridden += [line for each in self._optimizers for line in each.overridden]
        self.overridden = [line + _FILE_WINS for line in overridden]
        self.differences = [line for each in self._optimizers for line in each.differences]
        self.differences += _average_differences(average, stepper.average.decay)
        self._saved = saved
        if (given := stepper.shares.given) not in (None, stored := saved.get("shares")):
            self.differences.append(
                f"shares: the file has {stored}, and this Updater's {given} is used"
            )
        self._streams = capture.live_tree(saved.get("local_buffers", []))
        count = given or stored or stepper.world.replicas
        if len(self._streams) not in (0, count):
            self.differences.append(
                f"local buffers: the file has them for {len(self._streams)} share(s), so all "
                f"{count} start from the first one's"
            )

    def load_buffers(self) -> None:
        """After the weights."""
        self._stepper.buffers.load_streams(self._streams)

    def load_progress(self, transaction: Transaction) -> None:
        transaction.load("the shares", self._stepper.shares, self._saved)
        transaction.load("the order of the layers", self._stepper.batch_norm_order, self._saved)
        transaction.load("the progress", self._stepper.progress, self._progress)
        transaction.load("the scheduler", self._stepper.schedule, self._schedule)

    def load_optimizer(self, transaction: Transaction) -> None:
        """Lazy parameters must have their shapes by now."""
        for owner, plan in zip(self._stepper.optimizers.states, self._optimizers, strict=True):
            transaction.load("the optimizer", owner, plan.state())
        transaction.load("the moving average", self._stepper.average, self._average)
        self._stepper.schedule.note_rates()
