"""Ranges such as ">=0.4.30,<0.6", over versions and over numbers."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

Point = tuple[float, ...]

_COMPARISONS: dict[str, Callable[[Point, Point], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}
_CLAUSE = re.compile(r"\s*(<=|>=|==|!=|<|>)?\s*(\S+)\s*")
_VERSION = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})*")
_NUMBER = re.compile(r"-?([0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?|inf)")


@functools.lru_cache(maxsize=1024)
def parse_version(text: str) -> Point:
    """The release's numbers, so that "2.7.0+cpu" and "2.7.0.dev1" both count as 2.7."""
    found = _VERSION.match(text)
    if not found:
        raise ValueError(f"{text!r} is not a version")
    numbers = [int(part) for part in found[0].split(".")]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)


def is_prerelease(text: str) -> bool:
    """True for a nightly or a release candidate, and for a name that is no valid version."""
    if _VERSION.fullmatch(text):
        return False
    from packaging.version import InvalidVersion, Version  # only here: it slows start-up

    try:
        return Version(text).is_prerelease
    except InvalidVersion:
        return True


@dataclass(frozen=True)
class Range:
    text: str
    clauses: tuple[tuple[str, Point], ...]
    """The tightest of each kind, so that a long range costs no more than a short one."""
    excluded: frozenset[Point]

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of_versions(cls, text: str) -> Range:
        return cls._parse(text, _VERSION, parse_version, ">=0.4.30,<0.6.0")

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of_numbers(cls, text: str) -> Range:
        return cls._parse(text, _NUMBER, lambda number: (float(number),), ">=2,<4096")

    @classmethod
    def _parse(
        cls, text: str, syntax: re.Pattern[str], to_point: Callable[[str], Point], example: str
    ) -> Range:
        bounds: dict[str, set[Point]] = {}
        for part in text.split(","):
            found = _CLAUSE.fullmatch(part)
            if not found or not syntax.fullmatch(found[2]):
                raise ValueError(f"bad range {text[:100]!r}; write it like {example!r}")
            bounds.setdefault(found[1] or "==", set()).add(to_point(found[2]))
        excluded = frozenset(bounds.pop("!=", ()))
        clauses = [(sign, min(points)) for sign, points in bounds.items() if sign[0] != ">"]
        clauses += [(sign, max(points)) for sign, points in bounds.items() if sign[0] != "<"]
        parsed = cls("".join(text.split()), tuple(dict.fromkeys(clauses)), excluded)
        # If anything is in the range, then a bound is, or a point just past one, or the least.
        witnesses = [(), *(p for _, bound in clauses for p in (bound, (*bound, float("-inf"))))]
        if not any(map(parsed.holds, witnesses)):
            raise ValueError(f"bad range {text[:100]!r}: nothing is in it")
        return parsed

    def holds(self, point: Point) -> bool:
        return point not in self.excluded and all(
            _COMPARISONS[sign](point, bound) for sign, bound in self.clauses
        )

    def __contains__(self, number: float) -> bool:
        return self.holds((number,))
