"""What `safecast.status()` gives."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from safecast.table import Rule

if TYPE_CHECKING:
    from safecast.self_check.result import CheckResult


@dataclass(frozen=True)
class RuleStatus:
    id: str
    state: str
    """"active", "inactive", "disabled", or "unguarded": the fault is present, and not cured."""
    reason: str
    evidence: str
    fired: int


def label(status: RuleStatus | Rule) -> str:
    return status.id + (" (reported only)" if status.evidence == "reported" else "")


class Statuses(list[RuleStatus]):
    """A list that shows as one line, since a notebook prints it."""

    self_check: CheckResult | None = None
    """What it has found so far, if it is on."""

    def firings(self) -> str:
        return ", ".join(f"{label(s)} x{s.fired}" for s in self if s.fired) or "none"

    def to_json(self) -> dict[str, Any]:
        checks = None if self.self_check is None else self.self_check.to_json()
        return {"format": 1, "rules": list(map(asdict, self)), "self_check": checks}

    def __repr__(self) -> str:
        states = ", ".join(f"{n} {state}" for state, n in Counter(s.state for s in self).items())
        checked = "" if self.self_check is None else f"; self-check: {self.self_check.headline()}"
        return f"<{len(self)} rule statuses: {states}; fired: {self.firings()}{checked}>"
