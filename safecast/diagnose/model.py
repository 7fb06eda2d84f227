"""A program with its inputs, how it fails, and all that is then learnt of that fault."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from safecast.diagnose.backend import Backend

P = TypeVar("P")


class Inconclusive(Exception):
    """A case is neither right nor wrong. The message says why, for the user."""


@dataclass(frozen=True, eq=False)
class Case(Generic[P]):
    program: P
    """In the backend's own form. Picklable."""
    inputs: tuple[Any, ...]


@dataclass(frozen=True)
class Failure:
    kind: str
    """"wrong result", "crash", "hang" or "error"."""
    detail: str
    wrong: tuple[int, ...] = ()
    """The positions of the wrong results."""

    def resembles(self, other: Failure) -> bool:
        def gist(failure: Failure) -> list[str]:
            return re.findall(r"[A-Za-z_]+", failure.detail)[:3] if failure.kind == "error" else []

        return self.kind == other.kind and gist(self) == gist(other)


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
class Suspect:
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


@dataclass(frozen=True)
class ReleaseHistory:
    """What the reproducer does on other releases."""

    distribution: str
    first_bad: str
    last_good: str | None
    """The release before that. None if there is none that can run the reproducer here."""
    newest: str | None
    newest_is_wrong: bool | None
    """None if it could not be tried."""


@dataclass(frozen=True)
class Assessment:
    """What came of judging one call."""

    finding: Finding | None = None
    work: float = 1.0
    """All that the call did, in the unit of `Backend.work`."""
    judged: float = 1.0
    """The part of `work` in which a wrong value would have been seen."""
    gaps: Sequence[str] = ()
    """Why the rest was not judged, for the user."""


@dataclass(eq=False)
class Finding:
    """One fault. Filled in as the work goes on, so that it holds good whenever that stops."""

    backend: Backend[Any]
    case: Case[Any]
    """The smallest that fails so far."""
    failure: Failure
    seen_in: str = "replay"
    """"run": the user's process only; "replay": the whole program; "piece": a part of it."""
    program: str = "a program"
    call: int = 1
    line: str | None = None
    opinions: dict[str, str] = field(default_factory=dict)
    """What each further judge says of the smallest case."""
    description: Description | None = None
    known_as: str | None = None
    advice: str = ""
    draft: Draft | None = None
    is_proven: bool = False
    corpus: dict[str, bool] = field(default_factory=dict)
    """For each healthy program that was tried, whether the draft fires on it."""
    cost: float | None = None
    """The time of the `whole` call under the draft, over its time without."""
    reproduces: bool | None = None
    """Whether the reproducer shows the fault in a process of its own. None until it is run."""
    culprit: Suspect | None = None
    workaround: Suspect | None = None
    """It was seen to cure the reproducer."""
    releases: ReleaseHistory | None = None
    original: Case[Any] = field(init=False)
    """The case before any shrinking."""
    whole: Case[Any] = field(init=False)
    """The call as it was recorded, of which `original` may be a piece."""

    def __post_init__(self) -> None:
        self.original = self.whole = self.case

    @property
    def replays(self) -> bool:
        return self.seen_in != "run"

    @property
    def outline(self) -> list[OpSummary]:
        return list(self.backend.outline(self.case.program))

    @property
    def ops(self) -> list[str]:
        return [op.name for op in self.outline]

    @property
    def lines(self) -> list[str]:
        """The user's lines behind the ops, last op first."""
        lines = [op.line for op in reversed(self.outline) if op.line]
        return list(dict.fromkeys(lines or filter(None, [self.line])))
