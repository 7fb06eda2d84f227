"""What a comparison has found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

EXIT_CODES = {
    "wrong": 1, "inputs": 1, "setting": 1, "program": 1, "undecided": 4, "rounding": 0, "same": 0,
}  # fmt: skip
"""The verdicts. Of those of several threads, the first here stands for all."""
_MOST_POINTS = 1024


@dataclass
class Difference:
    """At one call. Pairs are of the runs a and b."""

    calls: tuple[int | None, int | None]
    line: str
    op: str
    program: str
    step: int
    """How often that line has made such a call, with this one."""
    thread: str = ""
    size: float | None = None
    """The norm of the difference over the larger norm."""
    errors: tuple[float | None, float | None] = (None, None)
    """Against the reference."""


class Drift:
    """The largest difference in each stretch of calls. Stretches grow with the run."""

    def __init__(self) -> None:
        self._width, self._largest = 1, dict[int, float]()

    def add(self, call: int, size: float) -> None:
        while call >= self._width * _MOST_POINTS:
            earlier, self._largest, self._width = self._largest, {}, 2 * self._width
            for place, each in earlier.items():
                self.add(place * self._width // 2, each)
        place = call // self._width
        self._largest[place] = max(size, self._largest.get(place, 0))

    def points(self) -> list[tuple[int, float]]:
        return sorted((place * self._width, size) for place, size in self._largest.items())


@dataclass
class Result:
    verdict: str
    reason: str
    wrong_side: str | None = None
    """ "a", "b" or "both"."""
    first: Difference | None = None
    """The first that matters; for "rounding", where the drift began."""
    rule: str | None = None
    setting: str | None = None
    commands: list[str] = field(default_factory=list)
    """What to run next."""
    drift: list[tuple[int, float]] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """Of calls: "compared", and of those "differing", and of those "judged"; and "unpaired"."""
    releases: Mapping[str, list[str | None]] = field(default_factory=dict)
    settings: Mapping[str, list[Any]] = field(default_factory=dict)
    """Those that differ, with the hosts' facts."""
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
