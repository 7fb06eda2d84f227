"""Find the first difference between two runs that matters, and say which side is right.

Give two recordings, or --python and a script, which runs under this Python (a) and that one (b).
"""

from __future__ import annotations

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from safecast._errors import SafecastError, first_line, printable
from safecast.cli import _shared
from safecast.cli.record import add_cap
from safecast.compare import page
from safecast.compare.result import EXIT_CODES, Result
from safecast.compare.runs import compare
from safecast.record import launch

_STOPPED = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP)
_NEEDED = "archspec, ml_dtypes, numpy, packaging, safetensors, wrapt, xxhash"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] A B\n       %(prog)s [options] --python OTHER script.py ..."
    parser.add_argument("--python", metavar="OTHER", help="record the script here and under OTHER")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with a plot")
    add_cap(parser)
    _shared.add_script_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.python:  # options may follow the recordings
        parser = argparse.ArgumentParser(prog="safecast compare")
        parser.add_argument("--json", action="store_true")
        parser.add_argument("--html", type=Path)
        parser.add_argument("folders", nargs=2, type=Path, metavar="RECORDING")
        parser.parse_intermixed_args(args.script, args)
    if args.html and not args.html.parent.is_dir():
        raise SafecastError(f"{args.html.parent}: no such folder")
    result = _run_both(args) if args.python else compare(*args.folders)
    if args.json:
        _shared.print_json(result.to_json())
    else:
        print(printable(f"{result.verdict}: {result.reason}"))
        _shared.print_columns(list(page.rows(result)), "  ")
    if args.html:
        try:
            args.html.write_text(page.html(result), "utf-8", "backslashreplace")
        except OSError as error:
            raise SafecastError(f"{args.html}: {error.strerror}") from None
    return EXIT_CODES[result.verdict]


def _run_both(args: argparse.Namespace) -> Result:
    arguments = _shared.program_arguments(args)
    if not (other := shutil.which(args.python)):
        raise SafecastError(f"{args.python}: no such Python")
    trial = subprocess.run(
        [other, "-c", f"import {_NEEDED}"], capture_output=True, text=True, check=False
    )
    if trial.returncode:
        problem = first_line(trial.stderr.strip().rpartition("\n")[2])
        raise SafecastError(f"{args.python} cannot record ({problem}); install safecast there")
    with (
        tempfile.TemporaryDirectory(prefix="safecast-") as scratch,
        _shared.signals_as_interrupts(),
    ):
        folders = Path(scratch, "a"), Path(scratch, "b")
        for python, folder in zip((sys.executable, other), folders, strict=True):
            code = launch.record(
                python, arguments, folder, args.cap, False, args.from_call, output=2
            )
            if code in _STOPPED:
                raise KeyboardInterrupt
        return compare(*folders)
