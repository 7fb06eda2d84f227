"""Rules as values. docs/rules.md describes each field."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from safecast.table.ranges import Range


@dataclass(frozen=True)
class Facts:
    """All that decides whether a rule applies: one framework release on one host."""

    version: str
    arch: str
    os: str
    features: frozenset[str]
    """The CPU features that the compiler may use."""
    virtual: bool = False
    details: Mapping[str, str] = field(default_factory=dict)
    """For `doctor` only, such as the LLVM version."""


@dataclass(frozen=True)
class Condition:
    versions: Range
    arch: frozenset[str] = frozenset()
    os: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    lacks: frozenset[str] = frozenset()
    virtual: bool | None = None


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


@dataclass(frozen=True)
class Remedy:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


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
