"""A command's sandboxes, processes, scratch files and time, which it lets go of however it ends."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safecast import _clock
from safecast._errors import Inconclusive
from safecast.sandbox import Hung, Sandbox, tail

# Outlives a SIGKILL of the command. At the end of its input, it ends the process group that it was
# last told of, and removes the folder.
_JANITOR = """
import contextlib, os, shutil, sys, time
for group in map(int, sys.stdin.readlines()[-1:]):
    with contextlib.suppress(OSError):
        if group:
            os.killpg(group, 9)
            time.sleep(0.2)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""
_OUTPUT_KEPT = 2**20  # a C++ compiler says much after the line that names its error


class OutOfTime(Exception):
    """The command's time budget is spent."""


class Session(contextlib.ExitStack):
    def __init__(
        self, seconds: float, hang_after: float, progress: Callable[[str], None] = lambda _: None
    ) -> None:
        super().__init__()
        self.hang_after, self.progress = hang_after, progress
        self.stopped_by: str | None = None
        self.allow(seconds)
        self._sandboxes: dict[object, Sandbox] = {}
        self._numbers = itertools.count()
        self._scratch = Path(tempfile.mkdtemp(prefix="safecast-"))
        self._janitor = self.enter_context(
            subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _JANITOR, self._scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,
            )
        )

    def allow(self, seconds: float) -> None:
        self._end = _clock.now() + seconds

    def time_left(self) -> float:
        """Raises OutOfTime if there is none."""
        if (seconds := self._end - _clock.now()) <= 0:
            raise OutOfTime
        return seconds

    def new_path(self, suffix: str = "") -> Path:
        return self._scratch / f"{next(self._numbers)}{suffix}"

    def call(
        self,
        function: Callable[..., Any] | str,
        *args: Any,
        timeout: float,
        env: Mapping[str, str] | None = None,
        preload: str = "",
    ) -> Any:
        """In a sandbox, of which there is one for each `env` and `preload`."""
        key = (preload, *sorted((env or {}).items()))
        if key not in self._sandboxes:
            self._sandboxes[key] = self.enter_context(Sandbox(env, preload))
        try:
            return self._sandboxes[key].call(
                function, *args, timeout=min(timeout, self.time_left())
            )
        except Hung:
            self.time_left()
            raise

    @contextlib.contextmanager
    def process(
        self, command: Sequence[str], env: Mapping[str, str], output: int | None
    ) -> Iterator[subprocess.Popen[bytes]]:
        """It and its children end with the block, or with this process should that be killed."""
        process = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
        try:
            print(process.pid, file=self._janitor.stdin, flush=True)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            print(0, file=self._janitor.stdin, flush=True)
            process.wait()

    def run(
        self, command: Sequence[str], timeout: float, env: Mapping[str, str]
    ) -> tuple[int | None, str]:
        """Its exit status, which is None if it outlasts `timeout`, and the end of its output."""
        with tempfile.TemporaryFile() as file, self.process(command, env, file.fileno()) as process:
            try:
                process.wait(min(timeout, self.time_left()))
            except subprocess.TimeoutExpired:
                self.time_left()
            return process.returncode, tail(file, _OUTPUT_KEPT)

    @contextlib.contextmanager
    def until_stopped(self) -> Iterator[None]:
        """Ends the block quietly at Ctrl-C, when time is up, or if a step is impossible."""
        try:
            yield
        except KeyboardInterrupt:
            self.stopped_by = "interrupt"
        except OutOfTime:
            self.stopped_by = "budget"
        except Inconclusive as failure:
            self.stopped_by = str(failure)
