"""What a hunt is asked to do, and what it writes down."""

from __future__ import annotations

import random
from dataclasses import dataclass, field

from safecast.guard.settings import Settings
from safecast.hunt.generator import SOURCES

RIGHT, CURED, UNJUDGED, CAUGHT = "right", "cured", "not judged", "caught"
NEW, MISS, HARM, OFF, DISPUTED = "new", "miss", "harm", "rule off", "disputed"
FINDINGS = (NEW, MISS, HARM)


@dataclass(frozen=True)
class HuntPlan:
    """All that decides which program has which number, and what is made of it."""

    framework: str
    seed: int
    sources: tuple[str, ...]
    shard: tuple[int, int]
    """This one's number, from 1, and how many there are."""
    settings: Settings
    mutated: tuple[str, ...] = ()
    """The rules whose probes are varied, if not all."""

    def number(self, position: int) -> int:
        """Of this shard's program at that position."""
        return position * self.shard[1] + self.shard[0] - 1

    def seed_of(self, number: int) -> str:
        return f"{self.seed}/{number}"

    def source_of(self, number: int) -> str:
        shares = [SOURCES[source] for source in self.sources]
        return random.Random(f"source {self.seed_of(number)}").choices(self.sources, shares)[0]


@dataclass(frozen=True)
class CaseResult:
    """What came of one program."""

    number: int
    verdict: str
    """RIGHT, CURED, UNJUDGED, or CAUGHT: the `FailureGroup` of its `key` tells more."""
    detail: str = ""
    origin: str = ""
    is_guarded: bool = False
    """A rule matched it, so it ran a second time."""
    rules: list[str] = field(default_factory=list)
    """The one that cured it, or all that matched if it took several."""
    key: str = ""
    seconds: float = 0.0
    """Since the hunt began."""


@dataclass(frozen=True)
class FailureGroup:
    """A group of programs that fail alike under the guard, as its first was diagnosed."""

    key: str
    verdict: str
    """One of FINDINGS, OFF or DISPUTED."""
    number: int
    symptom: str
    detail: str
    kind: str = ""
    ops: list[str] = field(default_factory=list)
    rules: list[str] = field(default_factory=list)
    """Those that miss it, harm it, or would cure it if they were on or the table were used."""
    remedy: str = ""
    """Of the drafted rule, if there is one."""
    draft_id: str = ""
    folder: str = ""
    """Within the hunt's own."""
