"""`Updater`: its arguments. The loops are in loops.py, and the step is in step.py."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

from xbackend._core import arguments, registry, seeding
from xbackend._core.seeding import Streams
from xbackend._distributed import signals
from xbackend._distributed.world import World, communicator_of
from xbackend._training import evaluation
from xbackend._training.buffers import Buffers
from xbackend._training.data import microbatches
from xbackend._training.data.batches import Batches
from xbackend._training.data.cursor import cursor_of
from xbackend._training.data.following import watch_loaders
from xbackend._training.data.loading import Loading
from xbackend._training.data.microbatches import Collate
from xbackend._training.evaluation import Evaluation
from xbackend._training.forward import Forward, as_keys
from xbackend._training.loops import Loops
from xbackend._training.moving_average import MovingAverage
from xbackend._training.optimizers import Optimizers
from xbackend._training.progress import Progress, first_loss_scale
from xbackend._training.replicas import Replicas, world_for
from xbackend._training.schedules import Schedule
from xbackend._training.shares import Shares
from xbackend._training.step import Step, Stepper
from xbackend.errors import ArgumentError

AnyModel = TypeVar("AnyModel")


class Updater(Generic[AnyModel]):
    """Trains a model on any number of devices, with the step that one device would take.

    Every rank must make the same calls of the Updater, in the same order.

    Args:
        model: It moves to `world.device`, and every replica takes rank 0's weights.
        optimizer: From `make_optimizer`, any of the framework's, or ESPnet's `NoamOpt`. A list of
            optimizers over disjoint parameters steps as one.
        loss_fn: `loss_fn(model, batch)` returns a mean over one device's share: a scalar, a `Loss`,
            or `(loss, stats, weight)`.
        world: By default that of the running `launch`, and else the model's device.
        collate: Makes a batch of a list of examples. Its arrays are then sent to the device.
        clip_norm: The largest norm of the gradient that the optimizers step.
        schedule: A function from the step, which counts from 1, to the learning rate; or a
            scheduler of the framework, which is advanced after each step that is taken.
        precision: Other than "float32", it runs `loss_fn` under PyTorch's autocast.
        nonfinite: Whether a step whose loss or gradient is NaN or inf is skipped, or an error.
        keep_on_host: Keys of the batch whose arrays are not sent to the device, such as lengths.
        max_nonfinite: This many such steps in a row are an error.
        counts: For a loss of several terms, `counts(batch)` gives the number that each is a mean
            over, by the term's name. It gets the collated share while that is still on the host.
        sync_batch_norm: Whether BatchNorm layers normalise over the whole batch, not each share.
            By default they do, unless there is `shares`.
        buffers: How the replicas' buffers under a prefix of names combine after a step: as their
            weighted "mean", as a normalisation layer's do; as the "sum" of their changes; or not
            at all, as "local". It is an error if they leave any other buffer different.
        ema: The decay of a moving average of the weights, such as 0.999. See `averaged`.
        shares: The number of shares that every batch is cut into, whatever the devices. Any model
            then trains to the same bits on any number of them. By default each device has one.

    Attributes:
        model, optimizer, world: As they were given or chosen.

    Example:
        >>> import numpy as np, torch, xbackend as xb
        >>> model = torch.nn.Linear(1, 1)
        >>> updater = xb.Updater(
        ...     model,
        ...     xb.make_optimizer(model, "sgd", lr=0.01),
        ...     lambda model, x: model(x).square().mean(),
        ...     collate=lambda share: np.float32(share)[:, None],
        ... )
        >>> [(step.step, step.weight) for step in updater.run([[1, 2, 3], [4]])]
        [(1, 3.0), (2, 1.0)]
    """

    def __init__(
        self,
        model: AnyModel,
        optimizer: Any,
        loss_fn: Callable[[AnyModel, Any], Any],
        *,
        world: World | None = None,
        collate: Collate | None = None,
        clip_norm: float | None = None,
        schedule: Any = None,
        precision: Literal["float32", "bfloat16", "float16"] = "float32",
        nonfinite: Literal["skip", "raise"] = "skip",
        keep_on_host: Collection[Any] = (),
        max_nonfinite: int = 25,
        counts: Callable[[Any], Mapping[str, Any]] | None = None,
        sync_batch_norm: bool | None = None,
        buffers: Mapping[str, Literal["mean", "sum", "local"]] | None = None,
        ema: float | None = None,
        shares: int | None = None,
    ) -> None:
        name, bare = registry.open_model(model, "Updater")
        backend, optimizers = registry.lookup(name), Optimizers(name, bare, optimizer)
        arguments.check_choice("precision", precision, ("float32", "bfloat16", "float16"))
        arguments.check_choice("nonfinite", nonfinite, ("skip", "raise"))
        self.model, self.optimizer = model, optimizer
        self.world = world = world_for(world, name, bare)
        arguments.function("loss_fn", loss_fn)
        collate = None if collate is None else arguments.function("collate", collate)
        counts = None if counts is None else arguments.function("counts", counts)
        if clip_norm is not None:
            clip_norm = arguments.positive_number(
                "clip_norm", clip_norm, "a positive number, or None"
            )
        limit = arguments.at_least(1, "max_nonfinite", max_nonfinite)
        scheduled, average = Schedule(name, optimizers, schedule), MovingAverage(ema, bare, world)
        dealt, communicator = Shares(world, shares, sync_batch_norm), communicator_of(world)
        engine = backend.engine(model, optimizers.natives, world.devices, precision, communicator)
        buffer_policy = Buffers(engine, dealt, buffers)
        signals.listen()
        watch_loaders()
        seed = communicator.gather(seeding.for_run(name), "Updater()")[0]
        dtypes = set(map(backend.models.dtype_of, backend.models.parameters(bare).values()))
        progress = Progress(seed, loss_scale=first_loss_scale(precision, dtypes))
        streams, kept = Streams(progress, name, world.devices), as_keys(keep_on_host)
        self._stepper = Stepper(
            world=world,
            engine=engine,
            forward=Forward(loss_fn, collate, counts, kept, engine, dealt, streams),
            replicas=Replicas(engine, world, buffer_policy.local),
            buffers=buffer_policy,
            optimizers=optimizers,
            schedule=scheduled,
            average=average,
            progress=progress,
            clip_norm=clip_norm,
            max_nonfinite=limit if nonfinite == "skip" else 1,
            shares=dealt,
        )
        self._loops = Loops(self._stepper)
        self._stepper.replicas.sync("Updater()")

    @property
    def step(self) -> int:
        """The optimizer steps taken. Skipped ones do not count."""
        return self._stepper.progress.step

    @property
    def scheduler(self) -> Any:
        """`schedule`, where that is one of the framework's own schedulers."""
        return self._stepper.schedule.scheduler

    @property
    def lr_scale(self) -> float:
        """Multiplies every learning rate, whatever sets it. Set it on every rank; it is saved.

        `updater.lr_scale *= 0.5` is decay on a plateau, on either backend and under any schedule.
        """
        return self._stepper.schedule.scale

    @lr_scale.setter
    def lr_scale(self, value: float) -> None:
        self._stepper.schedule.scale = value

    def set_options(self, **options: Any) -> None:
        """Set options of the optimizers, in every group of parameters. Call it on every rank.

        Args:
            **options: Such as `eps=1e-10`. With `lr`, the groups keep the ratios of their rates.
        """
        self._stepper.schedule.set_options(options)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the model holds the moving average of its weights.

        Use it around `evaluate`, `predict` or `save(path, updater.model)`. Buffers stay live.

        It is the mean of the weights after each step that was taken, in which those of k steps ago
        count `ema**k`. The initial weights are no part of it. It is kept in float32 at least.
        """
        return self._stepper.average.in_the_model()

    def sync(self) -> None:
        """Give every replica rank 0's weights, and its buffers but the local ones.

        Call it on every rank, after a change that the Updater cannot see, as through `.data`.
        """
        self._stepper.replicas.sync("sync")

    def update(self, *batches: Any, sharded: bool = False, collated: bool = False) -> Step:
        """Take one optimizer step on all of `batches`.

        Args:
            *batches: Lists of examples, the same on every rank, which are split over the devices.
            sharded: Whether each rank passes batches of its own, or none.
            collated: Whether they are collated already, and so not split. It implies `sharded`.

        Returns:
            The step's loss and stats, over all devices and batches.
        """
        if not batches and not sharded and not collated:
            raise ArgumentError("update got no batch. Pass one or more lists of examples.")
        given = microbatches.split(
            batches, self._stepper.shares, sharded=sharded, collated=collated
        )
        return self._loops.take(given, sharded or collated)[0]

    def run(
        self,
        batches: Iterable[Any],
        *,
        accum_grad: int = 1,
        sharded: bool = False,
        collated: bool = False,
        workers: int = 0,
    ) -> Iterator[Step]:
        """Take steps until `batches` ends, as the result is iterated.

        Args:
            batches: A `Batches`, or any iterable. The place that `save` keeps of it, or of its
                sampler, is the one after the last step.
            accum_grad: The batches in a step. The last step may have fewer.
            sharded: Whether each rank has batches of its own. All step until the last runs out.
            collated: Whether the batches are collated already, as a DataLoader's are. It implies
                `sharded`. Each is one share, so a step takes `accum_grad` of them for each share.
            workers: The number of processes that run `collate` ahead of the steps.

        Returns:
            An iterator over the steps.
        """
        loading = Loading(sharded, collated, workers, accum_grad)
        loading.check(batches)
        if isinstance(batches, Batches):
            return self._loops.run_epoch(cursor_of(batches), loading)
        return self._loops.run(batches, loading)

    def evaluate(
        self,
        batches: Iterable[Any],
        *,
        sharded: bool = False,
        collated: bool = False,
        workers: int = 0,
        collate: Collate | None = None,
    ) -> Evaluation:
        """Measure the loss and the stats in evaluation mode, counting each example once.

        Args:
            batches: As for `run`. Of a `Batches` it takes a whole epoch, and leaves its position.
            sharded: As for `run`.
            collated: As for `run`.
            workers: As for `run`.
            collate: Replaces the Updater's, such as by one that does not augment.

        Returns:
            The means over all devices and batches. After SIGTERM it returns early, with NaN.
        """
        loading, forward = Loading(sharded, collated, workers), self._stepper.forward
        loading.check(batches)
        if collate is not None:
            forward = dataclasses.replace(forward, collate=arguments.function("collate", collate))
        return evaluation.evaluate(self._stepper, forward, batches, loading)


def stepper_of(updater: Updater[Any]) -> Stepper:
    return updater._stepper  # noqa: SLF001


def loops_of(updater: Updater[Any]) -> Loops:
    return updater._loops  # noqa: SLF001
