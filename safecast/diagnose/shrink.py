"""Makes a case smaller for as long as a predicate holds of it.

A pass proposes edits, and the shrinker decides. It takes no case with more ops than the one that it
has, and tests no case twice, so any sequence of passes ends. Edits of equal size, such as plainer
numbers, are taken too. Passes come in the order of their gain for each compile: first those that
drop long runs of ops, then single ops, and last shapes and values, after which ops may go again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from safecast._errors import Inconclusive
from safecast.judge import Case, Verdict

FEW_OPS = 40


@dataclass
class Shrinker:
    case: Case[Any]
    failure: Verdict
    predicate: Callable[[Case[Any]], Verdict | None]
    """How a case fails, or None if it is not to be taken. It may raise Inconclusive for that."""
    size: Callable[[Case[Any]], int]
    fingerprint: Callable[[Case[Any]], Hashable]

    def __post_init__(self) -> None:
        self._tried = {self.fingerprint(self.case)}

    def run(self, passes: Iterable[Pass]) -> None:
        for each in passes:
            with contextlib.suppress(Inconclusive):
                each(self)

    def attempt(self, case: Case[Any]) -> bool:
        """True if the case is taken."""
        if (key := self.fingerprint(case)) in self._tried or self.size(case) > self.size(self.case):
            return False
        self._tried.add(key)
        with contextlib.suppress(Inconclusive):
            if failure := self.predicate(case):
                self.case, self.failure = case, failure
        return self.case is case

    def repeat(self, variants: Callable[[Case[Any]], Iterable[Case[Any]]]) -> bool:
        """Takes the first variant that fails, again and again. True if there was any."""
        before = self.case
        while any(map(self.attempt, variants(self.case))):
            pass
        return self.case is not before


Pass = Callable[[Shrinker], None]
