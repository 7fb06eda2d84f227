"""What is judged, and the one verdict that every tool gives on it.

A result is judged in three steps. An adapter runs the program again, in a way that shares less
with the compiler under test: with its passes off, op by op, in float64, or in NumPy. It keeps the
outputs of each run by `OutputKey`. Then it compares them, and gives a `Mismatch` for each output
that differs by more than rounding explains.

No fixed tolerance can tell rounding from a fault, since a long sum or a cancellation magnifies a
last bit without limit. So the allowance is measured: the reference is run again with its inputs or
its roundings slightly moved, and the compiler may differ by a multiple of what that does.
`tolerance.py` has the multiples. If the allowance could hide a fault, the verdict is "undecided".
"""

from __future__ import annotations

import cmath
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

P = TypeVar("P")

Kind = Literal[
    "right", "unchecked", "undecided", "wrong result", "crash", "hang", "error", "memory"
]
Aspect = Literal["value", "type", "presence", "aliasing", "differentiability"]
Opinion = Literal["right", "same", "other", "none"]
"""What a further judge gets where the compiler is wrong."""
_OUTPUTS_NAMED = 3
OUTCOMES = ("right", "unchecked", "undecided", "wrong")
"""From best to worst. Every kind of fault is "wrong"."""


@dataclass(frozen=True, eq=False)
class Case(Generic[P]):
    program: P
    """In the adapter's own form. Picklable."""
    inputs: tuple[Any, ...]


class OutputKey(NamedTuple):
    kind: str
    """"result", "input" (afterwards), "gradient" (by an input); a result's "base" or "tangent"."""
    number: int

    def __str__(self) -> str:
        return f"{'the gradient by input' if self.kind == 'gradient' else self.kind} {self.number}"


class Mismatch(NamedTuple):
    output: OutputKey
    aspect: Aspect = "value"
    wrong_elements: int = 0
    got: complex = 0
    want: complex = 0
    """These two are of one wrong element."""

    @property
    def error(self) -> float:
        """Relative to the larger of the two. 1 if either is not finite."""
        if not (cmath.isfinite(self.got) and cmath.isfinite(self.want)) or self.got == self.want:
            return 1.0
        size = max(abs(self.got / 2), abs(self.want / 2), math.ulp(0))  # halves cannot overflow
        return abs(self.got / 2 - self.want / 2) / size


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    detail: str = ""
    """For people. Code reads the other fields."""
    mismatches: tuple[Mismatch, ...] = ()
    decided: float = 0
    """Of an undecided one: the share of its outputs that are right all the same."""

    @property
    def is_wrong(self) -> bool:
        return self.kind not in OUTCOMES

    @property
    def outcome(self) -> str:
        return "wrong" if self.is_wrong else self.kind

    @property
    def wrong_results(self) -> list[int]:
        return [m.output.number for m in self.mismatches if m.output.kind == "result"]

    @property
    def error_words(self) -> list[str]:
        """How the compiler's own message begins, which is all that tells its errors apart."""
        return re.findall(r"[A-Za-z_]+", self.detail)[:3] if self.kind == "error" else []

    def resembles(self, other: Verdict) -> bool:
        return (self.kind, self.error_words) == (other.kind, other.error_words)


RIGHT = Verdict("right")


def undecided_in(outputs: Sequence[OutputKey], total: int, reason: str) -> Verdict:
    """Names the outputs that are open. `reason` has {} for them."""
    more = f" and {len(outputs) - _OUTPUTS_NAMED} more" if len(outputs) > _OUTPUTS_NAMED else ""
    detail = reason.format(", ".join(map(str, outputs[:_OUTPUTS_NAMED])) + more)
    if right := total - len(outputs):
        detail += f"; {right} of its {total} outputs are right"
    return Verdict("undecided", detail, decided=right / total)


@dataclass(frozen=True)
class Assessment:
    """The verdict on one recorded call, and how much of that call it covers."""

    verdict: Verdict
    case: Case[Any]
    """What the verdict is about."""
    seen_in: str = "replay"
    """"run": the user's process only; "replay": the whole program; "piece": a part of it."""
    work: float = 1.0
    """All that the call did, in a unit of the adapter's own."""
    judged: float = 1.0
    """The part of `work` in which a wrong value would have been seen."""
    gaps: Sequence[str] = ()
    """Why the rest was not judged, for the user."""
