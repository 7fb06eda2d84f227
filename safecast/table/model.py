"""Rules as values. docs/rules.md describes each field."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safecast.table.ranges import Range

DYNAMIC = -1
"""The length of an axis that is known only when the program runs. It passes every test of size."""


class TensorType(NamedTuple):
    dtype: str
    """NumPy's name, or "" for what is no tensor."""
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return DYNAMIC if DYNAMIC in self.shape else math.prod(self.shape)


@dataclass(frozen=True)
class Facts:
    """All that decides whether a rule applies: one framework release on one device of one host."""

    version: str
    arch: str
    os: str
    features: frozenset[str]
    """The CPU features that the compiler may use."""
    virtual: bool = False
    details: Mapping[str, str] = field(default_factory=dict)
    """For `doctor` only, such as the LLVM version."""
    flags: str = ""
    """The user's switches that change what the compiler emits."""
    device: str = "cpu"
    gpu: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Those of `GPU_VERSIONS` that are known. A host's cards may differ, so each has several."""


@dataclass(frozen=True)
class Condition:
    versions: Range
    arch: frozenset[str] = frozenset()
    os: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    lacks: frozenset[str] = frozenset()
    virtual: bool | None = None
    device: str = "cpu"
    gpu: Mapping[str, Range] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Pattern:
    """A test of a value and of the op that makes it. What is empty or None tests nothing."""

    ops: frozenset[str] = frozenset()
    dtypes: frozenset[str] = frozenset()
    size: Range | None = None
    rank: Range | None = None
    attrs: tuple[tuple[str, Range | frozenset[str]], ...] = ()
    operands: tuple[Pattern, ...] = ()
    any_operand: Pattern | None = None
    feeds: Pattern | None = None
    through: frozenset[str] = frozenset()

    @property
    def tests_op(self) -> bool:
        """False if it tests a value's type alone."""
        return bool(self.ops or self.attrs or self.operands or self.any_operand or self.feeds)


@dataclass(frozen=True)
class Remedy:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    preconditions: tuple[tuple[str, frozenset[str]], ...] = ()
    """Tests of attributes, which each of the rule's patterns inherits."""


@dataclass(frozen=True, eq=False)
class Rule:
    id: str
    framework: str
    symptom: str
    evidence: str
    tier: str
    note: str
    links: tuple[str, ...]
    when: tuple[Condition, ...]
    match: tuple[Pattern, ...]
    remedy: Remedy
    probes: tuple[Mapping[str, Any], ...]
    source: str
    """The file that holds the rule."""

    def can_be_probed_on(self, device: str) -> bool:
        return any(probe.get("device", device) == device for probe in self.probes)
