"""Tries in a forked process what killed an earlier one. A graph cannot be sent to a new Python."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from safecast._events import Listeners, listen
from safecast.frameworks.torch import private
from safecast.sandbox import describe_exit

_SECONDS = 900


def crash_in_fork(step: Callable[[], object], *, in_new_thread: bool) -> str | None:
    """How a child ends that takes the step, or None if it lives.

    OpenMP's workers do not survive a fork, and only a new thread gets new ones.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork among threads
        child = os.fork()
    if child == 0:
        try:
            _take(step, in_new_thread)
        finally:
            os._exit(0)
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except BaseException:
        with contextlib.suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        raise
    if status == -signal.SIGALRM:
        return f"a process that tried it was still at it after {_SECONDS} s"
    return f"a process that tried it {describe_exit(status)}" if status else None


def _take(step: Callable[[], object], in_new_thread: bool) -> None:
    listen(Listeners())
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS)
    threads = torch.get_num_threads()

    def take() -> None:
        torch.set_num_threads(threads)
        with private.inductor_settings({"compile_threads": 1}):
            step()

    if in_new_thread:
        ThreadPoolExecutor(1).submit(take).result()
    else:
        take()
