"""Finds moments at which kernels can be put into the dispatcher, or taken out.

Its table has no lock, so no other thread may be entering an op then.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterator

from safecast import _clock
from safecast.frameworks.torch import private

_TRIES, _QUIET_SECONDS, _MOST_WAIT = 10, 1e-3, 0.1


class Gate:
    """Holds other threads at their next watched kernel, while one of them changes the table."""

    def __init__(self) -> None:
        self.closed: threading.Event | None = None

    def wait(self) -> None:
        if closed := self.closed:
            closed.wait(_MOST_WAIT)

    @contextlib.contextmanager
    def while_others_rest(self) -> Iterator[bool]:
        """False if one keeps running. One that rests needs the GIL to go on to an op."""
        self.closed = closed = threading.Event()
        try:
            yield any(_others_rest() for _ in range(_TRIES))
        finally:
            self.closed = None
            closed.set()


def _others_rest() -> bool:
    others = [x.native_id for x in threading.enumerate() if x.ident != threading.get_ident()]
    if not others or sys.platform != "linux":
        return not others
    before = list(map(_cpu_time, others))
    _clock.sleep(_QUIET_SECONDS)
    return before == list(map(_cpu_time, others))


def _cpu_time(thread: int | None) -> int:
    """By Linux's number for its clock, since `pthread_getcpuclockid` crashes if it has ended."""
    with contextlib.suppress(OSError):
        return time.clock_gettime_ns(~(thread or 0) << 3 | 6)
    return 0


class Alarm:
    """Calls back in the main thread, between two of its bytecodes, as a signal's handler is."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._timer: threading.Timer | None = None
        _ALARMS.append(self)
        private.never_compile(Alarm.__bool__)

    def set(self, seconds: float) -> None:
        self.cancel()
        self._timer = timer = threading.Timer(seconds, self._ring)
        timer.name, timer.daemon = "safecast", True
        with contextlib.suppress(RuntimeError):  # Python is ending, or out of threads
            timer.start()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def __bool__(self) -> bool:
        self._callback()
        return False

    def _ring(self) -> None:
        # `PyObject_IsTrue` has the signature that is asked for, and lets a KeyboardInterrupt out.
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self))


_ALARMS: list[Alarm] = []
"""Python holds no reference to the argument of a pending call."""
