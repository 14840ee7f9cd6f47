"""Serves the drop-ins under the names of the libraries that they replace."""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from xbackend._core.import_hooks import when_imported
from xbackend.dropin import _espnet_remedies
from xbackend.errors import BackendBrokenError

# Old module -> its drop-in. `chainer_ctc` is only the package around one.
_ALIASES = {
    "warpctc_pytorch": "warpctc_pytorch",
    "warprnnt_pytorch": "warprnnt_pytorch",
    "chainer_ctc": None,
    "chainer_ctc.warpctc": "chainer_ctc",
}

# Each of ESPnet's prefix scorers -> the module that defines it, in new releases and in old ones.
ESPNET_SCORERS = {
    "CTCPrefixScore": ("espnet2.legacy.nets.ctc_prefix_score", "espnet.nets.ctc_prefix_score"),
    "CTCPrefixScorer": ("espnet2.legacy.nets.scorers.ctc", "espnet.nets.scorers.ctc"),
}
_ESPNET_DROP_IN = "xbackend.dropin.espnet"


class _AliasImporter(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _ALIASES:
            return None
        return ModuleSpec(name, self, is_package=_ALIASES[name] is None)

    def exec_module(self, module: ModuleType) -> None:
        if drop_in := _ALIASES[module.__name__]:
            source = getattr(importlib.import_module("xbackend.dropin"), drop_in)
            vars(module).update({name: getattr(source, name) for name in source.__all__})


_importer = _AliasImporter()
_unfinished: list[tuple[str, str, str]] = []


def _too_late(name: str) -> BackendBrokenError:
    return BackendBrokenError(
        f"{name} is imported already, so the code that uses it would keep the original. "
        "Call xbackend.dropin.install() before importing that code.",
        name=name,
    )


def _replace_scorer(home: str, name: str) -> None:
    names = vars(sys.modules[home])
    names[name] = importlib.import_module(_ESPNET_DROP_IN).replacement_for(names[name])


def _replace_function(home: str, drop_in: str, name: str) -> None:
    module = getattr(importlib.import_module("xbackend.dropin"), drop_in)
    if hasattr(module, name):
        vars(sys.modules[home])[name] = getattr(module, name)
    else:  # Under `xbackend run`, the drop-in's own `import torch` may be the program's first.
        _unfinished.append((home, drop_in, name))


def finish_installing() -> None:
    while _unfinished:
        _replace_function(*_unfinished.pop())


def install(*, torch: bool = False, espnet: bool = False) -> None:
    """Make `import warpctc_pytorch`, `warprnnt_pytorch` or `chainer_ctc.warpctc` give the drop-ins.

    They take the place of installed originals. Call this at the top of the script, outside the
    `__main__` guard, so that every rank runs it.

    Args:
        torch: Also import PyTorch, and put `torch_functional.ctc_loss` in the place of
            `torch.nn.functional.ctc_loss`, which `torch.nn.CTCLoss` calls too. Code that has
            already run `from torch.nn.functional import ctc_loss` keeps the original.
        espnet: Also put `espnet.CTCPrefixScorer` and `espnet.CTCPrefixScore` in the place of
            ESPnet's prefix scorers, as ESPnet is imported.

    Example:
        >>> import xbackend as xb
        >>> xb.dropin.install()
        >>> from warpctc_pytorch import CTCLoss
        >>> CTCLoss is xb.dropin.warpctc_pytorch.CTCLoss
        True
    """
    for name in _ALIASES:
        module = sys.modules.get(name)
        if module is not None and getattr(module, "__loader__", None) is not _importer:
            raise _too_late(name)
    scorers = [(home, name) for name, homes in ESPNET_SCORERS.items() for home in homes if espnet]
    for home, name in scorers:
        scorer = getattr(sys.modules.get(home), name, None)
        if scorer is not None and scorer.__module__ != _ESPNET_DROP_IN:
            raise _too_late(home)
    for home, name in scorers:
        when_imported(home, functools.partial(_replace_scorer, home, name))
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    if torch:
        _replace_function("torch.nn.functional", "torch_functional", "ctc_loss")


def install_all() -> None:
    """What `xbackend run` does. It imports no framework that the program does not."""
    install(espnet=True)
    when_imported("torch", functools.partial(install, torch=True), "drop-ins")
    where = "torchaudio.functional.functional", "torchaudio_functional", "rnnt_loss"
    when_imported(where[0], functools.partial(_replace_function, *where))
    _espnet_remedies.install()
