"""What the sweep runs, and what comes of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# From best to worst.
VERDICTS = (
    "unsupported",
    "right",
    "refused",
    "zero-sign",
    "last-bit",
    "wrong",
    "error",
    "hung",
    "died",
)
INEXACT = ("zero-sign", "last-bit")  # only the exact tier cures these
FAULTS = ("wrong", "error", "hung", "died")


@dataclass(frozen=True)
class SweepCase:
    """One program. It is compiled on its own: a remedy may be an option for a whole program, and
    would then cover for a rule that misses the program's other ops."""

    op: str
    dtype: str
    target: str = ""  # of a convert
    context: str = "alone"
    shape: tuple[int, ...] = ()
    seed: int = 0

    def __str__(self) -> str:
        if self.op == "chain":
            return f"chain {self.dtype} #{self.seed}"
        dtypes = f"{self.dtype}->{self.target}" if self.target else self.dtype
        return f"{self.op} {dtypes} {self.context} {list(self.shape)}"


@dataclass(frozen=True)
class Outcome:
    verdict: str
    checked: int = 0  # values compared, without those that the spec leaves open
    mismatched: int = 0
    detail: str = ""  # an example of the worst kind of mismatch, or the error
    rules: tuple[str, ...] = ()  # that fired


@dataclass(frozen=True)
class Result:
    cell: SweepCase
    unguarded: Outcome
    guarded: Outcome | None  # None in a sweep without the guard

    @property
    def final(self) -> Outcome:
        return self.guarded or self.unguarded

    @staticmethod
    def from_json(record: Mapping[str, Any]) -> Result:
        def outcome(fields: dict[str, Any]) -> Outcome:
            return Outcome(**{**fields, "rules": tuple(fields["rules"])})

        cell = SweepCase(**{**record["cell"], "shape": tuple(record["cell"]["shape"])})
        return Result(
            cell, outcome(record["unguarded"]), record["guarded"] and outcome(record["guarded"])
        )
