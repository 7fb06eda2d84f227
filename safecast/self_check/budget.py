"""The share of the process's time that checks may take, but for each program's first one."""

from __future__ import annotations

import os
import threading

from safecast import _clock

_LEAST_ADVANCE, _MOST_ADVANCE, _ADVANCE_SHARE = 0.3, 1.0, 0.02
_MOST_LOAN = 2.0
_ADVANCE_OF_A_PROGRAM = 0.005
"""Each uses up so much, or a script of many small ones would pay for their first checks twice."""
RESERVE_SECONDS = 0.2
"""Of the advance, which a mere sample leaves to checks that are likelier to find a fault."""
_SAVINGS = 0.15
"""What samples can save, beside the cost of the dearest. Else a loop would pay at once for all
that a compile or a pause has earned."""
_PATIENCE_SECONDS = 5.0
_LOOKING_SHARE, _LOOKING_SECONDS = 0.25, 0.1
"""The part of the budget for looking at calls between checks, and how much of it can be saved."""


class Budget:
    _for_looks: float
    _filled: float
    _most_saved: float
    _saved_at: float

    def __init__(self) -> None:
        self.share = 0.0
        self.is_paused = False
        """Nothing is checked, though programs stay healed."""
        self.is_thorough = False
        """Each program's first sample is free, and may take much time and memory."""
        self._start_anew()
        os.register_at_fork(after_in_child=self._start_anew)

    @property
    def credit(self) -> float:
        """In seconds. A check may overdraw it, and the next then waits longer."""
        return self.share * (_clock.now() - self._start) - self._spent

    @property
    def has_room(self) -> bool:
        return self._has_earned(0)

    def affords(self, seconds: float) -> bool:
        """With an advance, since a process that has just begun has earned nothing."""
        advance = _LEAST_ADVANCE + _ADVANCE_SHARE * (_clock.now() - self._start)
        advance = min(max(advance - _ADVANCE_OF_A_PROGRAM * self.programs, 0), _MOST_ADVANCE)
        return self.share > 0 and seconds <= self.credit + advance

    def lends(self, seconds: float) -> bool:
        """For a check that is of no use later."""
        return self.share > 0 and seconds <= self.credit + _MOST_LOAN

    def affords_sample(self, seconds: float, reserve: float = RESERVE_SECONDS) -> bool:
        return self.affords(seconds + reserve) and seconds <= self._savings()

    def spend(self, seconds: float) -> None:
        with self._lock:
            self._spent += seconds
            self._saved = self._savings() - seconds

    def is_turn_of(self, program: object, seconds: float = 0) -> bool:
        """Programs queue, or the first one of each step would take all. The first waits until its
        `seconds` are earned. One that has stopped asking loses its place."""
        with self._lock:
            now = self._queue[id(program)] = _clock.now()
            while now - self._queue[first := next(iter(self._queue))] > _PATIENCE_SECONDS:
                del self._queue[first]
            is_earned = self._has_earned(seconds)
            self._most_saved = max(self._most_saved, _SAVINGS + seconds)
            if is_turn := first == id(program) and is_earned:
                del self._queue[first]
            return is_turn

    def pay_for_look(self, seconds: float) -> bool:
        """For a look at a call that is not checked. False once there is no more for that."""
        # A longer one has met a pause, as of the garbage collector, and would stop all for minutes.
        self._for_looks -= min(seconds, _LOOKING_SECONDS)
        return self._for_looks > 0 or self.seconds_for_looks() > _LOOKING_SECONDS / 100

    def seconds_for_looks(self) -> float:
        now = _clock.now()
        earned = min(self.looking_share * (now - self._filled), _LOOKING_SECONDS - self._for_looks)
        self._for_looks, self._filled = self._for_looks + earned, now
        self.spend(earned)
        return self._for_looks

    @property
    def looking_share(self) -> float:
        return 0 if self.is_paused else _LOOKING_SHARE * self.share

    def _has_earned(self, seconds: float) -> bool:
        return self.share > 0 and not self.is_paused and min(self.credit, self._savings()) > seconds

    def _savings(self) -> float:
        with self._lock:
            since, self._saved_at = self._saved_at, _clock.now()
            self._saved = min(self._saved + self.share * (self._saved_at - since), self._most_saved)
            return self._saved

    def _start_anew(self) -> None:
        self._start, self._spent, self._lock = _clock.now(), 0.0, threading.RLock()
        self._for_looks, self._filled = _LOOKING_SECONDS, self._start
        self._saved, self._most_saved, self._saved_at = _SAVINGS, _SAVINGS, self._start
        self.programs = 0
        self._queue: dict[int, float] = {}


BUDGET = Budget()
