"""Runs functions in a child process, so that an abort or a hang is a result and not the end.

A small server forks the worker, and forks another after each loss. It has no thread: under QEMU,
the fork of a process with threads aborts when it starts one of its own.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import pkgutil
import re
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any, ClassVar

from safecast._errors import Inconclusive, SafecastError, first_line
from safecast.judge import Kind, Verdict

# Its own process group leaves Ctrl-C to the owner. A new session would also escape `nice`.
_START = (
    "import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[3:];"
    "from safecast.sandbox import _serve; _serve(int(sys.argv[1]), sys.argv[2])"
)
# The self-check would heal the faults that are studied here, and they are no events of the user's.
_SWITCHED_OFF = {"SAFECAST_VERIFY": "0", "SAFECAST_EVENTS": "", "SAFECAST_JOB": ""}
_OUTPUT_KEPT = 2000
_LEAST_MEMORY_CAP = 4 * 2**30


class CallFailed(Inconclusive):
    """A call in the sandbox gave no result. If the compiler is to blame, `verdict` says how."""

    kind: ClassVar[Kind]

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.kind, str(self))


class Raised(CallFailed):
    """The function raised. The worker lives on. `is_refusal` is true of a plain SafecastError."""

    def __init__(self, type_name: str, message: str, is_refusal: bool) -> None:
        super().__init__(first_line(f"{type_name}: {message.strip()}"))
        self.message, self.is_refusal = message, is_refusal

    @property
    def verdict(self) -> Verdict:
        return Verdict("error", first_line(self.message, 300))


class Died(CallFailed):
    """The worker ended. `output` is the end of what it printed."""

    kind = "crash"

    def __init__(self, returncode: int, output: str) -> None:
        said = re.search(r"(LLVM ERROR|Check failed|Fatal).*", output)
        last_words = f": {said[0][:200]}" if said else ""
        super().__init__(f"the process {describe_exit(returncode)}{last_words}")
        self.returncode, self.output = returncode, output


class Hung(CallFailed):
    """The call outlasted its timeout, and the worker was killed."""

    kind = "hang"


def describe_exit(returncode: int) -> str:
    if returncode < 0:
        return f"died ({signal.strsignal(-returncode)})"
    return f"exited with status {returncode}"


def tail(output: IO[bytes], size: int = _OUTPUT_KEPT) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - size))
    return output.read().decode(errors="replace")


class Sandbox:
    """Starts on the first call. For use by one thread at a time.

    `env` is laid over this process's environment. The server imports `preload` once, for all its
    workers; leave it out where an import starts threads, and each worker imports for itself.
    A worker may take half of the machine's memory, or 4 GiB if that is more.
    """

    def __init__(self, env: Mapping[str, str] | None = None, preload: str = "") -> None:
        self._env, self._preload = dict(env or {}), preload
        self._server: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Any] | str, *args: Any, timeout: float) -> Any:
        """All is pickled. As "module:name", the function need not be imported here.

        Raises CallFailed, or the Inconclusive that the function raised.
        """
        server = self._server or self._start()
        try:
            self._pipe.send(timeout)
            self._pipe.send((function, args))
            error_type, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise Died(server.returncode, "") from None
        except BaseException:
            self.close()
            raise
        if error_type:
            raise error_type(*value)
        return value

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            self._pipe.close()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal.SIGKILL)
            server.kill()  # it may not have made its group yet
            server.wait()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = Pipe()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), self._preload, *sys.path],
                env={**os.environ, **self._env, **_SWITCHED_OFF},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        return self._server


class _Worker:
    def __init__(self, owner: Connection) -> None:
        self.pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self.pipe.close()
                owner.close()
                self._answer(theirs)
            finally:
                os._exit(1)
        theirs.close()

    def _answer(self, pipe: Connection) -> None:
        for descriptor in (1, 2):
            os.dup2(self._output.fileno(), descriptor)
        while True:
            request = pipe.recv_bytes()
            try:
                function, args = pickle.loads(request)
                del request  # it may be large
                function = pkgutil.resolve_name(function) if isinstance(function, str) else function
                pipe.send((None, function(*args)))
            except Exception as error:
                kind = type(error)
                if issubclass(kind, Inconclusive) and not issubclass(kind, CallFailed):
                    pipe.send((kind, [first_line(error)]))
                else:
                    pipe.send((Raised, [kind.__name__, str(error), kind is SafecastError]))

    def end(self) -> tuple[int, str]:
        os.kill(self._pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        with self.pipe, self._output as output:
            return status, tail(output)


def _set_limits() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    cap = max(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2, _LEAST_MEMORY_CAP)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or soft > cap:
        with contextlib.suppress(ValueError):  # macOS refuses it
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def _serve(descriptor: int, preload: str) -> None:
    _set_limits()
    if preload:
        with contextlib.suppress(Exception):  # the worker meets it again, and can tell
            importlib.import_module(preload)
    owner, worker = Connection(descriptor), None
    with contextlib.suppress(EOFError, OSError):
        while True:
            timeout = owner.recv()
            worker = worker or _Worker(owner)
            request = owner.recv_bytes()
            try:
                worker.pipe.send_bytes(request)
                del request
                if worker.pipe in wait([worker.pipe, owner], timeout):
                    answer = worker.pipe.recv_bytes()
                else:
                    worker.end()
                    answer, worker = pickle.dumps((Hung, [f"no answer in {timeout:.0f} s"])), None
            except (EOFError, ConnectionError):
                answer, worker = pickle.dumps((Died, worker and worker.end())), None
            owner.send_bytes(answer)
            del answer
    os.killpg(0, signal.SIGKILL)  # the owner is gone
