from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    arch: str
    os: str
    features: frozenset[str] = frozenset()
    """Live CPU features under Linux's names; none of them is assumed from the CPU's model."""
    virtual: bool = False
    cpu_id: str = ""
    """How the OS identifies the CPU model. For people; rules do not match on it."""
    translated: bool = False
    """An x86 process under Rosetta."""
