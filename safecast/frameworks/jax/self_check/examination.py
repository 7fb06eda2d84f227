"""Decides of one call whether its results are right, by ever dearer means."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from safecast.frameworks.jax.self_check import comparison, forms
from safecast.frameworks.jax.self_check.comparison import Arrays
from safecast.frameworks.jax.self_check.runs import Executor, Executors, Snapshot
from safecast.frameworks.jax.self_check.variants import INTERPRETED
from safecast.guard.settings import Settings

if TYPE_CHECKING:
    from safecast.diagnose.model import Finding
    from safecast.frameworks.jax.self_check.court import Hearing

# Up to these, the judge costs no more than a second compile, and it sees faults that all compiles
# share.
_FEW_OPS, _FEW_ELEMENTS = 150, 2**18
_MOST_HEARINGS = 2
"""Of one program, without a conviction."""


@dataclass(frozen=True)
class Ruling:
    verdict: str
    detail: str = ""
    cure: Executor | None = None
    results: list[Any] | None = None
    """The cure's, for this call."""


class Examination:
    def __init__(
        self, settings: Settings, executors: Executors, current: Executor, snapshot: Snapshot
    ) -> None:
        self._settings, self._executors, self._current = settings, executors, current
        self._snapshot, self._source = snapshot, executors.source
        self._rounding = executors.source.coarsest_float
        self._nudged_runs: list[list[Any]] = []

    def rule_on(self, results: list[Any]) -> Ruling:
        outputs = self._snapshot.outputs(results)
        if self._executors.tape.is_full:
            return Ruling("unchecked", "its callbacks return too much to be replayed")
        if not outputs:
            return Ruling("unchecked", "it has no results")
        glance = self._glance(outputs)
        if glance == "right":
            return Ruling("right")
        is_shared = comparison.agree(outputs, self._plain, self._rounding)
        if glance != "suspect" and (verdict := "right" if is_shared else self._by_noise(outputs)):
            return Ruling(
                verdict, "" if verdict == "right" else "rounding moves its results too far"
            )
        if self._relies_on_masks(outputs):
            return Ruling("undecided", "it relies on NaN or inf times a false mask giving 0")
        return self._by_judge(outputs, is_shared)

    def _glance(self, outputs: Arrays) -> str:
        is_small = len(self._source.ops) <= _FEW_OPS and self._source.elements <= _FEW_ELEMENTS
        if not (is_small and self._executors.can_interpret):
            return ""
        return self._executors.interpreter.glance(self._snapshot.inputs, outputs)

    def _run(self, executor: Executor, inputs: Arrays | None = None) -> list[Any]:
        with self._executors.tape.replaying():
            return self._snapshot.outputs(executor.repeat(self._snapshot, inputs))

    @functools.cached_property
    def _plain(self) -> list[Any]:
        return self._run(self._executors.reference)

    def _by_noise(self, outputs: Arrays) -> str:
        """As `comparison.noise_verdict`, with no more runs than it takes."""
        for count, size in enumerate(comparison.nudges(self._rounding), start=1):
            if len(self._nudged_runs) < count:
                inputs = [comparison.nudged(x, size) for x in self._snapshot.inputs]
                self._nudged_runs.append(self._run(self._executors.reference, inputs))
            runs = self._nudged_runs[:count]
            if verdict := comparison.noise_verdict(outputs, self._plain, runs, self._rounding):
                return verdict
        return ""

    def _relies_on_masks(self, outputs: Arrays) -> bool:
        if "multiply" not in self._source.names or not forms.masked_products(self._source.module):
            return False
        lenient = self._executors.for_comparing(
            self._executors.reference.variant, forms.select_by_masks
        )
        theirs = self._run(lenient)
        matters = not comparison.agree(theirs, self._plain, self._rounding)
        return matters and comparison.agree(outputs, theirs, self._rounding)

    def _by_judge(self, outputs: Arrays, is_shared: bool) -> Ruling:
        from safecast.diagnose.model import Inconclusive
        from safecast.frameworks.jax.self_check.court import Hearing

        if self._executors.hearings >= _MOST_HEARINGS:
            return Ruling("undecided", "it keeps differing from a plain run")
        self._executors.hearings += 1
        finding = None
        try:
            with Hearing.of(self._settings, self._source) as hearing:
                finding = hearing.fault_in(self._current.variant, self._snapshot.inputs, outputs)
                if finding and is_shared and not hearing.is_seconded(finding):
                    return Ruling("undecided", "the judge alone disputes it")
                if finding:
                    self._executors.hearings -= 1
                    return self._healed(hearing, finding, outputs)
        except Inconclusive as doubt:
            if finding:
                return Ruling("wrong", finding.failure.detail)
            return Ruling("undecided", f"it differs from a plain run: {doubt}")
        return Ruling("undecided", "it differs from a plain run, and the judge finds no fault")

    def _healed(self, hearing: Hearing, finding: Finding, wrong: Arrays) -> Ruling:
        detail = finding.failure.detail
        if finding.seen_in == "piece":
            detail = f"in a step of it, {detail}"
        for executor, results, is_faithful in self._candidates(wrong):
            outputs = self._snapshot.outputs(results)
            if hearing.is_cured(finding, executor.variant, self._snapshot.inputs, outputs):
                return Ruling("wrong", detail, executor, results if is_faithful else None)
        return Ruling("wrong", detail)

    def _candidates(self, wrong: Arrays) -> Iterator[tuple[Executor, list[Any], bool]]:
        """Those that change the results, cheapest first; but first those that the plain run backs,
        since a program may meet two faults."""
        executors, unbacked = self._executors, []
        for variant in executors.cures:
            with contextlib.suppress(Exception), executors.tape.replaying(asks_again=True):
                executor = executors.get(variant)
                results = executor.repeat(self._snapshot)
                unbacked.append((executor, results, executors.tape.is_faithful))
            if unbacked and unbacked[-1][0].variant is variant:
                outputs = self._snapshot.outputs(results)
                if comparison.agree(outputs, wrong, self._rounding):
                    unbacked.pop()
                elif comparison.agree(outputs, self._plain, self._rounding) or self._by_noise(
                    outputs
                ):
                    yield unbacked.pop()
        yield from unbacked
        if executors.can_interpret:
            executor = executors.get(INTERPRETED)
            yield executor, executor.repeat(self._snapshot), True
