"""A worker that is cheap to lose: it is forked from a server that has imported jax already.

The server is not a `Worker`, which has a thread: under QEMU, the fork of a process with threads
aborts when it starts one of its own.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from safecast.conformance.workers import Died, Hung, Raised

_START = (
    "import sys; sys.path[:] = sys.argv[2:];"
    "from safecast.diagnose.sandbox import _serve; _serve(int(sys.argv[1]))"
)
_OUTPUT_KEPT = 2000
_FAILURES: Mapping[str, Callable[..., Exception]] = {"died": Died, "hung": Hung, "raised": Raised}


class Sandbox:
    """Starts on the first call. A start does not count against the call's timeout."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._server: subprocess.Popen[bytes] | None = None

    def call(self, function: str, *args: Any, timeout: float) -> Any:
        """Calls a function of `compiler` by name, as this process does not import jax."""
        server = self._server or self._start()
        try:
            self._pipe.send((function, args, timeout))
            outcome, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise Died(server.returncode, "") from None
        except BaseException:
            self.close()
            raise
        if outcome in _FAILURES:
            raise _FAILURES[outcome](*value)
        return value

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            self._pipe.close()  # at which the server ends its fork, and then itself
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(5)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = Pipe()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                env={**os.environ, **self._env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the owner's to handle
            )
        return self._server


class _Fork:
    def __init__(self, module: Any, owner: Connection) -> None:
        self.pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self.pipe.close()
                owner.close()
                self._answer(module, theirs)
            finally:
                os._exit(1)
        theirs.close()

    def _answer(self, module: Any, pipe: Connection) -> None:
        os.dup2(self._output.fileno(), sys.stderr.fileno())
        while True:
            function, args = pipe.recv()
            try:
                pipe.send(("returned", getattr(module, function)(*args)))
            except Exception as error:
                pipe.send(("raised", (type(error).__name__, str(error))))

    def end(self) -> tuple[int, str]:
        os.kill(self._pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        with self.pipe, self._output as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
            return status, output.read().decode(errors="replace")


def _serve(descriptor: int) -> None:
    from safecast.diagnose import compiler

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    owner, fork = Connection(descriptor), None
    with contextlib.suppress(EOFError, OSError):
        while True:
            function, args, timeout = owner.recv()
            fork = fork or _Fork(compiler, owner)
            try:
                fork.pipe.send((function, args))
                if fork.pipe in wait([fork.pipe, owner], timeout):
                    answer = fork.pipe.recv()
                else:
                    fork.end()
                    answer, fork = ("hung", (f"no answer in {timeout:.0f} s",)), None
            except (EOFError, ConnectionError):
                answer, fork = ("died", fork.end() if fork else ()), None
            owner.send(answer)
            del args, answer  # they may be large
    if fork:
        fork.end()
    os._exit(0)
