"""What `hunt` needs of a framework, beside its `Backend`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, runtime_checkable

from safecast.adapter import adapters
from safecast.diagnose.backend import B, Diagnoses
from safecast.judge import Case, Verdict
from safecast.sandbox.session import Session
from safecast.table import Rule

SOURCES = {"graphs": 6, "probes": 3, "models": 1}
"""Each with its share of the programs."""


@dataclass(frozen=True)
class GeneratedCase:
    case: Case[Any]
    origin: str = ""
    """The rule whose probe it was made from, or the name of the model's fragment."""
    setup: Mapping[str, Any] = field(default_factory=dict)
    """For the `Backend`."""


@dataclass(frozen=True, eq=False)
class Generator(ABC, Generic[B]):
    """Its methods may raise Inconclusive. Like a `Backend`, it calls its framework in a sandbox."""

    session: Session
    rules: Sequence[Rule]
    """Those whose probes it may mutate."""

    hang_after: ClassVar[float] = 20.0
    """The seconds within which any of its programs compiles."""
    incidental_ops: ClassVar[frozenset[str]] = frozenset()
    """Ops that do not tell one fault from another."""
    cache_variable: ClassVar[str] = ""
    """Names the compiler's cache on disk. Unless it is set, a hunt has a cache of its own."""

    @abstractmethod
    def draw(self, source: str, seed: str) -> GeneratedCase:
        """A valid program of a few megabytes at most, and the same one for the same seed."""

    def test(self, backend: B, case: Case[Any]) -> Verdict:
        """As `Backend.test`, but raises Inconclusive if no wrong value could have been seen."""
        return backend.test(case)

    def memory(self, backend: B, case: Case[Any]) -> int | None:
        """The bytes that a call needs, with its inputs and results. None if that is unknown."""
        return None


@runtime_checkable
class Hunts(Diagnoses, Protocol):
    def generator_type(self) -> type[Generator[Any]]: ...


def has_portable_probes(rule: Rule) -> bool:
    """A probe that is bound to a device may need tens of gigabytes, so a hunt does not vary it."""
    return not any("device" in probe for probe in rule.probes)


def hunting_adapters() -> dict[str, Hunts]:
    return {name: each for name, each in adapters().items() if isinstance(each, Hunts)}
