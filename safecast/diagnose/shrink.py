"""Makes a finding's case smaller for as long as it fails in the same way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from safecast.diagnose.model import Case, Finding, Inconclusive

FEW_OPS = 40


class Shrinker:
    """What a pass works with. It tests no case twice and takes none larger, so passes end."""

    def __init__(self, finding: Finding) -> None:
        self.finding, self.backend = finding, finding.backend
        self._test = self.backend.test_of_variants(finding)
        self._tried = {self.backend.fingerprint(finding.case)}
        self._size = len(finding.outline)

    @property
    def case(self) -> Case[Any]:
        return self.finding.case

    def attempt(self, case: Case[Any]) -> bool:
        """Takes the case if it fails as the finding does."""
        key, size = self.backend.fingerprint(case), len(self.backend.outline(case.program))
        if key in self._tried or size > self._size:
            return False
        self._tried.add(key)
        try:
            failure = self._test(case)
        except Inconclusive:
            return False
        if failure is None or not failure.resembles(self.finding.failure):
            return False
        if size < self._size:
            self.backend.session.progress(f"  shrunk to {size} ops")
        self.finding.case, self.finding.failure, self._size = case, failure, size
        return True

    def repeat(self, variants: Callable[[Case[Any]], Iterable[Case[Any]]]) -> bool:
        """Takes the first variant that fails, again and again. True if there was any."""
        before = self.case
        while any(map(self.attempt, variants(self.case))):
            pass
        return self.case is not before


def shrink(finding: Finding, passes: Iterable[Callable[[Shrinker], None]]) -> None:
    shrinker = Shrinker(finding)
    for each in passes:
        with contextlib.suppress(Inconclusive):
            each(shrinker)
