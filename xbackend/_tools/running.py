"""`xbackend run`: starts a program so that it and its children have the drop-ins."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from xbackend.errors import ArgumentError

_STARTUP = str(Path(__file__).with_name("startup"))


def _command(program: str, arguments: Sequence[str]) -> list[str]:
    if program == "-m":
        if not arguments:
            raise ArgumentError("run -m got no module. Name one, such as espnet.bin.asr_train.")
        return [sys.executable, program, *arguments]
    local = os.path.abspath(program)
    if not os.path.exists(local):
        if not (found := shutil.which(program)):
            raise ArgumentError(f"There is no program {program}. Pass a script, or -m MODULE.")
        local = program = found
    if program.endswith(".py") or not shutil.which(local):
        return [sys.executable, program, *arguments]
    return [local, *arguments]


def run(words: Sequence[str]) -> NoReturn:
    """The program takes this process's place, and so gets its signals and gives its status."""
    if not words:
        raise ArgumentError("run got no program. Pass a script, or -m MODULE.")
    program, command = words[0], _command(words[0], words[1:])
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join(dict.fromkeys(filter(None, [_STARTUP, *others])))
    for name in {"SIGPIPE", "SIGXFSZ"} & vars(signal).keys():
        # Python ignores these, and a shell's pipelines would inherit that.
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execve(command[0], command, {**os.environ, "PYTHONPATH": path})
    except OSError as error:
        raise ArgumentError(
            f"Cannot run {program}: {error.strerror}. Check the #! of its first line."
        ) from error
