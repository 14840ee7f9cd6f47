"""Lets a saved `torch.export` program find our operators. This file imports no framework."""

import contextlib
import importlib

from xbackend._core.import_hooks import when_imported


def _register() -> None:
    # A PyTorch that we cannot use must still import. The first use of the backend then says why.
    with contextlib.suppress(Exception):
        importlib.import_module(f"{__package__}.operators")


def install() -> None:
    """Register them as soon as PyTorch is imported."""
    when_imported("torch", _register, purpose="operator")
