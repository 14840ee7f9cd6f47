"""The `Optimizers` protocol for Chainer, and update rules with PyTorch's arithmetic."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import chainer
import numpy as np
from chainer import optimizer as base
from chainer import training
from chainer.backends import cuda

from xbackend._core.protocols import Array
from xbackend._core.state import in_proportion
from xbackend.errors import ArgumentError


class _Rule(base.UpdateRule):
    is_elementwise = True
    decouples_decay = False

    def slots(self) -> Sequence[str]:
        raise NotImplementedError

    def direction(self, gradient: Array) -> Array:
        """What to subtract, before the learning rate."""
        raise NotImplementedError

    def direction_in_cuda(self) -> str:
        """The same as C++, which turns the gradient `g` into the direction."""
        raise NotImplementedError

    def scalars(self) -> dict[str, float]:
        """The numbers that `direction_in_cuda` uses."""
        raise NotImplementedError

    def init_state(self, param: chainer.Variable) -> None:
        for slot in self.slots():
            if slot not in self.state:
                self.state[slot] = param.xp.zeros_like(param.array)

    def update_core(self, param: chainer.Parameter) -> None:
        if param.grad is None:
            return
        self.init_state(param)  # An option that needs a new slot may have been set since the start.
        if param.xp is np:
            self._update_on_cpu(param)
        else:
            self._update_on_gpu(param)

    def _update_on_cpu(self, param: chainer.Parameter) -> None:
        options, weights = self.hyperparam, param.array
        gradient = -param.grad if options.maximize else param.grad
        if options.weight_decay and self.decouples_decay:
            weights *= 1 - options.lr * options.weight_decay
        elif options.weight_decay:
            gradient = gradient + options.weight_decay * weights
        weights -= options.lr * self.direction(gradient)

    def _update_on_gpu(self, param: chainer.Parameter) -> None:
        """One fused kernel, as in Chainer's own rules."""
        options, slots = self.hyperparam, self.slots()
        scalars = {"lr": options.lr, "decay": options.weight_decay, **self.scalars()}
        decay = "weight *= 1 - lr * decay;" if self.decouples_decay else "g += decay * weight;"
        kernel = cuda.elementwise(
            ", ".join(f"T {name}" for name in ("grad", *scalars)),
            ", ".join(f"T {name}" for name in ("weight", *slots)),
            f"T g = {'-' if options.maximize else ''}grad; {decay if options.weight_decay else ''}"
            f"{self.direction_in_cuda()} weight -= lr * g;",
            f"xb{type(self).__name__.lower()}",
        )
        kernel(param.grad, *scalars.values(), param.array, *(self.state[slot] for slot in slots))


def _blend(average: Array, value: Array, decay: float) -> Array:
    average *= decay
    average += (1 - decay) * value
    return average


class _Sgd(_Rule):
    def slots(self) -> Sequence[str]:
        return ["momentum_buffer"] if self.hyperparam.momentum else []

    def direction(self, gradient: Array) -> Array:
        options = self.hyperparam
        if not options.momentum:
            return gradient
        velocity = self.state["momentum_buffer"]
        velocity *= options.momentum
        velocity += gradient if self.t == 1 else (1 - options.dampening) * gradient
        return gradient + options.momentum * velocity if options.nesterov else velocity

    def direction_in_cuda(self) -> str:
        if not self.hyperparam.momentum:
            return ""
        result = "g + momentum * momentum_buffer" if self.hyperparam.nesterov else "momentum_buffer"
        return f"momentum_buffer = momentum * momentum_buffer + share * g; g = {result};"

    def scalars(self) -> dict[str, float]:
        options = self.hyperparam
        return {
            "momentum": options.momentum,
            "share": 1.0 if self.t == 1 else 1 - options.dampening,
        }


class _Adam(_Rule):
    def slots(self) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.hyperparam.amsgrad else [])]

    def direction(self, gradient: Array) -> Array:
        options, state = self.hyperparam, self.state
        beta1, beta2 = (float(beta) for beta in options.betas)
        mean = _blend(state["exp_avg"], gradient, beta1)
        square = _blend(state["exp_avg_sq"], gradient * gradient, beta2)
        if options.amsgrad:
            square = np.maximum(state["max_exp_avg_sq"], square, out=state["max_exp_avg_sq"])
        steps = int(self.t)
        spread = np.sqrt(square) / (1 - beta2**steps) ** 0.5 + options.eps
        return mean / spread / (1 - beta1**steps)

    def direction_in_cuda(self) -> str:
        peak = "square = max_exp_avg_sq = square > max_exp_avg_sq ? square : max_exp_avg_sq;"
        return (
            "exp_avg += rate1 * (g - exp_avg); exp_avg_sq += rate2 * (g * g - exp_avg_sq);"
            f"T square = exp_avg_sq; {peak if self.hyperparam.amsgrad else ''}"
            "g = exp_avg / (sqrt(square) / root_bias2 + eps) / bias1;"
        )

    def scalars(self) -> dict[str, float]:
        beta1, beta2 = (float(beta) for beta in self.hyperparam.betas)
        return {
            "rate1": 1 - beta1,
            "rate2": 1 - beta2,
            "bias1": 1 - beta1 ** int(self.t),
            "root_bias2": (1 - beta2 ** int(self.t)) ** 0.5,
            "eps": self.hyperparam.eps,
        }


class _AdamW(_Adam):
    decouples_decay = True


class _Adadelta(_Rule):
    def slots(self) -> Sequence[str]:
        return ["square_avg", "acc_delta"]

    def direction(self, gradient: Array) -> Array:
        options, state = self.hyperparam, self.state
        square = _blend(state["square_avg"], gradient * gradient, options.rho)
        delta = np.sqrt(state["acc_delta"] + options.eps) / np.sqrt(square + options.eps) * gradient
        _blend(state["acc_delta"], delta * delta, options.rho)
        return delta

    def direction_in_cuda(self) -> str:
        return (
            "square_avg += rate * (g * g - square_avg);"
            "g = sqrt(acc_delta + eps) / sqrt(square_avg + eps) * g;"
            "acc_delta += rate * (g * g - acc_delta);"
        )

    def scalars(self) -> dict[str, float]:
        return {"rate": 1 - self.hyperparam.rho, "eps": self.hyperparam.eps}


_RULES = {"sgd": _Sgd, "adam": _Adam, "adamw": _AdamW, "adadelta": _Adadelta}


class TorchArithmetic(base.GradientMethod):
    """A Chainer optimizer whose options and results are those of its namesake in PyTorch."""

    # These hold what differs for some parameters, and take the rest from the optimizer.
    groups: Sequence[base.Hyperparameter] = ()

    eps = base.HyperparameterProxy("eps")
    momentum = base.HyperparameterProxy("momentum")
    weight_decay = base.HyperparameterProxy("weight_decay")

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.name = name
        for option, value in options.items():
            setattr(self.hyperparam, option, value)

    @property
    def lr(self) -> float:
        return self.hyperparam.lr

    @lr.setter
    def lr(self, value: float) -> None:
        """Extensions such as ExponentialShift set this, and the groups keep their ratios to it."""
        set_learning_rates(self, in_proportion(learning_rates(self), value))

    def create_update_rule(self) -> _Rule:
        return _RULES[self.name](self.hyperparam)

    def update(self, lossfun: Any = None, *args: Any, **kwargs: Any) -> None:
        if lossfun is not None:
            loss = lossfun(*args, **kwargs)
            self.target.cleargrads()
            loss.backward(loss_scale=self._loss_scale)
        with _narrowed(self):
            super().update()


class _WithGradients:
    """A link, showing only the parameters that have a gradient, and a tied one once."""

    def __init__(self, link: chainer.Link) -> None:
        self._link = link
        unique = {id(each): (name, each) for name, each in link.namedparams(include_uninit=False)}
        self._named = [(name, each) for name, each in unique.values() if each.grad is not None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def namedparams(self, include_uninit: bool = True) -> Iterator[tuple[str, chainer.Parameter]]:
        return iter(self._named)

    def params(self, include_uninit: bool = True) -> Iterator[chainer.Parameter]:
        return (parameter for _, parameter in self._named)


@contextlib.contextmanager
def _narrowed(optimizer: base.Optimizer) -> Iterator[None]:
    """Chainer would update a tied parameter twice, and one with no gradient as if that were 0."""
    target = optimizer.target
    if not isinstance(target, _WithGradients):
        optimizer.target = _WithGradients(target)
    try:
        yield
    finally:
        optimizer.target = target


def make(
    model: chainer.Link,
    name: str,
    options: dict[str, Any],
    groups: Sequence[tuple[dict[str, Any], list[chainer.Parameter]]],
) -> TorchArithmetic:
    # `setup` replaces the rules, and with them Chainer's own way to freeze.
    rules = ((each, each.update_rule) for each in model.params())
    disabled = [each for each, rule in rules if rule is not None and not rule.enabled]
    optimizer = TorchArithmetic(name, options).setup(model)
    for parameter in disabled:
        parameter.update_rule.enabled = False
    optimizer.groups = [base.Hyperparameter(optimizer.hyperparam) for _ in groups]
    for group, (own, members) in zip(optimizer.groups, groups, strict=True):
        vars(group).update({"lr": options["lr"], **own})
        for parameter in members:
            parameter.update_rule.hyperparam = base.Hyperparameter(group)
    return optimizer


def parameters(optimizer: Any) -> list[chainer.Parameter] | None:
    ready = isinstance(optimizer, base.Optimizer) and optimizer.target is not None
    return list(optimizer.target.params()) if ready else None


def check(optimizer: base.Optimizer) -> None:
    """Each of Chainer's optimizers can step from the gradients that its parameters hold."""


def _groups(optimizer: base.Optimizer) -> list[base.Hyperparameter]:
    if not hasattr(optimizer, "hyperparam"):
        return []
    return [optimizer.hyperparam, *getattr(optimizer, "groups", ())]


def options(optimizer: base.Optimizer) -> list[dict[str, Any]]:
    return list(map(vars, _groups(optimizer)))


def set_option(optimizer: base.Optimizer, name: str, value: Any) -> None:
    rules = (each.update_rule for each in optimizer.target.params())
    for each in (*_groups(optimizer), *(rule.hyperparam for rule in rules if rule is not None)):
        if name in vars(each):
            setattr(each, name, value)


def _rate_name(optimizer: base.Optimizer) -> str | None:
    given = getattr(optimizer, "hyperparam", None)
    # Adam's rate is alpha. RMSprop has both, and there alpha is a decay.
    return next((name for name in ("lr", "alpha") if hasattr(given, name)), None)


def learning_rates(optimizer: base.Optimizer) -> list[float]:
    name = _rate_name(optimizer)
    return [] if name is None else [float(getattr(each, name)) for each in _groups(optimizer)]


def set_learning_rates(optimizer: base.Optimizer, rates: Sequence[float]) -> None:
    for group, rate in zip(_groups(optimizer), rates, strict=True):
        setattr(group, _rate_name(optimizer) or "lr", rate)


def _require_own_rules(optimizer: base.GradientMethod) -> None:
    rules = (each.update_rule for each in optimizer.target.params())
    parents = [rule.hyperparam.parent for rule in rules if rule is not None]
    if any(parents) and set(parents).isdisjoint(_groups(optimizer)):
        raise ArgumentError(
            "Another optimizer was set up for this model since, and Chainer keeps one update rule "
            "for each parameter. Use the latest optimizer, or give each its own part of the model."
        )


def step(optimizer: base.Optimizer) -> None:
    if isinstance(optimizer, base.GradientMethod):
        _require_own_rules(optimizer)
    with _narrowed(optimizer):
        optimizer.update()


def start_scheduler(
    schedule: Any, optimizers: Sequence[base.Optimizer]
) -> Callable[[], None] | None:
    """Chainer's schedulers are Trainer extensions, which ask the Trainer for the optimizer."""
    if not isinstance(schedule, training.Extension):
        return None
    optimizer = getattr(schedule, "_optimizer", None) or optimizers[0]
    if optimizer not in optimizers:
        raise ArgumentError("The extension shifts another optimizer. Make it from this one.")
    trainer = SimpleNamespace(updater=SimpleNamespace(get_optimizer=lambda name: optimizer))
    schedule.initialize(trainer)
    return lambda: schedule(trainer)
