"""Runs cells in worker processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safecast._errors import SafecastError
from safecast.conformance.sweep import measure
from safecast.conformance.sweep.cells import Outcome, Result, SweepCase
from safecast.sandbox import CallFailed, Died, Hung, Sandbox

_LAST_WORDS_KEPT = 400  # of a dead worker's output, without the stack frames


class Job:
    """An unguarded and a guarded worker, of which one runs at a time."""

    timeout = 180.0
    """For one cell and a worker's start, which takes a minute under emulation."""

    def __init__(self, framework: str, guard: str) -> None:
        """`guard` is "off", "default" or "exact"."""
        self._framework, self._guard = framework, guard
        self._sandboxes = {guard: Sandbox(), "off": Sandbox({"SAFECAST_DISABLE": "1"})}

    def close(self) -> None:
        for sandbox in self._sandboxes.values():
            sandbox.close()

    def describe(self) -> tuple[str, list[str]]:
        """The framework's version, and the active rules."""
        try:
            version, rules = self._call(measure.describe, self._guard)
        except CallFailed as error:
            raise SafecastError(f"cannot start {self._framework}: {error}") from error
        return version, rules

    def run(self, cell: SweepCase) -> Result:
        guarded = None if self._guard == "off" else self._outcome(self._guard, cell)
        if guarded and guarded.verdict in ("right", "unsupported") and not guarded.rules:
            # No rule touched the program, so that was its unguarded run too.
            return Result(cell, guarded, guarded)
        return Result(cell, self._outcome("off", cell), guarded)

    def _call(self, function: Callable[..., Any], guard: str, *more: Any) -> Any:
        arguments = (self._framework, guard, *more)
        return self._sandboxes[guard].call(function, *arguments, timeout=self.timeout)

    def _outcome(self, guard: str, cell: SweepCase) -> Outcome:
        try:
            outcome: Outcome = self._call(measure.measure, guard, cell)
            return outcome
        except Died as error:
            words = " ".join(line for line in error.output.splitlines() if " 0x" not in line)
            return Outcome("died", detail=f"{error}: {words[-_LAST_WORDS_KEPT:]}")
        except Hung as error:
            return Outcome("hung", detail=str(error))
