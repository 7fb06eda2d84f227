"""Brings calls back from JAX's C++ dispatch now and then, so that some can be checked.

C++ remembers for each key whether to run an executable itself or to call Python, and never asks
again. Clearing its cache could free an entry that another thread is comparing. So the key holds an
epoch instead. In an even one, resting programs take the fast path. A timer opens a window, the odd
epoch after it, in which they all come through Python. A new pair makes C++ ask again.
"""

from __future__ import annotations

import threading

from safecast import _clock
from safecast.frameworks.jax import private
from safecast.self_check.budget import BUDGET
from safecast.self_check.schedule import REST_SECONDS

_SECONDS_OF_A_CALL, _SECONDS_OF_AN_ARGUMENT = 150e-6, 10e-6
"""What dispatch in Python adds, most of which lies outside the tap."""
_SHORTEST_WINDOW, _LONGEST_MULTIPLE = 1.5e-3, 64
_RENEWAL_SECONDS = 0.25


def seconds_in_python(call: private.Invocation) -> float:
    return _SECONDS_OF_A_CALL + _SECONDS_OF_AN_ARGUMENT * call.argument_count


class FastPath:
    def __init__(self) -> None:
        self.epoch = 0
        self._lock = threading.Lock()
        self._stop: threading.Event | None = None
        self._window_left = self._renewed = 0.0

    def start(self) -> None:
        with self._lock:
            if self._stop is None and BUDGET.share and private.jit_key_setter():
                self._stop = stop = threading.Event()
                threading.Thread(None, self._open_windows, "safecast", [stop], daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            if self._stop:
                self._stop.set()
            self._stop = None
            self._set(self.epoch & ~1)

    def renew(self, is_urgent: bool) -> bool:
        """It costs each function one slow call, so what is not urgent may have to wait."""
        with self._lock:
            if is_allowed := is_urgent or _clock.now() > self._renewed + _RENEWAL_SECONDS:
                self._renewed = _clock.now()
                self._set((self.epoch | 1) + 1)
            return is_allowed

    def pay_for(self, call: private.Invocation) -> None:
        """For a call that only a window has brought back."""
        BUDGET.spend(seconds := seconds_in_python(call))
        with self._lock:
            self._window_left -= seconds
            if self._window_left <= 0:
                self._set(self.epoch & ~1)

    def _open_windows(self, stop: threading.Event) -> None:
        count = 0
        while not stop.wait(REST_SECONDS):
            with self._lock:
                if BUDGET.has_room and not stop.is_set():
                    # Few are long, to reach a program that follows hundreds of others.
                    count += 1
                    self._window_left = _SHORTEST_WINDOW * min(count & -count, _LONGEST_MULTIPLE)
                    self._set(self.epoch | 1)

    def _set(self, epoch: int) -> None:
        if epoch != self.epoch and (set_key := private.jit_key_setter()):
            self.epoch = epoch
            set_key(epoch)


FAST_PATH = FastPath()
