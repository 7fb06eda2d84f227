"""A program with its inputs, how it fails, and all that is then learnt of that fault."""

from __future__ import annotations

import re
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

    def __str__(self) -> str:
        name, *arguments = self.remedy.values()
        given = "".join(f" {argument}" for argument in arguments)
        return f"{name}{given} at {', '.join(str(pattern['op']) for pattern in self.match)}"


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
    original: Case[Any] = field(init=False)
    """The case before any shrinking."""

    def __post_init__(self) -> None:
        self.original = self.case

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
