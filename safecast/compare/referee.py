"""What `compare` needs of a framework: a reference for a recorded call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from safecast.judge import Verdict
from safecast.record.format import Program, Value
from safecast.record.reader import Recording
from safecast.table import Rule


@dataclass(frozen=True)
class RecordedCall:
    program: Program
    inputs: Sequence[tuple[Value, Any]]
    """Each with its array, or None for what is no tensor."""
    outputs: Sequence[Any]
    """Arrays, with None for those that are not to be judged."""
    recording: Recording
    """That holds the program's constants."""


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    error: float | None = None
    """Against the reference, as `Distance.relative`, in the worst output."""
    op: str | None = None
    line: str | None = None
    """These two are of the op that gives a wrong output."""


class Referee(Protocol):
    """Runs in a sandbox, and trusts no compile. Its methods may raise for what it cannot read."""

    def judge(self, call: RecordedCall) -> Finding: ...

    def explain(
        self, call: RecordedCall, found: Finding, rules: Sequence[Rule]
    ) -> tuple[str, Finding] | None:
        """One of the rules that matches on the way to the wrong output, with its op and line."""


@runtime_checkable
class Compares(Protocol):
    def referee(self) -> Referee: ...
