"""Keeps a program's signal handlers apart from safecast's work.

Python runs a handler between any two steps of the main thread. What it raises there, such as a
timeout, would be caught as a failure of the compiler, a cure or a check, and be lost.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` tries each handler as an enum, slowly
import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Handler = Callable[[int, "FrameType | None"], object]
_SIGNALS = tuple(_signal.valid_signals()) if os.name == "posix" else ()
_SIGACTION_BYTES = 256


class _Interruption(BaseException):
    """Carries a handler's error past each `except Exception`."""


class _Thread(threading.local):
    is_relaying = False
    waiting: dict[int, Callable[[], object]] | None = None


_thread = _Thread()


@contextlib.contextmanager
def handlers_errors_pass() -> Iterator[None]:
    """What a handler raises within is raised from here, whatever catches errors in between."""
    if _thread.is_relaying:
        yield
        return
    relays, error = {}, None
    try:
        _thread.is_relaying = True
        with contextlib.suppress(ValueError):  # not the main thread, so no handler runs in it
            for number, handler in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True):
                if callable(handler) and handler is not _signal.default_int_handler:
                    relays[number] = functools.partial(_relay, handler)
                    _set_handler(number, relays[number])
        yield
    except _Interruption as interruption:
        (error,) = interruption.args
    finally:
        _thread.is_relaying = False
        with contextlib.suppress(ValueError):
            for number, relay in relays.items():
                if _signal.getsignal(number) is relay:
                    _set_handler(number, *relay.args)
    if error is not None:
        raise error


@contextlib.contextmanager
def handlers_wait() -> Iterator[None]:
    """Around a run that bends arithmetic or undoes changes, and would do so to a handler too."""
    if _thread.waiting is not None:
        yield
        return
    with handlers_errors_pass(), contextlib.ExitStack() as stack:
        _thread.waiting = waiting = dict[int, Callable[[], object]]()
        try:
            yield
        finally:
            _thread.waiting = None
            for handle in reversed(waiting.values()):
                stack.callback(handle)


def _relay(handler: Handler, number: int, frame: FrameType | None) -> None:
    if _thread.waiting is not None:
        _thread.waiting[number] = functools.partial(_relay, handler, number, frame)
    elif not _thread.is_relaying:  # in a forked child, or the program has kept it
        handler(number, frame)
    else:
        try:
            _thread.is_relaying = False  # the handler may compile, and catch errors, by itself
            handler(number, frame)
        except Exception as error:
            raise _Interruption(error) from None
        finally:
            _thread.is_relaying = True


def _set_handler(number: int, handler: Any) -> None:
    """In Python's table alone. `signal.signal` also undoes `siginterrupt`, and a handler in C."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    ctypes.pythonapi.sigaction(number, None, action)
    _signal.signal(number, handler)
    ctypes.pythonapi.sigaction(number, action, None)
