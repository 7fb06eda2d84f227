"""A worker that is cheap to lose: it is forked from a process that has imported jax already."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Pipe
from typing import Any, cast

from safecast.conformance.workers import Died, Hung, Raised, Worker

_OUTPUT_KEPT = 2000
_FAILURES: Mapping[str, Callable[..., Exception]] = {"died": Died, "hung": Hung, "raised": Raised}


class Sandbox:
    """Like `Worker`, but a start does not count against a call's timeout."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._parent = Worker(env)
        self._is_idle = False

    def call(self, function: str, *args: Any, timeout: float) -> Any:
        """Calls a function of `compiler` by name, as this process does not import jax."""
        self._is_idle = False
        outcome, value = self._parent.call(_relay, function, args, timeout)
        self._is_idle = True
        if outcome in _FAILURES:
            raise _FAILURES[outcome](*value)
        return value

    def close(self) -> None:
        try:
            if self._is_idle:  # else the fork ends by itself, a moment after its parent
                self._parent.call(_end_fork)
        finally:
            self._parent.close()


class _Fork:
    current: _Fork | None = None

    def __init__(self, module: Any) -> None:
        self.pipe, theirs = Pipe()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.pipe.close()
                self._serve(module, theirs)
            finally:
                os._exit(1)
        theirs.close()

    def _serve(self, module: Any, pipe: Any) -> None:
        def exit_with_owner() -> None:
            os.read(0, 1)
            os._exit(1)

        threading.Thread(target=exit_with_owner, daemon=True).start()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(self.output.fileno(), stream.fileno())
        while True:
            function, args = pipe.recv()
            try:
                pipe.send(("returned", getattr(module, function)(*args)))
            except Exception as error:
                pipe.send(("raised", (type(error).__name__, str(error))))

    def end(self) -> tuple[int, str]:
        _Fork.current = None
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self.pipe, self.output:
            self.output.seek(max(0, self.output.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
            return status, self.output.read().decode(errors="replace")


def _relay(function: str, args: tuple[Any, ...], timeout: float) -> tuple[str, Any]:
    module = importlib.import_module("safecast.diagnose.compiler")
    fork = _Fork.current = _Fork.current or _Fork(module)
    with contextlib.suppress(EOFError, ConnectionError):
        fork.pipe.send((function, args))
        if fork.pipe.poll(timeout):
            return cast(tuple[str, Any], fork.pipe.recv())
        fork.end()
        return "hung", (f"no answer in {timeout:.0f} s",)
    return "died", fork.end()


def _end_fork() -> None:
    if _Fork.current:
        _Fork.current.end()
