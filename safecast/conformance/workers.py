"""A child process that runs functions, so that an abort or a hang is a result and not the end."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, cast

T = TypeVar("T")

# Its own process group leaves Ctrl-C to the parent. A new session would also escape `nice`.
_START = (
    "import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[2:];"
    "from safecast.conformance.workers import _serve; _serve(int(sys.argv[1]))"
)
_OUTPUT_KEPT = 2000


class CallFailed(Exception):
    """A call in the worker gave no result."""


class Raised(CallFailed):
    """The function raised. The worker lives on."""

    def __init__(self, type_name: str, message: str) -> None:
        super().__init__(f"{type_name}: {message}")
        self.type_name = type_name


class Died(CallFailed):
    """The process ended. `output` is the end of what it printed."""

    def __init__(self, returncode: int, output: str) -> None:
        how = signal.strsignal(-returncode) if returncode < 0 else f"exit status {returncode}"
        super().__init__(f"process died ({how})")
        self.returncode = returncode
        self.output = output


class Hung(CallFailed):
    """The call outlasted its timeout, and the process was killed."""


class Worker:
    """Starts on the first call, and again after a death. For use by one thread at a time.

    `env` is laid over this process's environment.
    """

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self._env = dict(env or {})
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *args: Any, timeout: float | None = None) -> T:
        """Returns `function(*args)`, all picklable. A start counts against the timeout."""
        process = self._process or self._start()
        try:
            self._pipe.send((function, args))
            if not self._pipe.poll(timeout):
                raise Hung(f"no answer in {timeout:g} s")
            succeeded, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            returncode = process.wait()
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
            output = self._output.read().decode(errors="replace")
            self.close()
            raise Died(returncode, output) from None
        except BaseException:
            self.close()
            raise
        if not succeeded:
            raise Raised(*value)
        return cast(T, value)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()
            self._pipe.close()
            self._output.close()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                env={**os.environ, **self._env},
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )
        return self._process


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _serve(descriptor: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pipe = Connection(descriptor)
    while True:
        try:
            function, args = pipe.recv()
            pipe.send((True, function(*args)))
        except Exception as error:
            pipe.send((False, (type(error).__name__, str(error))))
