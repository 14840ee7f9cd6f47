"""Chainer's two data-parallel updaters, with xbackend's step."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import chainer
import numpy as np
from chainer.dataset import concat_examples
from chainer.training import updaters

from xbackend._checkpoints.formats.chainer_npz import EMBEDDED_KEY
from xbackend._core import placement, registry
from xbackend._core.devices import Device
from xbackend._core.protocols import Model
from xbackend._distributed.world import World, current_world
from xbackend._training.losses import Loss, as_loss
from xbackend._training.replicas import world_for
from xbackend._training.step import Step
from xbackend._training.updater import Updater, stepper_of
from xbackend.dropin.chainer_trainer.driver import Driver, stored
from xbackend.errors import ArgumentError

# The seed and the counts of steps, which Chainer's own updaters pass over in a snapshot.
_PROGRESS_KEY = "xbackend_progress"


class _Share:
    """Examples that the Updater must not look into, since the converter places their arrays."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self.examples = examples


def _number(device: Device) -> int | None:
    return device.index if device.type == "cuda" else -1


def _main_first(devices: Mapping[str, Any]) -> list[Any]:
    if devices and "main" not in devices:
        raise ArgumentError(f"devices has {', '.join(devices)}. Name one of them 'main'.")
    return [devices[name] for name in sorted(devices, key=lambda name: name != "main")]


def _model_of(optimizer: Any, models: Mapping[str, Any] | None, loss_func: Any) -> Model:
    if isinstance(optimizer, chainer.Optimizer):
        return optimizer.target
    candidates = (models or {}).get("main"), getattr(optimizer, "target", None), loss_func
    for each in candidates:
        if registry.model_backend(each := getattr(each, "__self__", each)) == "pytorch":
            return each
    raise ArgumentError(
        f"A {type(optimizer).__qualname__} does not know its model. Set `optimizer.target = "
        "model`, or give ParallelUpdater models={'main': model}."
    )


def _world(model: Model, devices: Sequence[Any], is_replicable: bool) -> World:
    """Inside `launch` it is the job's, whatever `devices` are."""
    backend, bare = registry.open_model(model, "ParallelUpdater")
    world = world_for(None, backend, bare)
    if current_world() is None:
        if not devices:
            raise ArgumentError("No devices are given. Pass devices={'main': 0, 'second': 1}.")
        chosen = (placement.require_device(placement.device(each), backend) for each in devices)
        world = dataclasses.replace(world, devices=tuple(chosen))
    if backend == "chainer" and is_replicable:
        return world
    if len(set(world.devices)) == 1:  # One replica does the work of several on one device.
        return dataclasses.replace(world, devices=world.devices[:1])
    raise ArgumentError(
        "loss_func is a plain function, so it cannot reach each device's copy of the model. Make "
        "it a method of the model."
        if backend == "chainer"
        else "PyTorch takes a process for each device. Make the updater inside the function that "
        "xbackend.launch calls, and give the devices to launch."
    )


class _Parallel(Driver):
    options: ClassVar[Mapping[str, Any]] = {}

    def _start(
        self,
        sources: Mapping[str, Any],
        optimizer: Any,
        model: Model,
        converter: Callable[..., Any],
        devices: Sequence[Any],
        loss_func: Any,
        auto_new_epoch: bool,
    ) -> None:
        # The base classes' own constructors would copy the model, or ask for NCCL.
        updaters.StandardUpdater.__init__(
            self, sources, optimizer, converter, loss_func=loss_func, auto_new_epoch=auto_new_epoch
        )
        world = _world(model, devices, is_replicable=not inspect.isfunction(loss_func))
        self._is_chainers = world.backend == "chainer"
        self._specs = list(devices)
        if current_world() is not None:
            self._specs = list(map(_number, world.devices))
        options = {"world": world, "collate": _Share, **self.options}
        self._drive(Updater(model, optimizer, self._loss, **options), list(sources.values()))

    def _loss_func_of(self, model: Model) -> Any:
        """`loss_func`, with a replica's links in the place of the model's."""
        if self.loss_func is None or model is self.model:
            return self.loss_func or model
        pairs = zip(self.model.links(), model.links(), strict=True)
        return copy.deepcopy(self.loss_func, {id(original): own for original, own in pairs})

    def _loss(self, model: Model, share: _Share) -> Loss:
        forward = stepper_of(self._updater).forward
        if self._is_chainers:
            replica = [each is model for each in forward.engine.replicas].index(True)
            inputs = self.converter(share.examples, self._specs[replica])
        else:
            inputs, world = self.converter(share.examples, None), forward.world
            inputs = placement.place_batch(
                inputs, world.backend, world.device, forward.keep_on_host
            )
        function = self._loss_func_of(model)
        if isinstance(inputs, dict):
            loss = as_loss(function(**inputs))
        else:
            loss = as_loss(function(*inputs) if isinstance(inputs, tuple) else function(inputs))
        weight = len(share.examples) if loss.weight is None else loss.weight
        return dataclasses.replace(loss, weight=weight)

    def _conclude(self, step: Step, other_names: Sequence[str] = ()) -> None:
        observed = self._reports.as_they_came(self._observation(step))
        own = {key.removeprefix("main/"): x for key, x in observed.items() if key[:5] == "main/"}
        chainer.report(observed | {f"{name}/{k}": own[k] for name in other_names for k in own})
        if self.auto_new_epoch and self.is_new_epoch:
            self._start_epoch()

    def serialize(self, serializer: Any) -> None:
        is_loading = isinstance(serializer, chainer.Deserializer)
        for name, iterator in self._iterators.items():
            part = serializer[f"iterator:{name}"]
            # Chainer's MultiprocessParallelUpdater saves its first iterator alone.
            if name == "main" or not is_loading or stored(part, "epoch") is not None:
                iterator.serialize(part)
        self.iteration = int(serializer("iteration", self.iteration))
        if not self._is_chainers:
            self._serialize_checkpoint(serializer)
            return
        # Options such as `ema` have a state for which Chainer's keys have no place.
        if self.options and not (is_loading and stored(serializer, EMBEDDED_KEY) is None):
            self._serialize_checkpoint(serializer)
        optimizer, progress = self.get_optimizer("main"), stepper_of(self._updater).progress
        for parameter in () if is_loading else self.model.params(include_uninit=False):
            # Chainer loads a state for every rule, but one that no gradient has reached has none.
            if parameter.update_rule is not None and parameter.update_rule.enabled:
                parameter.update_rule._init_states(parameter)  # noqa: SLF001
        optimizer.serialize(serializer["optimizer:main"])
        self.model.serialize(serializer["model:main"])
        if not is_loading:
            text = json.dumps(progress.state_dict())
            serializer(_PROGRESS_KEY, np.frombuffer(text.encode(), np.uint8))
        elif (content := stored(serializer, _PROGRESS_KEY)) is not None:
            progress.load_state_dict(json.loads(content.tobytes()))
        else:
            progress.step = progress.steps_tried = self.iteration


class ParallelUpdater(_Parallel, updaters.ParallelUpdater):
    """Chainer's `ParallelUpdater`, with the step that one device would take.

    The gradient and the reports are means over the whole batch, where Chainer's gradient is the sum
    of the devices' means. A share may be empty, BatchNorm is synchronised, and a step that is not
    finite is skipped. On Chainer, the snapshots are those of the original. A subclass may set
    `options` to further arguments of `xbackend.Updater`, such as `{"sync_batch_norm": False}`.

    Args:
        iterator: A Chainer iterator, with the same batches on every rank.
        optimizer: One of either framework.
        converter: `converter(examples, device)` makes one device's inputs. For PyTorch it gets None
            as the device, and its arrays are then sent.
        models: The model under "main", which a PyTorch optimizer needs unless it has a `target`.
            Any others get the weights after each step.
        devices: The devices by name, one of them "main". Inside `launch`, the job's are used.
        loss_func: What is called in place of the model, such as one of its methods.
        loss_scale: The first factor on the loss, for float16. An overflow halves it.
        auto_new_epoch: Whether the optimizer's `new_epoch` is called.

    Example:
        >>> import numpy as np, xbackend as xb
        >>> import chainer
        >>> model = chainer.links.Classifier(chainer.links.Linear(2))
        >>> optimizer = chainer.optimizers.SGD().setup(model)
        >>> iterator = chainer.iterators.SerialIterator([(np.float32([1, 2]), 0)] * 3, 3)
        >>> make = xb.dropin.chainer_trainer.ParallelUpdater
        >>> updater = make(iterator, optimizer, devices={"main": -1, "second": -1})
        >>> chainer.training.Trainer(updater, (2, "epoch")).run()
        >>> optimizer.t
        2
    """

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        converter: Callable[..., Any] = concat_examples,
        models: Mapping[str, Any] | None = None,
        devices: Mapping[str, Any] | None = None,
        loss_func: Any = None,
        loss_scale: float | None = None,
        auto_new_epoch: bool = True,
    ) -> None:
        if isinstance(optimizer, Mapping):
            if list(optimizer) != ["main"]:
                raise ArgumentError(
                    f"The optimizers are {', '.join(optimizer)}, but only 'main' would step. "
                    "Give several to an xbackend.Updater, under a TrainerUpdater."
                )
            optimizer = optimizer["main"]
        model = _model_of(optimizer, models, loss_func)
        self._models = {"main": model, **(models or {})}
        if devices is None:
            devices = {name: _number(placement.device_of(x)) for name, x in (models or {}).items()}
        self._devices = devices
        ordered = _main_first(devices)
        sources = iterator if isinstance(iterator, Mapping) else {"main": iterator}
        self._start(sources, optimizer, model, converter, ordered, loss_func, auto_new_epoch)
        self.loss_scale = loss_scale
        if loss_scale is not None:
            stepper_of(self._updater).progress.loss_scale = loss_scale

    def update_core(self) -> None:
        self._before_drawing()
        step = self._updater.update(self.get_iterator("main").next())
        for each in self._models.values() if self._is_chainers else ():
            if each is not self.model:
                each.copyparams(self.model)
        self._conclude(step, [name for name in self._devices if name != "main"])


class MultiprocessParallelUpdater(_Parallel, updaters.MultiprocessParallelUpdater):
    """Chainer's `MultiprocessParallelUpdater`, with the step of this module's `ParallelUpdater`.

    It needs no NCCL, starts no processes, and leaves `lr` and `eps` as they are, since its gradient
    is a mean. A PyTorch optimizer needs its model as `optimizer.target`.

    Args:
        iterators: Each gives one device's batch. Every rank must have them all, in the same order.
        optimizer: One of either framework.
        converter: As for `ParallelUpdater`.
        devices: A list, or a dict with "main". Inside `launch`, the job's are used.
        auto_new_epoch: Whether the optimizer's `new_epoch` is called.

    Example:
        >>> import numpy as np, xbackend as xb
        >>> import chainer
        >>> model = chainer.links.Classifier(chainer.links.Linear(2))
        >>> optimizer = chainer.optimizers.SGD().setup(model)
        >>> halves = chainer.datasets.split_dataset_n([(np.float32([1, 2]), 0)] * 4, 2)
        >>> iterators = [chainer.iterators.SerialIterator(half, 2) for half in halves]
        >>> make = xb.dropin.chainer_trainer.MultiprocessParallelUpdater
        >>> updater = make(iterators, optimizer, devices=[-1, -1])
        >>> chainer.training.Trainer(updater, (2, "epoch")).run()
        >>> optimizer.t
        2
    """

    def __init__(
        self,
        iterators: Sequence[Any],
        optimizer: Any,
        converter: Callable[..., Any] = concat_examples,
        devices: Mapping[str, Any] | Sequence[Any] | None = None,
        auto_new_epoch: bool = True,
    ) -> None:
        listed = _main_first(devices) if isinstance(devices, Mapping) else devices
        self._devices = list(listed or ())
        sources = {str(at or "main"): each for at, each in enumerate(iterators)}
        model = _model_of(optimizer, None, None)
        self._start(sources, optimizer, model, converter, self._devices, None, auto_new_epoch)
        if self._is_chainers:  # The original gives its converter these, not the bare numbers.
            self._specs = list(map(chainer.get_device, self._specs))

    @staticmethod
    def available() -> bool:
        return True

    def setup_workers(self) -> None:
        """The replicas are there already."""

    def finalize(self) -> None:
        updaters.StandardUpdater.finalize(self)

    def update_core(self) -> None:
        self._before_drawing()
        world, batches = self._updater.world, [each.next() for each in self._sources]
        own = map(_Share, batches[world.rank :: world.size])
        self._conclude(self._updater.update(*own, collated=True))
