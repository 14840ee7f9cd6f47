"""Python imports this as it starts, in each process under `xbackend run`.

It waits for the first import that a drop-in concerns. Importing NumPy any sooner would slow every
helper script, and would come before a program's own setting of variables such as OMP_NUM_THREADS.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_CONCERNED = {"chainer", "chainermn", "chainerx", "chainer_ctc", "espnet", "espnet2", "torch"}
_CONCERNED |= {"warpctc_pytorch", "warprnnt_pytorch"}


class _FirstUse:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _CONCERNED:
            return None
        # The import system is iterating over the list, so it must not change in place.
        sys.meta_path = [each for each in sys.meta_path if each is not self]
        if importlib.util.find_spec("xbackend") is None:
            print(f"xbackend: {sys.executable} lacks xbackend, so no drop-ins.", file=sys.stderr)
            return None
        importlib.import_module("xbackend.dropin._aliases").install_all()
        return importlib.util.find_spec(name)


def _run_the_one_that_this_hides() -> None:
    others = [each for each in sys.path if each != os.path.dirname(__file__)]
    spec = PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _FirstUse())
    _run_the_one_that_this_hides()
