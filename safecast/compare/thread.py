"""Follows one thread's calls through both runs, until a difference matters.

Each value names the call that made it, so a difference is traced back: to data from outside, to
calls without a partner, or to a drift that earlier calls have begun. A call is judged on its own
recorded operands, so an early last bit spoils nothing after it.
"""

from __future__ import annotations

import math
import signal
import statistics
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from safecast.compare import distance
from safecast.compare.align import Block, aligned, key_of, paired
from safecast.compare.blame import COARSE_PRODUCTS, Blame, Pair
from safecast.compare.distance import Distance
from safecast.compare.judging import Judging
from safecast.compare.result import Difference, Drift, Result
from safecast.record.format import GENERATOR, NUMBER, OUTSIDE, Call
from safecast.record.reader import Journal
from safecast.sandbox import describe_exit

_UNPAIRED, _RESEEDED = -1.0, -2.0
"""In the place of a call's drift."""
_LEAST_DRIFT, _MOST_OPEN_ENDS = 1e-30, 64
_JUMP, _LASTING_JUMP, _CALLS_AFTER_JUMP = 1000, 30, 64
"""By what factor one call, and then all that follow it, must raise the drift to be in doubt."""
_SAMPLE_SECONDS, _MOST_SECONDS = 30.0, 90.0
"""Of judging: for calls that give no cause for doubt, and for all."""
_CRASHES = {
    -x for x in (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGBUS, signal.SIGFPE)
}


class _Found(Exception):
    """Its argument is the `Result`."""


@dataclass
class _Doubt:
    """A jump that could not be judged. It matters if the drift stays up."""

    result: Result
    level: float
    later: list[float]


class ThreadComparison:
    def __init__(self, journals: tuple[Journal, Journal], judging: Judging) -> None:
        self._journals, self._judging = journals, judging
        self._recordings = journals[0].recording, journals[1].recording
        self._drifts = array("d"), array("d")
        """By the number of each run's call."""
        self._blame, self._judged = Blame(journals, judging), Counter[Any]()
        self._why_unjudged = ""
        self._counts = Counter(compared=0, differing=0, judged=0, unpaired=0)
        self._series, self._recent = Drift(), deque[float](maxlen=_CALLS_AFTER_JUMP)
        self._level = 0.0
        """The highest that the median of recent drifts has been."""
        self._began: Difference | None = None
        self._doubt: _Doubt | None = None
        self._unpaired: tuple[list[Call], list[Call]] = [], []
        """The latest such calls."""
        self._open_ends: dict[tuple[int, int], tuple[Block, float | None]] = {}
        """By side and number: the last of some calls without partners, which no later call has
        read, and whose result the other run lacks."""
        self._draws: dict[int, Difference] = {}
        """By the calls of run a that hold them: draws from other seeds, which may be dead."""

    def result(self) -> Result:
        try:
            for a, b in aligned(self._journals[0].calls(), self._journals[1].calls()):
                if isinstance(a, list) and isinstance(b, list):
                    self._take_block(a, b)
                elif isinstance(a, Call) and isinstance(b, Call):
                    self._take_pair((a, b))
            result = self._at_end()
        except _Found as found:
            (result,) = found.args
            if (first := result.first) and first.size and first.calls[0] is not None:
                self._series.add(first.calls[0], first.size)
        return replace(result, drift=self._series.points(), counts=dict(self._counts))

    def _take_pair(self, pair: Pair) -> None:
        self._counts["compared"] += 1
        self._blame.count(pair[0])
        self._forget_draws(pair[0].replaced)
        drift = 0.0
        if [x.digest for x in pair[0].outputs] != [x.digest for x in pair[1].outputs]:
            drift = self._examine(pair)
        for side, call in enumerate(pair) if self._open_ends else ():
            for value in call.inputs:
                self._open_ends.pop((side, value.origin), None)
        for drifts in self._drifts:
            drifts.append(drift)

    def _examine(self, pair: Pair) -> float:
        """Gives the drift of outputs whose digests differ."""
        (a, b), distances = pair, dict[int, Distance | None]()
        for n, (x, y) in enumerate(zip(a.outputs, b.outputs, strict=False)):
            if x.digest != y.digest and n not in (*a.program.workspaces, *b.program.workspaces):
                distances[n] = distance.between(self._recordings, x, y)
                if (
                    (own := distances[n])
                    and not (own.relative or own.is_sampled)
                    and x.strides != y.strides
                ):
                    del distances[n]
        if not distances:
            return _LEAST_DRIFT
        known = [x for x in distances.values() if x]
        floats = [x for n, x in distances.items() if x and distance.is_inexact(a.outputs[n].dtype)]
        size = distance.joined(floats or known).relative if known else None
        before = self._trace_inputs(pair, size)
        if before == _RESEEDED:
            return before
        self._counts["differing"] += 1
        dtypes = (x.dtype for x in (*a.inputs, *a.outputs))
        allowed = max(distance.rounding_level(dtypes), _JUMP * before)
        whole = [x.relative for x in known if not x.is_sampled]
        is_broken = any(x.is_broken for x in known) and before < 1
        is_jump = is_broken or max([size or 0, *whole]) > allowed
        where = self._blame.at(pair, size)
        is_judged = self._judge(pair, list(distances), where, is_jump)
        if not is_judged and size is None and not self._began:
            raise _Found(self._blame.undecided(pair, where, "only digests were recorded"))
        if not is_judged and (is_broken or (size or 0) > allowed):
            self._take_jump(pair, where, is_certain=is_broken or not before)
        self._began = self._began or where
        self._follow(a.number, max(before, 0) if size is None else size)
        return max(before if size is None else size, _LEAST_DRIFT)

    def _trace_inputs(self, pair: Pair, size: float | None) -> float:
        """Gives the largest drift among them, unless they explain the difference."""
        (a, b), drift, drawn = pair, 0.0, list[Difference]()
        is_mixed = a.program.is_compiled
        for m, n in paired(a.inputs, b.inputs):
            x, y = a.inputs[m], b.inputs[n]
            drifts = [
                0.0 if v.origin == OUTSIDE else self._drifts[s][v.origin]
                for s, v in enumerate((x, y))
            ]
            if x.digest == y.digest:
                is_mixed |= x.dtype != GENERATOR
            elif x.dtype == GENERATOR or drifts[0] == _RESEEDED:
                drawn.append(self._draws.get(x.origin) or self._blame.at(pair, size))
            elif max(drifts) > 0 and _UNPAIRED not in drifts:
                drift, is_mixed = max(drift, *drifts), True
            else:
                gap = distance.between(self._recordings, x, y)
                if gap is None or gap.relative or gap.is_sampled or x.strides == y.strides:
                    drift = max(drift, self._trace_input(pair, size, m, gap, _UNPAIRED in drifts))
        if drawn and is_mixed:
            raise _Found(Result("inputs", "the random generator's state differs", first=drawn[0]))
        if drawn:
            self._draws[a.number] = drawn[0]
        return _RESEEDED if drawn else drift

    def _trace_input(
        self, pair: Pair, size: float | None, position: int, gap: Distance | None, is_unpaired: bool
    ) -> float:
        """For one that no paired call has moved."""
        value, relative = pair[0].inputs[position], gap.relative if gap else None
        dtype = "float32" if value.dtype == NUMBER else value.dtype
        allowed = max(distance.rounding_level([dtype]), min(_JUMP * self._level, COARSE_PRODUCTS))
        if is_unpaired:
            if (relative if relative is not None else size or 0) > max(
                allowed, distance.rounding_level(x.dtype for x in pair[0].outputs)
            ):
                raise _Found(self._blame.unpaired(self._unpaired, size))
            return max(relative or 0, _LEAST_DRIFT)
        # A result may have left the framework, and come back with its drift.
        is_float = distance.is_inexact(dtype) and (value.origin == OUTSIDE)
        if self._began and is_float and relative is not None and relative <= allowed:
            return max(relative, _LEAST_DRIFT)
        kind = "a number" if value.dtype == NUMBER else f"{value.dtype}{list(value.shape)}"
        reason = f"input {position}, {kind}, differs, and no op has caused that"
        raise _Found(Result("inputs", reason, first=self._blame.at(pair, relative or size)))

    def _judge(self, pair: Pair, positions: list[int], where: Difference, is_jump: bool) -> bool:
        """True if both sides are right, and compute the same."""
        (a, b), judging = pair, self._judging
        is_other_form = a.program.form != b.program.form
        if (
            is_other_form
            and (self._blame.is_same_setup or not a.program.is_compiled)
            and not self._is_near(pair)
        ):
            raise _Found(self._blame.other_program(pair, where))
        self._judged[key_of(a)] += 1
        is_sampled = self._judged[key_of(a)].bit_count() == 1 and judging.seconds < _SAMPLE_SECONDS
        if not (is_sampled or (is_jump and judging.seconds < _MOST_SECONDS)):
            self._why_unjudged = "the time for judging was spent"
            return False
        found = [judging.judge(side, call, positions) for side, call in enumerate(pair)]
        where.errors = found[0].error, found[1].error
        if any(each.verdict.is_wrong for each in found):
            self._counts["judged"] += 1
            raise _Found(self._blame.wrong(pair, positions, where, found))
        if unjudged := [each.verdict.detail for each in found if each.verdict.kind == "unchecked"]:
            self._why_unjudged = unjudged[0]
            return False
        if (
            is_other_form
            and a.program.is_compiled
            and judging.judge(0, a, positions, b).verdict.is_wrong
        ):
            raise _Found(self._blame.other_program(pair, where))
        self._counts["judged"] += 1
        return True

    def _is_near(self, pair: Pair) -> bool:
        """True of ops whose plain arguments differ only by a drift, or by a release's habits."""
        if pair[0].program.is_compiled:
            return False
        numbers = [_floats_in(call.program.form) for call in pair]
        if not self._blame.is_same_setup and numbers[0] == numbers[1]:
            return True
        share = min(_JUMP * self._level, COARSE_PRODUCTS) if self._began else 1e-12
        is_close = (math.isclose(x, y, rel_tol=share) for x, y in zip(*numbers, strict=False))
        return numbers[0] != numbers[1] and len(numbers[0]) == len(numbers[1]) and all(is_close)

    def _take_jump(self, pair: Pair, where: Difference, is_certain: bool) -> None:
        if pair[0].program.draws and is_certain:
            reason = "the same seed gives other random numbers"
            raise _Found(
                self._blame.by_setting(pair, where, "draws")
                or Result("setting", reason, None, where, None, "the release's random generator")
            )
        result = self._blame.undecided(pair, where, self._why_unjudged)
        if is_certain:
            raise _Found(self._blame.by_setting(pair, where, "anything") or result)
        self._doubt = self._doubt or _Doubt(result, self._level, [])

    def _follow(self, number: int, size: float) -> None:
        self._series.add(number, size)
        self._recent.append(size)
        if doubt := self._doubt:
            doubt.later.append(size)
            if len(doubt.later) == _CALLS_AFTER_JUMP:
                self._settle_doubt(doubt)
        elif len(self._recent) < _CALLS_AFTER_JUMP or number % 8 == 0:
            self._level = max(self._level, statistics.median(self._recent))

    def _settle_doubt(self, doubt: _Doubt) -> None:
        self._doubt = None
        if statistics.median(doubt.later) > max(_LASTING_JUMP * doubt.level, 1e-4):
            raise _Found(doubt.result)

    def _take_block(self, a: list[Call], b: list[Call]) -> None:
        self._unpaired, self._counts["unpaired"] = (a, b), self._counts["unpaired"] + len(a + b)
        self._forget_draws([origin for call in a for origin in call.replaced])
        for drifts, calls in zip(self._drifts, (a, b), strict=True):
            drifts.extend([_UNPAIRED] * len(calls))
        if not (a and b):
            if self._blame.is_same_setup:
                self._leave_open(None)
            return
        pair, gap = (a[-1], b[-1]), None
        if a[-1].outputs and b[-1].outputs:
            x, y = a[-1].outputs[0], b[-1].outputs[0]
            gap = Distance(0, 1) if x[:3] == y[:3] else distance.between(self._recordings, x, y)
            if gap and gap.relative <= max(distance.rounding_level([x.dtype]), _JUMP * self._level):
                if gap.relative and self._blame.is_same_setup:
                    raise _Found(self._blame.other_calls(self._unpaired, gap.relative))
                self._began = self._began or (
                    self._blame.at(pair, gap.relative) if gap.relative else None
                )
                return
        if a[0].line.text != b[0].line.text and self._blame.is_same_setup:
            raise _Found(self._blame.other_calls(self._unpaired, gap and gap.relative))
        self._leave_open(gap and gap.relative)

    def _leave_open(self, size: float | None) -> None:
        if len(self._open_ends) < _MOST_OPEN_ENDS:
            side = int(not self._unpaired[0])
            self._open_ends[side, self._unpaired[side][-1].number] = self._unpaired, size

    def _at_end(self) -> Result:
        if self._doubt:
            self._settle_doubt(self._doubt)
        is_left = [
            bool(calls) and calls[-1].number == len(self._drifts[side]) - 1
            for side, calls in enumerate(self._unpaired)
        ]
        for side, (journal, recording) in enumerate(
            zip(self._journals, self._recordings, strict=True)
        ):
            code, name = recording.returncode, "ab"[side]
            if code in _CRASHES and journal.unfinished:
                return self._blame.crash(side)
            if is_left[1 - side] and (code != 0 or recording.is_cut_short):
                ending = "was cut short" if code is None or not code else describe_exit(code)
                if not self._began:
                    return Result(
                        "undecided", f"all bits are equal until run {name} ends: it {ending}"
                    )
                return Result(
                    "undecided",
                    f"they differ by rounding until run {name} ends: it {ending}",
                    first=self._began,
                )
        self._forget_draws(self._journals[0].replaced)
        if self._draws:
            return Result(
                "inputs",
                "the random generator's state differs",
                first=next(iter(self._draws.values())),
            )
        if self._open_ends:
            return self._blame.unpaired(*next(iter(self._open_ends.values())))
        if (
            any(is_left)
            and not all(is_left)
            and len({x.line.text for x in self._unpaired[is_left[1]]})
            + len(self._unpaired[is_left[1]])
            > 4
        ):
            return self._blame.other_calls(self._unpaired, None)
        if self._began:
            return Result(
                "rounding", "the runs differ by no more than rounding explains", first=self._began
            )
        return Result("same", "every bit is equal")

    def _forget_draws(self, origins: Sequence[int]) -> None:
        dead = [self._draws[origin] for origin in origins if origin in self._draws]
        self._draws = (
            {n: x for n, x in self._draws.items() if not any(x is y for y in dead)}
            if dead
            else self._draws
        )


def _floats_in(form: Any) -> list[float]:
    if isinstance(form, (list, dict)):
        return [
            x
            for part in (form.values() if isinstance(form, dict) else form)
            for x in _floats_in(part)
        ]
    return [form] if isinstance(form, float) else []
