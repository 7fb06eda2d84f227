"""Runs the user's program under the recorder, and watches over it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from safecast.diagnose.recording import CALLS_VARIABLE, Busy, Recording
from safecast.guard.children import RECORDING_VARIABLE, STARTUP_FOLDER
from safecast.guard.settings import Settings
from safecast.sandbox import describe_exit
from safecast.sandbox.session import Session

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]
    """What follows `python`."""
    settings: Settings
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
        return describe_exit(self.returncode)


def run_recorded(launch: Launch, recording: Recording, seconds: float, session: Session) -> Ending:
    path = [STARTUP_FOLDER, os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        **launch.settings.to_environment(),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        RECORDING_VARIABLE: str(recording.folder),
        CALLS_VARIABLE: " ".join(map(str, launch.calls)),
    }
    deadline = time.monotonic() + seconds
    with session.process(
        [sys.executable, *launch.arguments], environment, launch.output
    ) as process:
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                returncode = process.wait(_POLL_SECONDS)
                return Ending(returncode, recording.busy() if returncode else ())
            if stuck := [b for b in recording.busy() if time.time() - b.since > session.hang_after]:
                return Ending(None, stuck)
        return Ending(None)
