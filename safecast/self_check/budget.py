"""The share of the process's time that checks may take once a program's first sample is done."""

from __future__ import annotations

import os
import threading
import time

_ADVANCE_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0


class Budget:
    def __init__(self) -> None:
        self.share = 0.0
        self.is_paused = False
        """Nothing is checked, though programs stay healed."""
        self._start_anew()
        os.register_at_fork(after_in_child=self._start_anew)

    @property
    def credit(self) -> float:
        """In seconds. A check may overdraw it, and the next then waits longer."""
        return self.share * (time.monotonic() - self._start) - self._spent

    @property
    def has_room(self) -> bool:
        return self.share > 0 and not self.is_paused and self.credit > 0

    def affords(self, seconds: float) -> bool:
        """With an advance, since a process that has just begun has earned nothing."""
        return self.share > 0 and seconds <= self.credit + _ADVANCE_SECONDS

    def spend(self, seconds: float) -> None:
        with self._lock:
            self._spent += seconds

    def is_turn_of(self, program: object) -> bool:
        """Programs queue, or the first one of each step would take all. One that has stopped
        asking loses its place."""
        with self._lock:
            now = self._queue[id(program)] = time.monotonic()
            while now - self._queue[first := next(iter(self._queue))] > _PATIENCE_SECONDS:
                del self._queue[first]
            if is_turn := first == id(program) and self.has_room:
                del self._queue[first]
            return is_turn

    def _start_anew(self) -> None:
        self._start, self._spent, self._lock = time.monotonic(), 0.0, threading.Lock()
        self._queue: dict[int, float] = {}


BUDGET = Budget()
