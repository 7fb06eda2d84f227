"""What `verify` and `diagnose` need of a framework."""

from __future__ import annotations

import contextlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, final

from safecast.diagnose.model import (
    Assessment,
    Case,
    Description,
    Draft,
    Failure,
    Finding,
    Inconclusive,
    OpSummary,
    P,
    Suspect,
    Tracker,
)
from safecast.frameworks import all_frameworks
from safecast.guard.settings import Settings
from safecast.table import Rule

if TYPE_CHECKING:
    from safecast.diagnose.recorder import Recorder
    from safecast.diagnose.recording import Compiled
    from safecast.diagnose.session import Session
    from safecast.diagnose.shrink import Shrinker


def backend_types() -> dict[str, type[Backend[Any]]]:
    frameworks = all_frameworks().items()
    return {name: f.part("diagnose").BACKEND for name, f in frameworks if f.has_part("diagnose")}


@dataclass(frozen=True, eq=False)
class Backend(ABC, Generic[P]):
    """Compiles as the user's process did, in the session's sandboxes, and owns the oracle.

    Its methods may raise Inconclusive. All but `record` run in the command's own process, which
    should not import the framework.
    """

    session: Session
    settings: Settings
    setup: Mapping[str, Any] = field(default_factory=dict)
    """What `record` noted beside a program, such as its compile options."""

    framework: ClassVar[str]
    compiler: ClassVar[str]
    """Its name, for reports."""
    tracker: ClassVar[Tracker] = Tracker()
    shrink_passes: ClassVar[Sequence[Callable[[Shrinker], None]]] = ()
    """Remove ops. `verify` runs them to find the lines at fault."""
    data_passes: ClassVar[Sequence[Callable[[Shrinker], None]]] = ()
    """Shrink tensors and replace the user's numbers. The first is quick, and does the latter."""

    @staticmethod
    @abstractmethod
    def record(recorder: Recorder) -> None:
        """In the user's process, once the framework is imported: reports compiles and calls."""

    @abstractmethod
    def load(self, compiled: Compiled) -> P: ...

    @abstractmethod
    def test(self, case: Case[P]) -> Failure | None:
        """How the compiler fails on the case under `settings`, or None if it is right."""

    @abstractmethod
    def outline(self, program: P) -> Sequence[OpSummary]: ...

    @abstractmethod
    def drafts(self, case: Case[P]) -> Iterator[Sequence[Draft]]:
        """For each remedy worth trying, its drafts. Both are in the order narrowest first."""

    @abstractmethod
    def describe(self, case: Case[P], failure: Failure, symptom: str) -> Description: ...

    def case(self, program: P, inputs: Sequence[Any] | None) -> Case[P]:
        """There are no inputs if the program failed to compile."""
        return Case(program, tuple(inputs or ()))

    def replay(self, case: Case[P]) -> Finding | None:
        failure = self.test(case)
        return Finding(self, case, failure) if failure else None

    def work(self, program: P) -> float:
        """The size of one call, in a unit of the backend's own. It weighs the call in coverage."""
        return len(self.outline(program))

    def assess(self, case: Case[P], outputs: list[Any] | None) -> Assessment:
        """Judges one call. `outputs` are what the user's process got, if they were recorded."""
        work = self.work(case.program)
        return Assessment(self.replay(case), work, work)

    @final
    def examine(
        self, case: Case[P], outputs: list[Any] | None, leave: Callable[[str], None]
    ) -> Finding | None:
        """`assess`, for a caller that only wants `leave` to be told of each gap."""
        assessment = self.assess(case, outputs)
        for gap in assessment.gaps:
            leave(gap)
        return assessment.finding

    def cure_changes_result(self, case: Case[P], rule_id: str) -> bool | None:
        """Whether any bit of the outcome differs without that rule. None if that is unknown."""
        return True if self.without(rule_id).test(case) else None

    def test_of_variants(self, finding: Finding) -> Callable[[Case[P]], Failure | None]:
        """The test for the shrinker's edits of this finding."""
        return self.test

    def fingerprint(self, case: Case[P]) -> Hashable:
        return hash(pickle.dumps(case))

    def second_opinions(self, case: Case[P]) -> dict[str, str]:
        """What each further judge says of a wrong result."""
        return {}

    def is_disputed(self, opinions: Mapping[str, str]) -> bool:
        return False

    def matching(self, case: Case[P], rules: Sequence[Rule]) -> list[str]:
        """The ids of the rules that may match."""
        return [rule.id for rule in rules]

    def finished_probe(self, draft: Draft, case: Case[P]) -> Mapping[str, Any]:
        """Asked under a rule that cures the case, so its results can go into the probe."""
        return draft.probe

    def suspects(self, case: Case[P], failure: Failure) -> Iterator[Suspect]:
        """Narrowest first, and lazily. A workaround counts only if it cures the reproducer."""
        return iter(())

    def fires_on_healthy(self, rule: Rule) -> Mapping[str, bool]:
        """By the name of each of some everyday programs. `settings` have the rule switched on."""
        return {}

    def seconds(self, case: Case[P]) -> float | None:
        """What one call takes under `settings`, once it is compiled."""
        return None

    def requirements(self, release: str) -> Sequence[str]:
        """The arguments of `uv pip install` for an environment with that release."""
        return [f"{all_frameworks()[self.framework].distribution}=={release}"]

    def under(self, settings: Settings) -> Backend[P]:
        return replace(self, settings=settings)

    def without(self, rule_id: str) -> Backend[P]:
        off, forced = self.settings.disable | {rule_id}, self.settings.force - {rule_id}
        return self.under(replace(self.settings, disable=off, force=forced))

    def passes(self, case: Case[P]) -> bool:
        with contextlib.suppress(Inconclusive):
            return self.test(case) is None
        return False
