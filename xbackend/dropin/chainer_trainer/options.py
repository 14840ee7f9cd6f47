"""An optimizer's options, as the Trainer's extensions expect to find them."""

from collections.abc import Callable
from typing import Any

from xbackend._core.state import in_proportion
from xbackend._training.updater import Updater, stepper_of

Options = list[dict[str, Any]]


class OptionsAsAttributes:
    """A PyTorch optimizer for extensions such as ExponentialShift, which get and set `.lr`."""

    def __init__(self, optimizer: Any) -> None:
        vars(self)["_optimizer"] = optimizer

    def __getattr__(self, name: str) -> Any:
        options = self._optimizer.param_groups[0]
        return options[name] if name in options else getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        groups = self._optimizer.param_groups
        if name not in groups[0]:
            raise AttributeError(
                f"The PyTorch optimizer has no option {name!r}. Its learning rate is 'lr'."
            )
        values = in_proportion([group["lr"] for group in groups], value) if name == "lr" else None
        for at, group in enumerate(groups):
            group[name] = values[at] if values else value


def numeric_options(updater: Updater[Any]) -> Options:
    return [
        {name: value for name, value in group.items() if isinstance(value, int | float)}
        for group in stepper_of(updater).optimizers.groups()
    ]


def postpone(updater: Updater[Any], initial: Options) -> Callable[[], None]:
    """Show `initial` again, and return what brings the loaded options back.

    When a Trainer starts, resumed or not, a shift takes the option that it finds as its base.
    """
    loaded = numeric_options(updater)
    for group, first in zip(stepper_of(updater).optimizers.groups(), initial, strict=True):
        group.update(first)

    def resume() -> None:
        for group, first, last in zip(
            stepper_of(updater).optimizers.groups(), initial, loaded, strict=True
        ):
            untouched = [name for name in first if name in last and group[name] == first[name]]
            group.update({name: last[name] for name in untouched})

    return resume
