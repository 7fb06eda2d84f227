"""The self-check's one loop: sample, judge, heal and remember."""

from __future__ import annotations

import contextlib
import functools
import shlex
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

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
from safecast.self_check.cache import FORMAT, CachedVerdict, VerdictCache
from safecast.self_check.result import CheckedProgram, CheckResult
from safecast.table.load import SHIPPED
from safecast.table.measurements import cache_folder, digest

SAMPLED_CALLS = frozenset({1, 2, 4, 8, 16, 32})
_LAST_CALL = max(SAMPLED_CALLS)
_MOST_CHECKS = 2 * len(SAMPLED_CALLS)
_MOST_CRASHES = 2
"""In checks of one program, in a row. A single one may have been a kill from outside."""
_NO_JUDGE_CAN_TELL = Verdict("undecided", "no judge can tell")
_counting = threading.Lock()

Judge = Callable[[], "Verdict | None"]
"""Gives None to leave the call to the next, dearer judge."""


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

    @property
    def heals(self) -> bool:
        return self.is_on_demand or self.settings.mode == "fix"

    def program(self, fingerprint: str, name: str, line: str | None, size: int) -> ProgramCheck:
        """`fingerprint` is a hash of the program and its options, the same in every process."""
        program = CheckedProgram(name, best_line(line) or "unknown line", max(size, 1))
        cache = None if self.is_on_demand else VerdictCache(self._folder / digest(fingerprint))
        return ProgramCheck(self, program, cache)

    def count_unchecked(self, name: str, reason: str) -> None:
        """For a program or call that the adapter cannot follow."""
        if (name, reason) not in self._counted:
            self._counted.add((name, reason))
            program = CheckedProgram(name, best_line(None) or "unknown line", 1)
            ProgramCheck(self, program, None).report_unchecked(reason)

    @functools.cached_property
    def _folder(self) -> Path:
        """A verdict holds for one compiler, CPU and set of cures."""
        from safecast.table.write import as_data

        facts = self.guard.facts()
        rules = self.guard.active_rules(facts) if self.guard.cures else ()
        cures = [r.id if r.source.startswith(str(SHIPPED)) else as_data(r) for r in rules]
        table = (SHIPPED / "table.json").read_text()
        setup = digest([cache_of(self.framework, facts).setup, table, cures])
        return cache_folder() / f"verdicts-{FORMAT}" / setup


class ProgramCheck:
    """Not thread-safe: until `is_over`, the adapter lets one call through at a time."""

    def __init__(
        self, self_check: SelfCheck, program: CheckedProgram, cache: VerdictCache | None
    ) -> None:
        self._self_check, self.program, self._cache = self_check, program, cache
        self._earlier = cache and cache.read()
        self._state = self._earlier or CachedVerdict("right")
        self._calls = self._checks = 0
        self._refusal = ""
        self._is_stopped = False

    @property
    def variant(self) -> str:
        """How to compile the program, if not in the usual way."""
        return self._state.variant if self._self_check.heals else ""

    @property
    def is_over(self) -> bool:
        """True once calls may go back to the framework's fast path."""
        if self._refusal or not self._calls:
            return False
        is_known = self._state.calls >= _LAST_CALL and not self._state.blank
        is_sampled = self._calls >= _LAST_CALL or self._checks >= _MOST_CHECKS or is_known
        return self._is_stopped or (is_sampled and not self._self_check.is_on_demand)

    def is_due(self, input_count: int, is_constant: Callable[[int], bool]) -> bool:
        """Counts a call, and says whether to check it. Raises if the program must not run.

        `is_constant(n)` is true if input n holds one value throughout, or is a lone zero. Warm-up
        inputs do, so the first call in which such an input has come to life is checked too.
        """
        self._calls += 1
        if self._calls == 1 and self._earlier:
            self._recall(self._earlier)
        if self._refusal:
            raise KnownFaultError(self._refusal)
        if self._is_stopped or self._self_check.is_on_demand:
            return not self._is_stopped
        state = self._state
        blank = tuple(filter(is_constant, state.blank if state.calls else range(input_count)))
        if blank == state.blank and (
            self._calls not in SAMPLED_CALLS or self._calls <= state.calls
        ):
            return False
        self._checks += 1
        self._state = replace(state, calls=max(self._calls, state.calls), blank=blank)
        return True

    def judge(
        self, judges: Iterable[Judge], variants: Variants, blamed: ProgramCheck | None = None
    ) -> Verdict | None:
        """Checks a call that is due. None if that was not possible.

        `blamed` is the program to heal, if this one is only a part of it, as a backward pass is.
        """
        if self.crashes_in("check") >= _MOST_CRASHES:
            self.report_unchecked("checking it has killed earlier processes")
            return None
        verdict = None
        with self.crash_marker("check"):
            with self.or_unchecked():
                verdict = next(filter(None, (judge() for judge in judges)), _NO_JUDGE_CAN_TELL)
            if verdict is not None and verdict.is_wrong:
                (blamed or self).heal(verdict, variants)
            elif verdict is not None:
                self.report(verdict)
        return verdict

    def heal(self, verdict: Verdict, variants: Variants) -> None:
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
        self._state = replace(self._state, variant=name)
        if self.variant:
            variants.use(name)
        self.report(verdict)
        numbers = [mismatch for mismatch in verdict.mismatches if mismatch.aspect == "value"]
        error = max((mismatch.error for mismatch in numbers), default=None)
        count = sum(mismatch.wrong_elements for mismatch in numbers) or None
        self._emit("wrong", verdict=verdict.kind, error=error, wrong_elements=count)
        self._act(is_quiet=not is_new)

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
        self._note(verdict.outcome, verdict.detail)
        self._emit("checked", verdict=verdict.outcome)
        if self._cache:
            self._cache.write(self._state)

    def report_unchecked(self, reason: str) -> None:
        """The program cannot be checked, now or later."""
        self._is_stopped = True
        self._note("unchecked", reason)
        self._emit("checked", verdict="unchecked")

    def crash_marker(self, step: str) -> contextlib.AbstractContextManager[None]:
        """If the process dies within, `crashes_in(step)` counts that. A step is one word."""
        return self._cache.crash_marker(step) if self._cache else contextlib.nullcontext()

    def crashes_in(self, step: str) -> int:
        return self._cache.crashes_in(step) if self._cache else 0

    def _recall(self, earlier: CachedVerdict) -> None:
        self._note(earlier.verdict, "" if earlier.verdict == "right" else "in an earlier run")
        self._emit("checked", verdict=earlier.verdict)
        if earlier.verdict == "wrong":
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

    def _act(self, is_quiet: bool) -> None:
        program, settings = self.program, self._self_check.settings
        program.healed_by = self.variant
        self._is_stopped = not self.variant and not self._self_check.is_on_demand
        if self.variant:
            self._emit("healed", variant=self.variant)
            outcome = (
                f"safecast has compiled it another way ('{self.variant}'), so this call and later "
                "ones are right."
            )
        elif settings.mode == "fix":
            outcome = "No other way to compile it is right; SAFECAST_MODE=warn lets it run."
        else:
            outcome = f"SAFECAST_MODE={settings.mode} leaves it so."
        if self._self_check.is_on_demand or (is_quiet and self.variant):
            return
        message = (
            f"{as_shown(program.line)}: the compiler gets {program.name} wrong: {program.detail}. "
            f"{outcome} For a rule and a report, run: {_diagnose_command(settings)}"
        )
        if settings.mode != "warn" and not self.variant:
            self._refusal = message
            raise KnownFaultError(message)
        warn_at(program.line, message)

    def _emit(self, kind: EventKind, **fields: Any) -> None:
        self_check, program = self._self_check, self.program
        fields |= {"framework": self_check.framework, "program": program.name}
        emit(kind, lambda: program.line, self_check.is_on_demand, **fields)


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
