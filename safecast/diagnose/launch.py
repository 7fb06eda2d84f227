"""Runs the user's program under the recorder, and watches over it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safecast._inheritance import STARTUP_FOLDER
from safecast._settings import Settings
from safecast.diagnose.journal import CALLS_VARIABLE, FOLDER_VARIABLE, Busy, Journal

_RECORDER_FOLDER = str(Path(__file__).with_name("_startup"))
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]
    """What follows `python`."""
    settings: Settings
    hang_after: float
    calls: Sequence[int] = ()
    """To record beside the usual sample."""
    output: int | None = None
    """A descriptor for all that the program prints."""


@dataclass(frozen=True)
class Ending:
    returncode: int | None
    """None if the program was stopped."""
    unfinished: Sequence[Busy] = ()
    """What it died in, or hung in."""

    def __str__(self) -> str:
        if self.returncode is None:
            return (
                "was stopped, as one compile or call outlasted --hang-after"
                if self.unfinished
                else "was stopped at its share of the time budget"
            )
        if self.returncode < 0:
            return f"died ({signal.strsignal(-self.returncode)})"
        return f"exited with status {self.returncode}"


def run_recorded(launch: Launch, journal: Journal, seconds: float) -> Ending:
    path = [_RECORDER_FOLDER, STARTUP_FOLDER, os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        **launch.settings.to_environment(),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        FOLDER_VARIABLE: str(journal.folder),
        CALLS_VARIABLE: " ".join(map(str, launch.calls)),
    }
    deadline = time.monotonic() + seconds
    process = subprocess.Popen(
        [sys.executable, *launch.arguments],
        env=environment,
        stdout=launch.output,
        stderr=launch.output,
        start_new_session=True,  # a group of its own, to be ended as one
    )
    try:
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                returncode = process.wait(_POLL_SECONDS)
                return Ending(returncode, journal.busy() if returncode else ())
            if stuck := [b for b in journal.busy() if time.time() - b.since > launch.hang_after]:
                return Ending(None, stuck)
        return Ending(None)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
