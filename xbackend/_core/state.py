"""The protocol of everything that a checkpoint saves and restores."""

from typing import Any, Protocol


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Plain values and arrays, in containers. The arrays may be the live ones."""

    def load_state_dict(self, state: Any, /) -> None:
        """Take what `state_dict` gave, or raise."""


def options_by_name(optimizer: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The options of each parameter, from the state of an optimizer."""
    return {name: group["options"] for group in optimizer["groups"] for name in group["parameters"]}


def in_proportion(rates: list[float], first: float) -> list[float]:
    """The groups' learning rates in the same ratios, once the first group's is `first`."""
    return [first * (each / rates[0] if rates[0] else 1.0) for each in rates]
