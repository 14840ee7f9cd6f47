"""The `Optimizers` protocol for Chainer, and update rules with PyTorch's arithmetic."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import chainer
from chainer import optimizer as base
from chainer import training

from xbackend._core.protocols import Array
from xbackend.errors import ArgumentError


class _Rule(base.UpdateRule):
    is_elementwise = True
    decouples_decay = False

    def slots(self) -> Sequence[str]:
        raise NotImplementedError

    def direction(self, gradient: Array, xp: Any) -> Array:
        """What to subtract, before the learning rate."""
        raise NotImplementedError

    def init_state(self, param: chainer.Variable) -> None:
        for slot in self.slots():
            self.state[slot] = param.xp.zeros_like(param.array)

    def update_core(self, param: chainer.Parameter) -> None:
        if param.grad is None:
            return
        options, weights = self.hyperparam, param.array
        gradient = -param.grad if options.maximize else param.grad
        if options.weight_decay and self.decouples_decay:
            weights *= 1 - options.lr * options.weight_decay
        elif options.weight_decay:
            gradient = gradient + options.weight_decay * weights
        weights -= options.lr * self.direction(gradient, param.xp)


def _blend(average: Array, value: Array, decay: float) -> Array:
    average *= decay
    average += (1 - decay) * value
    return average


class _Sgd(_Rule):
    def slots(self) -> Sequence[str]:
        return ["momentum_buffer"] if self.hyperparam.momentum else []

    def direction(self, gradient: Array, xp: Any) -> Array:
        options = self.hyperparam
        if not options.momentum:
            return gradient
        velocity = self.state.setdefault("momentum_buffer", xp.zeros_like(gradient))
        velocity *= options.momentum
        velocity += gradient if self.t == 1 else (1 - options.dampening) * gradient
        return gradient + options.momentum * velocity if options.nesterov else velocity


class _Adam(_Rule):
    def slots(self) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.hyperparam.amsgrad else [])]

    def direction(self, gradient: Array, xp: Any) -> Array:
        options, state = self.hyperparam, self.state
        beta1, beta2 = (float(beta) for beta in options.betas)
        mean = _blend(state["exp_avg"], gradient, beta1)
        square = _blend(state["exp_avg_sq"], gradient * gradient, beta2)
        if options.amsgrad:
            square = xp.maximum(state["max_exp_avg_sq"], square, out=state["max_exp_avg_sq"])
        steps = int(self.t)
        spread = xp.sqrt(square) / (1 - beta2**steps) ** 0.5 + options.eps
        return mean / spread / (1 - beta1**steps)


class _AdamW(_Adam):
    decouples_decay = True


class _Adadelta(_Rule):
    def slots(self) -> Sequence[str]:
        return ["square_avg", "acc_delta"]

    def direction(self, gradient: Array, xp: Any) -> Array:
        options, state = self.hyperparam, self.state
        square = _blend(state["square_avg"], gradient * gradient, options.rho)
        delta = xp.sqrt(state["acc_delta"] + options.eps) / xp.sqrt(square + options.eps) * gradient
        _blend(state["acc_delta"], delta * delta, options.rho)
        return delta


_RULES = {"sgd": _Sgd, "adam": _Adam, "adamw": _AdamW, "adadelta": _Adadelta}


class TorchArithmetic(base.GradientMethod):
    """A Chainer optimizer whose options and results are those of its namesake in PyTorch."""

    lr = base.HyperparameterProxy("lr")
    eps = base.HyperparameterProxy("eps")
    momentum = base.HyperparameterProxy("momentum")
    weight_decay = base.HyperparameterProxy("weight_decay")

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.name = name
        for option, value in options.items():
            setattr(self.hyperparam, option, value)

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


def make(model: chainer.Link, name: str, options: dict[str, Any]) -> TorchArithmetic:
    # `setup` replaces the rules, and with them Chainer's own way to freeze.
    rules = ((each, each.update_rule) for each in model.params())
    disabled = [each for each, rule in rules if rule is not None and not rule.enabled]
    optimizer = TorchArithmetic(name, options).setup(model)
    for parameter in disabled:
        parameter.update_rule.enabled = False
    return optimizer


def parameters(optimizer: Any) -> list[chainer.Parameter] | None:
    ready = isinstance(optimizer, base.Optimizer) and optimizer.target is not None
    return list(optimizer.target.params()) if ready else None


def options(optimizer: base.Optimizer) -> list[dict[str, Any]]:
    return [vars(optimizer.hyperparam)] if hasattr(optimizer, "hyperparam") else []


def _rate_name(optimizer: base.Optimizer) -> str | None:
    given = getattr(optimizer, "hyperparam", None)
    # Adam's rate is alpha. RMSprop has both, and there alpha is a decay.
    return next((name for name in ("lr", "alpha") if hasattr(given, name)), None)


def learning_rates(optimizer: base.Optimizer) -> list[float]:
    name = _rate_name(optimizer)
    return [] if name is None else [float(getattr(optimizer.hyperparam, name))]


def set_learning_rates(optimizer: base.Optimizer, rates: Sequence[float]) -> None:
    setattr(optimizer.hyperparam, _rate_name(optimizer) or "lr", rates[0])


def _require_own_rules(optimizer: base.GradientMethod) -> None:
    rules = (each.update_rule for each in optimizer.target.params())
    parents = [rule.hyperparam.parent for rule in rules if rule is not None]
    if any(parents) and not any(each is optimizer.hyperparam for each in parents):
        raise ArgumentError(
            "Another optimizer was set up for this model since, and Chainer keeps one update rule "
            "for each parameter. Use the latest optimizer, or give each its own part of the model."
        )


def step(optimizer: base.Optimizer) -> None:
    if isinstance(optimizer, base.GradientMethod):
        _require_own_rules(optimizer)
    with _narrowed(optimizer):
        optimizer.update()


def may_draw(optimizer: base.Optimizer) -> bool:
    """Any parameter's rule can have a hook such as GradientNoise."""
    return True


def start_scheduler(schedule: Any, optimizer: base.Optimizer) -> Callable[[], None] | None:
    """Chainer's schedulers are Trainer extensions, which ask the Trainer for the optimizer."""
    if not isinstance(schedule, training.Extension):
        return None
    own = getattr(schedule, "_optimizer", None)
    if own is not None and own is not optimizer:
        raise ArgumentError("The extension shifts another optimizer. Make it from this one.")
    trainer = SimpleNamespace(updater=SimpleNamespace(get_optimizer=lambda name: optimizer))
    schedule.initialize(trainer)
    return lambda: schedule(trainer)
