"""Which calls of a program are checked: a first sample, and then those that the budget allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from safecast import _clock
from safecast.self_check.budget import BUDGET, RESERVE_SECONDS

SAMPLED_CALLS = frozenset({1, 2, 4, 8, 16, 32})
REST_SECONDS = 1.0
_LAST_CALL = max(SAMPLED_CALLS)
_MOST_CHECKS = 2 * len(SAMPLED_CALLS)
_TRIALS = 3


@dataclass(frozen=True)
class Progress:
    """What a later process need not repeat."""

    calls: int = 0
    """The first sample is done up to this call."""
    blank: tuple[int, ...] = ()
    """The inputs that held one value throughout in every checked call."""
    trials: int = 0
    """How many more calls in a row a new variant must get right."""
    seconds: float = 0
    """What the first check of a process took."""


class Schedule:
    def __init__(self, progress: Progress, is_trace: bool = False) -> None:
        self.progress, self._is_trace = progress, is_trace
        self.calls = self._checks = 0
        """Only those calls count that `is_due` was asked of."""
        self.wake = 0.0
        """Until this `_clock.now()`, no call is due."""
        self.is_charged = False
        """The latest check is the budget's to pay."""
        self.seconds = progress.seconds
        """What the next check is likely to take."""
        self._is_urged = False

    @property
    def is_urgent(self) -> bool:
        return bool(self.progress.trials or self._is_urged)

    @property
    def is_resting(self) -> bool:
        progress = self.progress
        is_known = progress.calls >= _LAST_CALL and not progress.blank
        is_sampled = self.calls >= _LAST_CALL or self._checks >= _MOST_CHECKS or is_known
        is_done = is_sampled and not self.is_urgent
        return self.calls > 0 and (BUDGET.is_paused or is_done)

    def is_due(self, input_count: int, is_constant: Callable[[int], bool]) -> bool:
        now, self.is_charged = _clock.now(), self.is_resting
        self.calls += 1
        BUDGET.programs += self.calls == 1
        if BUDGET.is_paused:
            is_due = False
        elif self.is_charged:
            is_due = now >= self.wake and BUDGET.is_turn_of(self, self.seconds)
        elif is_due := self.progress.trials > 0:
            self.progress = replace(self.progress, trials=self.progress.trials - 1)
        elif is_due := self._is_urged:
            self._is_urged = False
        elif is_due := self._is_trace and self.calls == 2 and BUDGET.lends(self.seconds):
            self.is_charged = not BUDGET.is_thorough  # what a trace froze shows no earlier
        else:
            is_free = BUDGET.is_thorough or not self.progress.calls
            may_pay = BUDGET.affords(self.seconds)
            is_due = (is_free or may_pay) and self._is_sampled(input_count, is_constant, is_free)
            self.is_charged = not (is_due and is_free)
            is_due |= self.calls == 1 and may_pay
        if self.is_resting and now >= self.wake:
            self.wake = now + REST_SECONDS
        return is_due

    def begin_trials(self) -> None:
        self.progress, self.wake = replace(self.progress, trials=_TRIALS), 0

    def urge(self) -> None:
        """The next call is due, whatever the budget."""
        self._is_urged, self.wake = True, 0

    def _is_sampled(
        self, input_count: int, is_constant: Callable[[int], bool], is_free: bool
    ) -> bool:
        done = self.progress
        blank = tuple(filter(is_constant, done.blank if done.calls else range(input_count)))
        is_listed = self.calls in SAMPLED_CALLS and self.calls > done.calls
        reserve = 0 if self._is_trace else RESERVE_SECONDS
        is_listed &= is_free or BUDGET.affords_sample(self.seconds, reserve)
        if blank == done.blank and not is_listed:
            return False
        self._checks += 1
        self.progress = replace(done, calls=max(self.calls, done.calls), blank=blank)
        return True
