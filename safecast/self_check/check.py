"""The self-check's one loop: sample, judge, heal and remember."""

from __future__ import annotations

import contextlib
import math
import shlex
import sys
import threading
import timeit
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from safecast import _clock
from safecast._errors import (
    Inconclusive,
    KnownFaultError,
    SafecastError,
    SafecastWarning,
    error_summary,
)
from safecast._events import EventKind, emit, warn_at
from safecast.adapter import Detach, Guard
from safecast.guard.activation import cache_of
from safecast.guard.settings import Settings
from safecast.guard.user_line import as_shown, best_line
from safecast.judge import OUTCOMES, Verdict
from safecast.self_check import limits
from safecast.self_check.budget import BUDGET
from safecast.self_check.cache import CachedVerdict, VerdictCache
from safecast.self_check.result import CheckedProgram, CheckResult, Layer, clock
from safecast.self_check.schedule import Progress, Schedule
from safecast.table.load import SHIPPED
from safecast.table.measurements import digest

_MOST_CRASHES, _SECONDS_AFTER_CRASHES = 5, 3600
"""After so many deaths in a row in checks that a child survives, as of a limit on memory."""
_NOTABLE_SLOWDOWN, _TIMING_SECONDS = 2, 0.3
_NO_JUDGE_CAN_TELL = Verdict("undecided", "no judge can tell")
_UNREPEATABLE = "it does not repeat, so the cause is a race, unset memory or faulty hardware"
_ACCUSATIONS = {
    "compiler": "the compiler gets {} wrong",
    "tracing": "the compiler's tracing gets {} wrong",
    "kernel": "the kernel of {} is wrong",
    "derivative": "autograd gets {} wrong",
}
_counting = threading.RLock()

Judge = Callable[[], "Verdict | None"]
"""Gives None to leave the call to the next, dearer judge."""


SPOILED = Verdict(
    "undecided", "a plain run differs by giving NaN or inf for a number, so nothing is swapped"
)
ZERO_SIGN = Verdict("undecided", "it differs from a plain run only by the sign of a zero")
"""A program may lean on either difference, so neither convicts the compiler."""


class Uncheckable(Exception):
    """No call of the program can be checked. NotImplementedError says so of one call."""


@dataclass(frozen=True)
class Variants:
    """The other ways in which an adapter can run one program."""

    names: Iterable[str]
    """Cheapest first. Read only after a verdict of "wrong"."""
    is_right: Callable[[str], bool]
    use: Callable[[str], None]
    """Makes the variant serve this call and later ones."""
    run: Callable[[str], object] | None = None
    """Repeats this call without a trace, to time it. "" stands for the way that was wrong."""


@runtime_checkable
class SelfChecks(Protocol):
    def check_programs(self, self_check: SelfCheck) -> Detach:
        """Called after `Adapter.attach`."""


@dataclass(eq=False)
class SelfCheck:
    """The self-check of one framework under fixed settings."""

    framework: str
    guard: Guard
    settings: Settings
    results: CheckResult
    is_on_demand: bool = False
    """For `safecast.verify`: checks every call, remembers nothing, and neither warns nor raises."""
    _counted: set[tuple[str, str]] = field(default_factory=set)
    _setups: dict[str, str] = field(default_factory=dict)

    @property
    def heals(self) -> bool:
        return self.is_on_demand or self.settings.mode == "fix"

    @property
    def is_thorough(self) -> bool:
        return self.is_on_demand or BUDGET.is_thorough

    def program(
        self,
        fingerprint: str | None,
        name: str,
        line: str | None,
        size: int,
        is_part: bool = False,
        layer: Layer = "compiler",
        device: str = "cpu",
    ) -> ProgramCheck:
        """`fingerprint` is a hash of the program and its options, the same in every process.
        Without one, nothing is remembered. The calls of a part, such as a backward pass, are not
        counted."""
        program = CheckedProgram(name, best_line(line) or "unknown line", max(size, 1), layer=layer)
        is_kept = fingerprint is not None and not self.is_on_demand
        if is_kept and device not in self._setups:
            self._setups[device] = self._setup(device)
        cache = VerdictCache(digest([self._setups[device], fingerprint])) if is_kept else None
        return ProgramCheck(self, program, cache, is_part or layer != "compiler", device)

    def count_unchecked(
        self, name: str, reason: str, device: str = "cpu", layer: Layer = "compiler"
    ) -> None:
        """For a program or call that the adapter cannot follow."""
        if (name, reason) not in self._counted:
            self._counted.add((name, reason))
            check = self.program(None, name, None, 1, layer=layer, device=device)
            check.report_unchecked(reason)
            if layer == "kernel":
                self.results._gaps.append(check.program)

    def count_kernel(self, name: str, verdict: Verdict) -> None:
        """For a library's routine that is checked along with its program, and not wrong."""
        if verdict.outcome != "right":
            self.count_unchecked(name, verdict.detail, layer="kernel")
        elif (name, "") not in self._counted:
            self._counted.add((name, ""))
            self.program(None, name, None, 1, layer="kernel").report(verdict)

    def _setup(self, device: str) -> str:
        """A verdict holds for one compiler, device and set of cures."""
        from safecast.table.write import as_data

        facts = self.guard.facts(device)
        rules = self.guard.active_rules(facts) if self.guard.cures else ()
        cures = [r.id if r.source.startswith(str(SHIPPED)) else as_data(r) for r in rules]
        table = (SHIPPED / "table.json").read_text()
        return digest([cache_of(self.framework, facts).setup, table, cures])


class ProgramCheck:
    """Not thread-safe: the adapter lets one call through at a time, but for those before `wake`."""

    def __init__(
        self,
        self_check: SelfCheck,
        program: CheckedProgram,
        cache: VerdictCache | None,
        is_part: bool = False,
        device: str = "cpu",
    ) -> None:
        self.device = device
        self._self_check, self.program, self._cache = self_check, program, cache
        stored = cache.read() if cache else None
        self._earlier = stored[0] if stored else None
        is_wrong = self._earlier and self._earlier.verdict == "wrong"
        self._state = self._earlier if self._earlier and is_wrong else CachedVerdict()
        progress = stored[1] if stored else Progress()
        self._schedule = Schedule(progress, program.layer == "tracing")
        self._totals = Counter[str]() if is_part else self_check.results._totals
        self._refusal, self._is_repeatable = "", True
        self._is_stopped = self._is_on_fast_path = False
        self._unchecked_calls, self._last_check = 0, 0.0
        self._born, self._looking_seconds, self._setup_seconds = _clock.now(), 0.0, 0.0
        self.is_watched = BUDGET.looking_share > 0 and not self_check.is_on_demand
        """Calls that are not checked are worth a look for NaN and inf, for `look` to pay."""

    @property
    def variant(self) -> str:
        """How to compile the program, if not in the usual way."""
        return self._state.variant if self._self_check.heals else ""

    @property
    def fault(self) -> str:
        """The kind of verdict that the usual way to compile it got, if a wrong one."""
        return self._state.fault

    @property
    def is_over(self) -> bool:
        """True if no call will ever be due again."""
        return self._is_stopped and not self._refusal

    @property
    def is_resting(self) -> bool:
        """True while calls may take the framework's fast path."""
        return self.is_over or (not self._refusal and self._schedule.is_resting)

    @property
    def can_wait(self) -> bool:
        """True if its next check would be a mere sample."""
        return not (self._refusal or self._self_check.is_thorough or self._schedule.is_urgent)

    @property
    def wake(self) -> float:
        """Before this `_clock.now()`, `count_call` may take the place of `is_due`."""
        return math.inf if self.is_over else 0 if self._refusal else self._schedule.wake

    def pay_for_look(self, seconds: float) -> None:
        """When the budget runs dry, only those stay watched whose calls are long or rare."""
        self._looking_seconds += seconds
        if not BUDGET.pay_for_look(seconds):
            own_share = self._looking_seconds / (_clock.now() - self._born)
            self.is_watched = own_share < BUDGET.looking_share / 2
        self.is_watched &= not (self._is_stopped or BUDGET.is_paused)

    def urge(self) -> None:
        """Makes the next call due, as after an output that is not finite for the first time."""
        self._schedule.urge()

    def expect_seconds(self, seconds: float) -> None:
        """The next check waits until the budget has earned so much."""
        self._schedule.seconds = seconds

    def count_setup(self, seconds: float) -> None:
        """For the part of this check that later ones need not repeat."""
        self._setup_seconds += seconds

    def refuse_if_wrong(self) -> None:
        if self._refusal:
            raise KnownFaultError(self._refusal)

    def count_call(self) -> None:
        self._totals["calls"] += 1
        self._unchecked_calls += 1

    def enter_fast_path(self) -> None:
        """Some calls go uncounted from now on."""
        self._totals["on_fast_path"] += not self._is_on_fast_path
        self._is_on_fast_path = True

    def stop(self) -> None:
        self._is_stopped = True

    def is_due(self, input_count: int, is_constant: Callable[[int], bool]) -> bool:
        """Counts a call, and says whether to check it. Raises if the program must not run.

        `is_constant(n)` is true if input n holds one value throughout, or is a lone zero. Warm-up
        inputs do, so the first call in which such an input has come to life is checked too.
        """
        self.count_call()
        earlier, self._earlier = self._earlier, None
        if earlier and earlier.verdict == "wrong":
            self._recall_fault()
        self.refuse_if_wrong()
        if self._is_stopped or self._self_check.is_on_demand:
            return not self._is_stopped
        is_due = self._schedule.is_due(input_count, is_constant)
        if earlier and not (is_due or self.program.verdict) and earlier.verdict != "right":
            self._note(earlier.verdict, "in an earlier run")
        elif earlier and not (is_due or self.program.verdict):
            with _counting:
                self._self_check.results._set(self.program, "remembered")
            self._emit("checked", verdict="remembered")
        return is_due

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        """Around work for a check that is due. `judge` accounts for its own."""
        start = _clock.now()
        try:
            with limits.apart_from_peak():
                yield
        finally:
            self.charge(_clock.now() - start)

    def charge(self, seconds: float) -> None:
        """To the budget, unless the latest check is free."""
        if self._schedule.is_charged:
            BUDGET.spend(seconds)

    def judge(
        self,
        judges: Iterable[Judge],
        variants: Variants,
        blamed: ProgramCheck | None = None,
        is_fatal: Callable[[], object] = lambda: False,
        repeats: Callable[[], bool] = lambda: True,
        outputs: int = 1,
    ) -> Verdict | None:
        """Checks a call that is due. None if that was not possible.

        `blamed` is the program to heal, if this one is only a part of it, as a backward pass is.
        `is_fatal` tries the check in a child, which tells its own crash from a kill.
        `repeats` runs the accused again, and is false if it then gives other results.
        """
        verdict, start, schedule = None, _clock.now(), self._schedule
        with self.or_unchecked():
            if self._cache and (crashes := self.crashes_in("check")):
                is_recent = self._cache.seconds_since_crash("check") < _SECONDS_AFTER_CRASHES
                if (crashes >= _MOST_CRASHES and is_recent) or is_fatal():
                    raise Uncheckable("checking it has killed earlier processes")
        if self._is_stopped:
            return None
        with self.crash_marker("check"), self.charged():
            with self.or_unchecked():
                verdict = next(filter(None, (judge() for judge in judges)), _NO_JUDGE_CAN_TELL)
            seconds, setup, self._setup_seconds = _clock.now() - start, self._setup_seconds, 0
            schedule.seconds = max(seconds - setup, 0)
            if verdict is None:
                return None
            gap = self._count_check(verdict, outputs)
            if verdict.is_wrong:
                schedule.begin_trials()
                with contextlib.suppress(Exception):
                    if verdict.mismatches and not repeats():
                        verdict = replace(verdict, detail=f"{verdict.detail}; {_UNREPEATABLE}")
                        (blamed or self)._is_repeatable = False
                (blamed or self).heal(verdict, variants, gap)
                return verdict
            if schedule.calls == 1:
                schedule.progress = replace(schedule.progress, seconds=seconds)
            self.report(verdict)
        return verdict

    def heal(self, verdict: Verdict, variants: Variants, remark: str = "") -> None:
        """Turns to the first variant that is right, if there is one and the mode allows it.

        Warns or raises as the mode says. A program that raises does so at each later call too.
        """

        def is_right(name: str) -> bool:
            with contextlib.suppress(Exception):  # a variant may meet a fault of its own
                return variants.is_right(name)
            return False

        is_new, name = self.program.verdict != "wrong", ""
        with contextlib.suppress(Inconclusive):
            name = next(filter(is_right, variants.names), "")
        self._state = replace(self._state, variant=name, fault=self.fault or verdict.kind)
        if self.variant:
            if variants.run and verdict.kind == "wrong result":
                remark += _slowdown(variants.run, name)
            variants.use(name)
            self._schedule.begin_trials()
        self.report(verdict)
        numbers = [mismatch for mismatch in verdict.mismatches if mismatch.aspect == "value"]
        error = max((mismatch.error for mismatch in numbers), default=None)
        count = sum(mismatch.wrong_elements for mismatch in numbers) or None
        kind = verdict.kind if self._is_repeatable else "does not repeat"
        self._emit("wrong", verdict=kind, error=error, wrong_elements=count)
        self._act(not is_new, remark)

    @contextlib.contextmanager
    def or_unchecked(self) -> Iterator[None]:
        """The program may well be healthy, so a check that fails must not stop it."""
        try:
            yield
        except (SafecastError, SafecastWarning):
            raise
        except Uncheckable as reason:
            self.report_unchecked(str(reason))
        except Exception as error:
            is_foreseen = type(error) is NotImplementedError
            detail = str(error) if is_foreseen else f"checking it raised {error_summary(error)}"
            self.report(Verdict("unchecked", detail))

    def report(self, verdict: Verdict) -> None:
        if verdict.outcome != "right":
            is_first = self.program.verdict in ("", "right", "remembered")
            self.program.decided = min(verdict.decided, 1 if is_first else self.program.decided)
        self._note(verdict.outcome, verdict.detail)
        self._emit("checked", verdict=verdict.outcome)
        if self._cache:
            self._cache.write(self._state, self._schedule.progress)

    def report_unchecked(self, reason: str) -> None:
        """The program cannot be checked, now or later."""
        self._is_stopped, self.program.decided = True, 0
        self._note("unchecked", reason)
        self._emit("checked", verdict="unchecked")

    def crash_marker(self, step: str) -> contextlib.AbstractContextManager[None]:
        """If the process dies within, `crashes_in(step)` counts that. A step is one word."""
        return self._cache.crash_marker(step) if self._cache else contextlib.nullcontext()

    def crashes_in(self, step: str) -> int:
        return self._cache.crashes_in(step) if self._cache else 0

    def _count_check(self, verdict: Verdict, outputs: int) -> str:
        """Gives a sentence on the calls that were skipped before this one."""
        skipped, since = self._unchecked_calls - 1, self._last_check
        if self.program.layer == "compiler":
            share = 1 if verdict.outcome in ("right", "wrong") else verdict.decided
            self._self_check.results._totals.update(
                outputs=outputs, decided_outputs=round(share * outputs)
            )
        if verdict.outcome == "unchecked":
            return ""
        self._totals["checked_calls"] += 1
        self._unchecked_calls = 0
        self._last_check = _clock.date()
        if self.program.layer == "compiler":
            self._self_check.results._last_check = self._last_check
        if skipped < 1 and not self._is_on_fast_path:
            return ""
        calls = "Its calls" if self._is_on_fast_path else f"Its {skipped} calls"
        start = f"the check at {clock(since)}" if since else "this process began"
        return f" {calls} since {start} went unchecked, and may have been wrong."

    def _recall_fault(self) -> None:
        self._note("wrong", "in an earlier run")
        self._emit("checked", verdict="wrong")
        if not self.variant:
            self._emit("wrong", verdict="in an earlier run")
        self._act(is_quiet=bool(self.variant))

    def _note(self, verdict: str, detail: str) -> None:
        worst = max(verdict, self._state.verdict, key=OUTCOMES.index)
        self._state = replace(self._state, verdict=worst)
        with _counting:
            if worst != self.program.verdict:
                self.program.detail = detail
                self._self_check.results._set(self.program, worst)

    def _act(self, is_quiet: bool, remark: str = "") -> None:
        program, settings = self.program, self._self_check.settings
        program.healed_by = self.variant
        self._is_stopped = not self.variant and not self._self_check.is_on_demand
        if self.variant:
            self._emit("healed", variant=self.variant)
            way = "compiled" if program.layer == "compiler" else "run"
            outcome = (
                f"safecast has {way} it another way ('{self.variant}'), so this call and later "
                "ones are right."
            )
        elif settings.mode == "fix":
            outcome = "No other way to compile it is right; SAFECAST_MODE=warn lets it run."
        else:
            outcome = f"SAFECAST_MODE={settings.mode} leaves it so."
        if self._self_check.is_on_demand or (is_quiet and self.variant and not remark):
            return
        accusation = _ACCUSATIONS[program.layer] if self._is_repeatable else "{} went wrong"
        message = (
            f"{as_shown(program.line)}: {accusation.format(program.name)}: {program.detail}. "
            f"{outcome}{remark}"
        )
        if program.layer in ("compiler", "kernel"):  # no rule reaches the others
            message += f" For a rule and a report, run: {_diagnose_command(settings)}"
        if settings.mode != "warn" and not self.variant:
            self._refusal = message
            raise KnownFaultError(message)
        warn_at(program.line, message)

    def _emit(self, kind: EventKind, **fields: Any) -> None:
        self_check, program = self._self_check, self.program
        fields |= {
            "framework": self_check.framework,
            "program": program.name,
            "device": self.device,
        }
        emit(kind, lambda: program.line, self_check.is_on_demand, **fields)


def _slowdown(run: Callable[[str], object], variant: str) -> str:
    """A sentence, if it is notable."""

    def seconds(name: str) -> float:
        times: list[float] = []
        while len(times) < 5 and sum(times) < _TIMING_SECONDS:
            times.append(timeit.timeit(lambda: run(name), number=1))
        return min(times)

    with contextlib.suppress(Exception):
        if (ratio := seconds(variant) / seconds("")) > _NOTABLE_SLOWDOWN:
            return f" A call takes about {ratio:.1f}x as long now."
    return ""


def _diagnose_command(settings: Settings) -> str:
    """Without the program's arguments, which may hold secrets."""
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        program = ["-m", spec.name.removesuffix(".__main__")]
    else:
        program = sys.argv[:1] if getattr(main, "__file__", None) else []
    if not program or "ipykernel" in sys.modules:
        program = ["YOUR_SCRIPT.py"]
    elif sys.argv[1:]:
        program.append("YOUR_ARGUMENTS")
    flags = ["--ignore-table"] if settings.ignore_table else []
    return shlex.join(["safecast", "diagnose", *flags, "--out", "found", *program])
