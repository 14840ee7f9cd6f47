"""Python imports this at the start of each process that a test starts.

Most such processes do little but import a framework, and a third of that time goes on searching it
for garbage. So the collector passes over whatever survives while many modules are being imported.
"""

import gc
import importlib.util
import sys

_modules = 0


def _freeze_during_imports(phase, _):
    global _modules
    if phase == "stop" and len(sys.modules) > _modules + 20:
        _modules = len(sys.modules)
        gc.freeze()


# Triton, which a CUDA build of PyTorch brings, reports at exit whatever was never collected.
if not importlib.util.find_spec("triton"):
    gc.callbacks.append(_freeze_during_imports)
