"""Runs cells in worker processes, several at a time."""

from __future__ import annotations

import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

from safecast._errors import SafecastError
from safecast.conformance.sweep import measure
from safecast.conformance.sweep.cells import Cell, Outcome, Result
from safecast.sandbox import CallFailed, Died, Hung, Sandbox

_LAST_WORDS_KEPT = 400  # of a dead worker's output, without the stack frames


class Runner(ExitStack):
    """`timeout` is for one cell and a worker's start, which takes a minute under emulation."""

    def __init__(
        self, framework: str, *, guarded: bool, exact: bool, jobs: int, timeout: float = 180
    ) -> None:
        super().__init__()
        self._framework, self._guarded, self._exact = framework, guarded, exact
        self._jobs, self.timeout = jobs, timeout
        # Each job has an unguarded and a guarded worker, and runs one at a time.
        self._idle: queue.LifoQueue[tuple[Sandbox, Sandbox]] = queue.LifoQueue()
        for _ in range(jobs):
            unguarded = self.enter_context(Sandbox({"SAFECAST_DISABLE": "1"}))
            self._idle.put((unguarded, self.enter_context(Sandbox())))

    def describe(self) -> tuple[str, list[str]]:
        """The framework's version, and the active rules."""
        pair = self._idle.get()
        try:
            arguments = (self._framework, self._guarded, self._exact)
            sandbox = pair[self._guarded]
            version, rules = sandbox.call(measure.describe, *arguments, timeout=self.timeout)
            return version, rules
        except CallFailed as error:
            raise SafecastError(f"cannot start {self._framework}: {error}") from error
        finally:
            self._idle.put(pair)

    def run(self, cells: Sequence[Cell]) -> Iterator[Result]:
        """Yields each result as it is ready."""
        pool = ThreadPoolExecutor(self._jobs)
        self.callback(pool.shutdown, cancel_futures=True)
        for future in as_completed([pool.submit(self._result, cell) for cell in cells]):
            yield future.result()

    def _result(self, cell: Cell) -> Result:
        pair = self._idle.get()
        try:
            guarded = self._outcome(pair[True], True, cell) if self._guarded else None
            if guarded and guarded.verdict in ("right", "unsupported") and not guarded.rules:
                # No rule touched the program, so that was its unguarded run too.
                return Result(cell, guarded, guarded)
            return Result(cell, self._outcome(pair[False], False, cell), guarded)
        finally:
            self._idle.put(pair)

    def _outcome(self, sandbox: Sandbox, guarded: bool, cell: Cell) -> Outcome:
        arguments = (self._framework, guarded, self._exact, cell)
        try:
            outcome: Outcome = sandbox.call(measure.measure, *arguments, timeout=self.timeout)
            return outcome
        except Died as error:
            words = " ".join(line for line in error.output.splitlines() if " 0x" not in line)
            return Outcome("died", detail=f"{error}: {words[-_LAST_WORDS_KEPT:]}")
        except Hung as error:
            return Outcome("hung", detail=str(error))
