"""What `verify` and `diagnose` need of a framework."""

from __future__ import annotations

import contextlib
import functools
import pickle
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

import wrapt

from safecast._errors import Inconclusive
from safecast.adapter import adapters
from safecast.diagnose.recorder import Recorder
from safecast.diagnose.recording import RecordedProgram
from safecast.diagnose.shrink import Pass
from safecast.guard.settings import Settings
from safecast.host import target_device
from safecast.judge import Assessment, Case, Opinion, P, Verdict
from safecast.sandbox.session import Session
from safecast.table import Rule

B = TypeVar("B", bound="Backend[Any]")


@dataclass(frozen=True)
class OpSummary:
    """Two shrunken programs with equal summaries count as one fault."""

    name: str
    dtypes: tuple[str, ...] = ()
    """Of its operands, then its results."""
    line: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Draft:
    """A rule in the making, in the words of a rule file."""

    remedy: Mapping[str, Any]
    match: Sequence[Mapping[str, Any]]
    probe: Mapping[str, Any]
    is_plain: bool = False
    """No narrow remedy: each program that matches is compiled plainly."""

    def __str__(self) -> str:
        ops = ", ".join(str(pattern["op"]) for pattern in self.match)
        if self.is_plain:
            return f"the plain compile of programs with such a {ops}"
        name, *arguments = self.remedy.values()
        return f"{name}{''.join(f' {argument}' for argument in arguments)} at {ops}"


@dataclass(frozen=True)
class Description:
    """A case in words, so that writing its documents takes no compiler. Holds no name or path."""

    listing: str
    """The program, with its constants."""
    reproducer: str
    """A script that needs no safecast, and exits with 0 if the compiler is right."""
    environment: Mapping[str, object] = field(default_factory=dict)
    types: str = ""
    """The program without any value."""
    is_private: bool = False
    """It fails only on numbers of the user's."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Laid over the environment when the reproducer is run, to blank the user's own switches."""


@dataclass(frozen=True)
class Cause:
    """A part of the compiler, and either a way to do without it or other evidence against it."""

    component: str
    """As it would follow "The fault needs"."""
    evidence: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Of the environment."""
    code: str = ""
    """One line of Python, with its imports, to go before the reproducer."""

    @property
    def workaround(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return "\n".join(filter(None, [" ".join(settings), self.code]))


@dataclass(frozen=True)
class Tracker:
    """Where a report goes, and the headings of that tracker's template."""

    url: str = ""
    problem: str = "Description"
    environment: str = "Environment"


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
    """Its name, for reports. "{device}" stands for CPU or CUDA."""
    tracker: ClassVar[Tracker] = Tracker()

    @property
    def device(self) -> str:
        return str(self.setup.get("device") or target_device())

    @staticmethod
    @abstractmethod
    def record(recorder: Recorder) -> None:
        """In the user's process, once the framework is imported: reports compiles and calls."""

    @abstractmethod
    def load(self, recorded: RecordedProgram) -> P: ...

    @abstractmethod
    def test(self, case: Case[P]) -> Verdict:
        """Right, or how the compiler fails on the case under `settings`."""

    @abstractmethod
    def op_passes(self) -> Sequence[Pass]:
        """The shrinker's passes that remove ops. `verify` runs them to find the lines at fault."""

    @abstractmethod
    def outline(self, program: P) -> Sequence[OpSummary]: ...

    @abstractmethod
    def drafts(self, case: Case[P]) -> Iterator[Sequence[Draft]]:
        """For each remedy worth trying, its drafts. Both are in the order narrowest first."""

    @abstractmethod
    def describe(self, case: Case[P], failure: Verdict, symptom: str) -> Description: ...

    def case(self, program: P, inputs: Sequence[Any] | None) -> Case[P]:
        """There are no inputs if the program failed to compile."""
        return Case(program, tuple(inputs or ()))

    def data_passes(self) -> Sequence[Pass]:
        """Those that shrink tensors, or replace the user's numbers. The first does that quickly."""
        return ()

    def replay(self, case: Case[P]) -> Assessment:
        """For a call that left no outputs."""
        return Assessment(self.test(case), case)

    def work(self, program: P) -> float:
        """The size of one call, in a unit of the backend's own. It weighs the call in coverage."""
        return len(self.outline(program))

    def assess(self, case: Case[P], outputs: list[Any] | None) -> Assessment:
        """Judges one call. `outputs` are what the user's process got, if they were recorded."""
        work = self.work(case.program)
        return replace(self.replay(case), work=work, judged=work)

    def cure_changes_result(self, case: Case[P], rule_id: str) -> bool | None:
        """Whether any bit of the outcome differs without that rule. None if that is unknown."""
        return True if self.without(rule_id).test(case).is_wrong else None

    def test_of_edits(self, case: Case[P], failure: Verdict) -> Callable[[Case[P]], Verdict]:
        """The test for the shrinker's edits of a case that fails so."""
        return self.test

    def fingerprint(self, case: Case[P]) -> Hashable:
        return hash(pickle.dumps(case))

    def second_opinions(self, case: Case[P]) -> dict[str, Opinion]:
        """What each further judge says of a wrong result."""
        return {}

    def is_disputed(self, opinions: Mapping[str, Opinion]) -> bool:
        return False

    def matching(self, case: Case[P], rules: Sequence[Rule]) -> list[str]:
        """The ids of the rules that may match."""
        return [rule.id for rule in rules]

    def finished_probe(self, draft: Draft, case: Case[P]) -> Mapping[str, Any]:
        """Asked under a rule that cures the case, so its results can go into the probe."""
        return draft.probe

    def causes(self, case: Case[P]) -> Iterator[Cause]:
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
        return [f"{adapters()[self.framework].distribution}=={release}"]

    def under(self: B, settings: Settings) -> B:
        return replace(self, settings=settings)

    def without(self: B, rule_id: str) -> B:
        off, forced = self.settings.disable | {rule_id}, self.settings.force - {rule_id}
        return self.under(replace(self.settings, disable=off, force=forced))

    def passes(self, case: Case[P]) -> bool:
        with contextlib.suppress(Inconclusive):
            return not self.test(case).is_wrong
        return False


@runtime_checkable
class Diagnoses(Protocol):
    def backend_type(self) -> type[Backend[Any]]: ...


def backend_types() -> dict[str, type[Backend[Any]]]:
    return {n: each.backend_type() for n, each in adapters().items() if isinstance(each, Diagnoses)}


def start_recorders() -> None:
    """In the user's process: records each framework once that is imported."""

    def start(name: str, adapter: Diagnoses, _module: object) -> None:
        recorder = Recorder(name)
        try:
            adapter.backend_type().record(recorder)
        except Exception as error:
            recorder.skip_program("", f"everything, as this {name} cannot be recorded: {error}")

    for name, adapter in adapters().items():
        if isinstance(adapter, Diagnoses):
            wrapt.register_post_import_hook(functools.partial(start, name, adapter), name)
