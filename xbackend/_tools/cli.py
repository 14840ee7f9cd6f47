"""The `xbackend` command."""

import argparse
import dataclasses
import io
import json
import os
import sys
from collections.abc import Sequence

from xbackend._core.version import name_and_version
from xbackend._tools import doctor, inspection, running
from xbackend.errors import XBackendError


def _doctor(options: argparse.Namespace) -> int:
    findings = []
    for finding in doctor.examine(options.backend, options.timeout):
        findings.append(finding)
        if not options.json:
            fix = f"\nFix: {finding.fix}" if finding.fix else ""
            text = f"{finding.check}: {finding.message}{fix}".replace("\n", "\n" + " " * 9)
            print(f"{finding.status:9}{text}", flush=True)
    statuses = [finding.status for finding in findings]
    healthy = "error" not in statuses
    if options.json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"ok": healthy, "findings": listed}, indent=2))
    else:
        print(f"\n{statuses.count('error')} error(s), {statuses.count('warning')} warning(s).")
    return 0 if healthy else 1


def _inspect(options: argparse.Namespace) -> int:
    print(inspection.describe(options.file))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xbackend")
    parser.add_argument("--version", action="version", version=name_and_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check = commands.add_parser("doctor", help="check that this machine can train")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")
    check.add_argument("--backend", metavar="{chainer,pytorch}", help="default: all installed")
    check.add_argument(
        "--timeout",
        type=float,
        default=doctor.TIMEOUT,
        metavar="SECONDS",
        help="the limit for each trial (default: %(default)g)",
    )
    check.set_defaults(run=_doctor)
    show = commands.add_parser("inspect", help="list what a checkpoint holds")
    show.add_argument("file")
    show.set_defaults(run=_inspect)
    start = commands.add_parser(
        "run",
        help="run a program with the drop-ins in place",
        usage="%(prog)s (-m MODULE | SCRIPT) [ARGS ...]",
    )
    start.add_argument("-m", metavar="MODULE", help="a module, as for python")
    start.add_argument("script", nargs="?", help="a Python script, or any executable")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # The program's arguments must not pass through argparse, which would drop a "--".
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        options = argparse.Namespace(run=lambda _: running.run(words[1:]))
    else:
        options = _parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names and `extra` may not fit its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = options.run(options)
        sys.stdout.flush()
    except XBackendError as error:
        print(f"xbackend: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python's last flush would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status
