"""One program under the self-check."""

from __future__ import annotations

import contextlib
import functools
import shlex
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from safecast._errors import KnownFaultError, SafecastWarning
from safecast.frameworks import Guard
from safecast.guard.decide import cache_of
from safecast.guard.self_check.memory import FORMAT, VERDICTS, Memory, Remembered
from safecast.guard.self_check.result import CheckedProgram, CheckResult
from safecast.guard.sentry import logger
from safecast.guard.settings import Settings
from safecast.guard.source import best_line
from safecast.table.load import SHIPPED
from safecast.table.measurements import cache_folder, digest

SAMPLED_CALLS = frozenset({1, 2, 4, 8, 16, 32})
_LAST_CALL = max(SAMPLED_CALLS)
_MOST_CHECKS = 2 * len(SAMPLED_CALLS)
_tallying = threading.Lock()


@dataclass(eq=False)
class Checker:
    """The self-check of one framework under fixed settings."""

    framework: str
    guard: Guard
    settings: Settings
    tally: CheckResult
    is_on_demand: bool = False
    """For `safecast.verify`: checks every call, remembers nothing, and neither warns nor raises."""
    _counted: set[tuple[str, str]] = field(default_factory=set)

    @property
    def heals(self) -> bool:
        return self.is_on_demand or self.settings.mode == "fix"

    def watch(self, fingerprint: str, name: str, line: str | None, size: int) -> Watch:
        """`fingerprint` is a hash of the program and its options, the same in every process."""
        program = CheckedProgram(name, best_line(line) or "unknown line", max(size, 1))
        memory = None if self.is_on_demand else Memory(self._folder / digest(fingerprint))
        return Watch(self, program, memory)

    def count_unchecked(self, name: str, reason: str) -> None:
        """For a call that no watch could follow."""
        if (name, reason) not in self._counted:
            self._counted.add((name, reason))
            Watch(self, CheckedProgram(name, best_line(None) or "unknown line", 1), None).give_up(
                reason
            )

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


class Watch:
    """Not thread-safe: until `is_over`, the adapter lets one call through at a time."""

    def __init__(self, checker: Checker, program: CheckedProgram, memory: Memory | None) -> None:
        self._checker, self.program, self._memory = checker, program, memory
        self._earlier = memory and memory.read()
        self._state = self._earlier or Remembered("right")
        self._calls = self._checks = 0
        self._refusal = ""
        self._is_stopped = False

    @property
    def variant(self) -> str:
        """How to compile the program, if not in the usual way."""
        return self._state.variant if self._checker.heals else ""

    @property
    def is_over(self) -> bool:
        """True once calls may go back to the framework's fast path."""
        if self._refusal or not self._calls:
            return False
        is_known = self._state.calls >= _LAST_CALL and not self._state.blank
        is_sampled = self._calls >= _LAST_CALL or self._checks >= _MOST_CHECKS or is_known
        return self._is_stopped or (is_sampled and not self._checker.is_on_demand)

    def is_due(self, input_count: int, is_blank: Callable[[int], bool]) -> bool:
        """Counts a call, and says whether to check it. Raises if the program must not run.

        `is_blank(n)` is true if input n holds one value throughout, or is a lone zero. Warm-up
        inputs do, so the first call in which such an input has come to life is checked too.
        """
        self._calls += 1
        if self._calls == 1 and self._earlier:
            self._recall(self._earlier)
        if self._refusal:
            raise KnownFaultError(self._refusal)
        if self._is_stopped or self._checker.is_on_demand:
            return not self._is_stopped
        state = self._state
        blank = tuple(filter(is_blank, state.blank if state.calls else range(input_count)))
        if blank == state.blank and (
            self._calls not in SAMPLED_CALLS or self._calls <= state.calls
        ):
            return False
        self._checks += 1
        self._state = replace(state, calls=max(self._calls, state.calls), blank=blank)
        return True

    def report(self, verdict: str, detail: str = "") -> None:
        """A checked call was "right", "undecided" or "unchecked". `detail` says why."""
        if verdict != "right":
            logger.info("%s: %s is %s: %s", self.program.line, self.program.name, verdict, detail)
        self._note(verdict, detail)
        self._store()

    def give_up(self, reason: str) -> None:
        """The program cannot be checked, now or later."""
        self._is_stopped = True
        self._note("unchecked", reason)
        logger.info("%s", self.program)

    def convict(self, detail: str, variant: str) -> bool:
        """The compiler was wrong, and `variant` right ("" if none was). True if it is to be used.

        Warns or raises as the mode says. A raising watch is never over, and raises at each call.
        """
        is_new = self.program.verdict != "wrong"
        self._state = replace(self._state, variant=variant)
        self._note("wrong", detail)
        self._store()
        self._act(is_quiet=not is_new)
        return bool(self.variant)

    @contextlib.contextmanager
    def at_risk(self, step: str) -> Iterator[None]:
        """If the process dies within, `died_in(step)` is true in the next. A step is one word."""
        with self._memory.marked(step) if self._memory else contextlib.nullcontext():
            yield

    def died_in(self, step: str) -> bool:
        return self._memory is not None and self._memory.died_in(step)

    def _recall(self, earlier: Remembered) -> None:
        self._note(earlier.verdict, "" if earlier.verdict == "right" else "in an earlier run")
        if earlier.verdict == "wrong":
            self._act(is_quiet=bool(self.variant))

    def _note(self, verdict: str, detail: str) -> None:
        worst = max(verdict, self._state.verdict, key=VERDICTS.index)
        self._state = replace(self._state, verdict=worst)
        if worst != self.program.verdict:
            self.program.detail = detail
            with _tallying:
                self._checker.tally._set(self.program, worst)

    def _store(self) -> None:
        if self._memory:
            self._memory.write(self._state)

    def _act(self, is_quiet: bool) -> None:
        program, mode = self.program, self._checker.settings.mode
        program.healed_by = self.variant
        self._is_stopped = not self.variant and not self._checker.is_on_demand
        if self.variant:
            outcome = f"It is now compiled as the variant '{self.variant}', which is right."
        elif mode == "fix":
            outcome = "No other way to compile it is right; SAFECAST_MODE=warn lets it run."
        else:
            outcome = f"SAFECAST_MODE={mode} leaves it so."
        message = (
            f"{program.line}: the compiler gets {program.name} wrong: {program.detail}. {outcome} "
            f"For a rule and a report, run: {_diagnose_command(self._checker.settings)}"
        )
        logger.info("%s", message)
        if self._checker.is_on_demand or (is_quiet and self.variant):
            return
        if mode != "warn" and not self.variant:
            self._refusal = message
            raise KnownFaultError(message)
        warnings.warn(message, SafecastWarning, stacklevel=1)


def _diagnose_command(settings: Settings) -> str:
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        program = ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]]
    else:
        program = sys.argv if getattr(main, "__file__", None) else []
    if not program or "ipykernel" in sys.modules:
        program = ["YOUR_SCRIPT.py"]
    flags = ["--ignore-table"] * settings.ignore_table
    return shlex.join(["safecast", "diagnose", *flags, "--out", "found", *program])
