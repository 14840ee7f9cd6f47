"""Choosing the backend and the devices: command-line flags, and `pick`."""

import argparse
import pkgutil
import re
from typing import Any, TypeVar

from xbackend._core import registry
from xbackend._core.devices import format_devices, is_auto, parse_device
from xbackend.errors import ArgumentError, XBackendError

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)

_IMPORT_PATH = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def _backend_flag(text: str) -> str:
    try:
        return registry.canonical_name(text, "the value")
    except XBackendError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _devices_flag(text: str) -> str:
    try:
        return "auto" if is_auto(text) else format_devices(map(parse_device, text.split(",")))
    except XBackendError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _ngpu_flag(text: str) -> str:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no number of GPUs. Use 0 for the CPU.")
    return ",".join(f"cuda:{index}" for index in range(int(text))) or "cpu"


def _shares_flag(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more.")
    return int(text)


def add_arguments(parser: Parser) -> Parser:
    """Add `--backend`, `--devices`, `--ngpu` and `--shares` to a command line.

    They set `.backend` and `.devices`, to pass to `launch`, and `.shares`, for the `Updater`.
    `--ngpu 0` is the CPU.

    Args:
        parser: The program's own parser.

    Returns:
        `parser`.

    Example:
        >>> import argparse
        >>> import xbackend as xb
        >>> parser = xb.add_arguments(argparse.ArgumentParser())
        >>> parser.parse_args(["--backend", "torch", "--ngpu", "2"])
        Namespace(backend='pytorch', devices='cuda:0,cuda:1', shares=None)
    """
    group = parser.add_argument_group("backend and devices")
    group.add_argument(
        "--backend",
        type=_backend_flag,
        metavar="{chainer,pytorch}",
        help="default: $XBACKEND, else the only one installed",
    )
    where = group.add_mutually_exclusive_group()
    where.add_argument(
        "--devices",
        type=_devices_flag,
        default="auto",
        help="such as cpu,cpu or cuda:0,cuda:1 (default: every visible GPU, else one CPU)",
    )
    where.add_argument(
        "--ngpu",
        dest="devices",
        type=_ngpu_flag,
        default=argparse.SUPPRESS,
        metavar="N",
        help="use the first N GPUs; 0 is the CPU",
    )
    group.add_argument(
        "--shares",
        type=_shares_flag,
        metavar="N",
        help="cut each batch into N shares, for the same bits on any devices",
    )
    return parser


def pick(backend: str | None, **choices: Any) -> Any:
    """Choose a value by backend, without importing the other backend's code.

    Args:
        backend: The backend's name, or None for what `resolve_backend` gives.
        **choices: A value for each backend. A "module:name" string is imported when chosen.

    Returns:
        The choice for `backend`.

    Example:
        >>> import xbackend as xb
        >>> xb.pick("pytorch", chainer="chainer.links:Linear", pytorch="torch.nn:Linear")
        <class 'torch.nn.modules.linear.Linear'>
    """
    chosen = registry.resolve_backend(backend)
    by_backend = {
        registry.canonical_name(name, "A keyword of pick"): choice
        for name, choice in choices.items()
    }
    if chosen not in by_backend:
        raise ArgumentError(
            f"pick has choices for {sorted(by_backend)}, but the backend is {chosen!r}. "
            f"Add {chosen}=... or choose another backend."
        )
    choice = by_backend[chosen]
    if not (isinstance(choice, str) and _IMPORT_PATH.fullmatch(choice)):
        return choice
    module, _, name = choice.partition(":")
    # First, so that a missing framework is reported with its fix, not as the module's fault.
    registry.import_framework(chosen)
    try:
        return pkgutil.resolve_name(choice)
    except AttributeError as error:
        if error.name not in name.split("."):
            raise
        raise ArgumentError(
            f"pick({chosen}={choice!r}): module {module} has no {name!r}. Check the spelling."
        ) from error
