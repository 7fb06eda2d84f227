"""Run an unmodified script, module or command under the guard."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import select
import shutil
import signal
import sys

from safecast import _job
from safecast._errors import SafecastError
from safecast.cli import _shared
from safecast.guard import children
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings

_MOST_DESCRIPTORS = 4096
_PIDFD_OPEN = 434  # on every architecture; conda's Pythons are built without os.pidfd_open


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verify",
        action="store_const",
        const=True,
        help="make the self-check thorough, whatever that costs",
    )
    _shared.add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    command = _command(args) or [sys.executable, *_shared.program_arguments(args)]
    settings = Settings.from_environment(os.environ).with_arguments(
        ignore_table=args.ignore_table, verify=args.verify
    )
    if not settings.disable_all:
        load_table(settings)  # a bad rule file stops us here, not in the middle of the program
    if args.json:
        from safecast.cli.doctor import examine

        _shared.print_json(examine(settings, load_table(settings)), file=sys.stderr)
        sys.stderr.flush()
    children.export(settings)
    with contextlib.suppress(OSError):  # a full disk costs the summary, and no more
        folder, os.environ[children.SUMMARY_VARIABLE] = _job.new_folder(), str(os.getpid())
        _sum_up_after_exit(folder)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        # Becoming the program keeps its exit code, signals, tracebacks and __main__ as they are.
        os.execv(command[0], command)
    except OSError as error:
        raise SafecastError(f"{command[0]}: {error.strerror}") from None


def _command(args: argparse.Namespace) -> list[str] | None:
    """None if it is a script or module for this Python."""
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if args.module or not words or words[0].endswith(".py"):
        return None
    if os.path.isfile(words[0]):
        with contextlib.suppress(OSError), open(words[0], "rb") as file:
            start = file.readline(200)
            is_other_script = start.startswith(b"#!") and b"python" not in start
            if os.access(words[0], os.X_OK) and (is_other_script or start.startswith(b"\x7fELF")):
                return [os.path.abspath(words[0]), *words[1:]]
        return None
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    found = shutil.which(words[0], path=path)
    return [found, *words[1:]] if found else None


def _sum_up_after_exit(folder: str) -> None:
    """Leaves a process that prints the summary if the program could not: it is no Python, or it
    was killed. A grandchild, since the program may wait for all of its children."""
    if sys.platform != "linux":
        return
    if (program := ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0)) < 0:
        return
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
            os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            os.setsid()  # what is sent to the job's group must not end it
            os.closerange(0, 2)
            os.closerange(3, program)
            os.closerange(program + 1, _MOST_DESCRIPTORS)
            select.select([program], [], [])
            _job.print_summary(folder)
    finally:
        os._exit(0)
