"""The watch over eager calls: which of them are in sight, and which are checked.

Calls that are alike in op, dtypes, layouts and rough sizes are of one kind. The first of each kind
is checked, then a sample, and the first whose result is not finite. To see a call at all takes
some microseconds in Python. When the budget has no more for that, the ops that are called most are
left alone for a while, at no cost.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from safecast import _clock
from safecast._signals import handlers_errors_pass
from safecast.adapter import Detach
from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER
from safecast.frameworks.torch.run.non_finite import Lookout
from safecast.frameworks.torch.run.own_work import THREAD
from safecast.frameworks.torch.self_check.extensions import on_risky_extension
from safecast.frameworks.torch.self_check.safe_points import Alarm, Gate
from safecast.guard.settings import why_unguarded
from safecast.self_check.budget import BUDGET
from safecast.self_check.check import ProgramCheck, SelfCheck
from safecast.self_check.result import Layer
from safecast.self_check.schedule import REST_SECONDS, SAMPLED_CALLS

_WARM_SECONDS, _COLD_SECONDS = 8e-6, 1e-4
"""The way into Python and out of it, which cannot be timed here. It takes about twice the part that
is timed, and most where a model's kernels have emptied the CPU's caches."""
_SECONDS_OF_A_CHECK, _SECONDS_OF_A_BYTE = 3e-4, 2e-9
_WINDOW_SECONDS = 0.02
_SECONDS_OF_A_CHANGE = 0.01
"""At most, to put ops in or out of sight. A longer one has met a pause that the program had coming,
as when glibc merges the blocks that a hot loop has freed."""
_SAMPLING_SHARE = 0.25
"""Of the budget, for checking the same kinds again."""
_MOST_KINDS = 256
"""For each op."""


def seconds_since(start: float) -> float:
    """What a look at a call has cost the program, if it began then and the kernel is next."""
    timed = _clock.now() - start
    return timed + min(max(_WARM_SECONDS, 2 * timed), _COLD_SECONDS)


@dataclass(eq=False)
class Kind:
    check: ProgramCheck
    seconds: float
    """What its next check is likely to take."""
    calls: int = 0
    checks: int = 0
    wake: float = 0
    route: str = ""
    lookout: Lookout = field(default_factory=Lookout)


class KernelWatch:
    """Decides which ops are in sight."""

    def __init__(self, self_check: SelfCheck) -> None:
        self.self_check, self.gate = self_check, Gate()
        self.round_seconds = 0.0
        """What it takes to check each kind once."""
        self.is_resting = self._is_over = False
        self._ops: list[Watched] = []
        self._alarm, self._lock = Alarm(self.wake), threading.Lock()
        self._since = self._wake = _clock.now()
        self._allowance = 0.0
        """What the ops that stay in sight may cost during this rest."""

    def attach(self, *sources: Callable[[KernelWatch], Iterable[Watched]]) -> Detach:
        count_unchecked = functools.partial(self.self_check.count_unchecked, layer="kernel")
        if private.CPU_KEY != "CPU":
            count_unchecked("eager kernels", "that takes torch 2.9")
            return lambda: None
        if reason := why_unguarded("cuda", self.self_check.guard.devices):
            private.at_cuda_start(lambda: count_unchecked("each eager kernel", reason, "cuda"))
        self._ops = [op for source in sources for op in source(self)]
        unwrap = on_risky_extension(self._give_way_to)
        with self.gate.while_others_rest():  # else it is a risk taken once, as for a rule
            self._set(self._ops)

        def detach() -> None:
            unwrap()
            self._end()

        return detach

    def pay(self, seconds: float) -> None:
        if self.self_check.is_on_demand:
            return
        if self.is_resting:
            BUDGET.pay_for_look(seconds)
            self._allowance -= seconds
            if self._allowance < 0 or _clock.now() > self._wake:
                self.wake()
        elif not BUDGET.pay_for_look(seconds):
            self._rest()

    def wake(self) -> None:
        with self._changing() as may_change:
            if may_change and BUDGET.looking_share and BUDGET.seconds_for_looks() > 0:
                self.is_resting, self._since = False, _clock.now()
                self._set(self._ops)
            elif not self._is_over:
                self._sleep(may_change)  # an op that was left in sight may have grown hot since

    def _rest(self) -> None:
        with self._changing() as may_change:
            self.is_resting = True
            self._sleep(may_change)

    def _cheapest(self) -> list[Watched]:
        """Of the ops in sight, as many as leave half of the share. Their count starts anew."""
        now, kept = _clock.now(), []
        allowed, self._since = BUDGET.looking_share / 2 * (now - self._since), now
        for op in sorted(self._ops, key=lambda op: op.seconds):
            allowed -= op.seconds
            kept += [op] * (op.is_in_sight and (allowed >= 0 or op.is_convicted))
            op.seconds = 0
        return kept

    def _sleep(self, may_change: bool) -> None:
        if may_change:
            self._set(self._cheapest())
        share = BUDGET.looking_share
        debt = _WINDOW_SECONDS - BUDGET.seconds_for_looks() if may_change else 0
        seconds = min(max(debt / share, REST_SECONDS), 60) if share else REST_SECONDS
        self._wake = _clock.now() + seconds
        self._allowance = _WINDOW_SECONDS + share / 2 * seconds if may_change else math.inf
        if share and not self._is_over:
            self._alarm.set(seconds)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[bool]:
        start = _clock.now()
        if self._is_over or not self._lock.acquire(blocking=False):
            yield False
            return
        paid_until = math.inf
        try:
            with self.gate.while_others_rest() as is_safe:
                paid_until = _clock.now() + _SECONDS_OF_A_CHANGE
                yield is_safe
        finally:
            self._lock.release()
            BUDGET.spend(min(_clock.now(), paid_until) - start)

    def _set(self, ops: list[Watched]) -> None:
        wanted = set(ops)
        for op in self._ops:
            op.set_in_sight(op in wanted and not self._is_over)
        DISPATCHER.unregister_idle()

    def _give_way_to(self, extension: str) -> None:
        reason = f"the extension {extension} may call them from threads that must not wait"
        self.self_check.count_unchecked("eager kernels", reason, layer="kernel")
        self._end()

    def _end(self) -> None:
        self._is_over = True
        self._alarm.cancel()
        for op in self._ops:
            op.set_in_sight(False)
        with self.gate.while_others_rest() as is_safe:
            if is_safe:
                DISPATCHER.unregister_idle()


class Watched(ABC):
    """Calls that go in and out of sight together, and the sampling of their kinds."""

    layer: Layer = "kernel"

    def __init__(self, watch: KernelWatch, device: str) -> None:
        self._watch, self._device = watch, device
        self._kinds: dict[Any, Kind] = {}
        self.seconds = 0.0
        """Spent on looking at its calls since the watch last rested."""
        self.is_convicted = self.is_in_sight = False

    def set_in_sight(self, is_in_sight: bool) -> None:
        if is_in_sight != self.is_in_sight:
            self.is_in_sight = is_in_sight
            self._turn(is_in_sight)
            for kind in () if is_in_sight else self._kinds.values():
                kind.check.enter_fast_path()

    @abstractmethod
    def _turn(self, is_in_sight: bool) -> None: ...

    def _add_kind(self, key: Any, name: str, size: int | None) -> Kind | None:
        """`size` is of the bytes that a check goes through, and None if there can be none."""
        if len(self._kinds) >= _MOST_KINDS:
            return None
        check = self._watch.self_check.program(
            None, name, None, 1, layer=self.layer, device=self._device
        )
        kind = self._kinds[key] = Kind(
            check, _SECONDS_OF_A_CHECK + _SECONDS_OF_A_BYTE * (size or 0)
        )
        if size is None:
            check.report_unchecked("it has no independent route")
        else:
            self._watch.round_seconds += kind.seconds
        return kind

    def _is_due(self, kind: Kind, arguments: Any) -> bool:
        self_check = self._watch.self_check
        kind.calls += 1
        kind.check.count_call()
        if self._device != "cpu" and devices.is_capturing(devices.device_of(arguments)):
            return False
        if self_check.is_on_demand or BUDGET.is_paused:
            return self_check.is_on_demand and kind.calls in SAMPLED_CALLS
        if not kind.checks:
            return self_check.is_thorough or self.is_convicted or BUDGET.affords(kind.seconds)
        if kind.calls in SAMPLED_CALLS:
            return BUDGET.affords_sample(kind.seconds)
        return _clock.now() > kind.wake and BUDGET.is_turn_of(self._watch, kind.seconds)

    @contextlib.contextmanager
    def _accounting(self, kind: Kind) -> Iterator[None]:
        watch, start = self._watch, _clock.now()
        try:
            yield
        finally:
            self.is_convicted |= kind.check.program.verdict == "wrong"
            seconds, kind.checks = _clock.now() - start, kind.checks + 1
            watch.round_seconds += seconds - kind.seconds
            share = _SAMPLING_SHARE * BUDGET.share
            round_length = watch.round_seconds / share if share else math.inf
            kind.seconds, kind.wake = seconds, start + max(REST_SECONDS, round_length)
            if not (watch.self_check.is_thorough and kind.checks == 1):
                BUDGET.spend(seconds)

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        before, THREAD.is_checking_kernel = THREAD.is_checking_kernel, True
        try:
            with handlers_errors_pass():
                yield
        finally:
            THREAD.is_checking_kernel = before

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        with self._pausing(), private.unobserved():
            yield
