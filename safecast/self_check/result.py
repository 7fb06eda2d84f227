"""What the self-check has found, in one call of `safecast.verify` or in a whole process."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

_LINES_SHOWN = 8
_COUNTED = ("right", "remembered")
_TOTALS = (
    "right", "right_ops", "remembered", "remembered_ops", "calls", "checked_calls",
    "on_fast_path",  # programs whose further calls nobody counts
)  # fmt: skip


@dataclass
class CheckedProgram:
    name: str
    line: str
    size: int
    """In ops."""
    verdict: str = ""
    """The worst of its calls': "right", "unchecked", "undecided" or "wrong". It is "remembered"
    while only an earlier process has checked it."""
    detail: str = ""
    healed_by: str = ""

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        healed = f"; healed by the variant '{self.healed_by}'" if self.healed_by else ""
        return f"{self.line}: {self.name}: {self.verdict}{detail}{healed}"


@dataclass(repr=False)
class CheckResult:
    """True only if something was compiled, and all of it was checked and right."""

    value: Any = None
    """What the function returned, healed where that was needed."""
    _open: list[CheckedProgram] = field(default_factory=list)
    _totals: Counter[str] = field(default_factory=Counter)
    """By `_TOTALS`. Most programs are only counted, since a process may compile without end."""
    _last_check: float | None = None

    @property
    def findings(self) -> list[CheckedProgram]:
        """The programs that the compiler got wrong."""
        return [program for program in self._open if program.verdict == "wrong"]

    @property
    def coverage(self) -> float:
        """The share of the programs' ops that were found right or wrong, from 0 to 1."""
        right, remembered = self._totals["right_ops"], self._totals["remembered_ops"]
        decided = right + sum(program.size for program in self.findings)
        return decided / (right + remembered + sum(program.size for program in self._open) or 1)

    def __bool__(self) -> bool:
        return self._totals["right"] > 0 and not (self._open or self._totals["remembered"])

    def __repr__(self) -> str:
        programs = sorted(self._open, key=lambda program: program.verdict != "wrong")
        lines = [
            self.headline() + self._about_calls(),
            *(f"  {program}" for program in programs[:_LINES_SHOWN]),
        ]
        if len(programs) > _LINES_SHOWN:
            lines.append(f"  and {len(programs) - _LINES_SHOWN} more")
        return "\n".join(lines)

    def headline(self) -> str:
        counts = Counter({verdict: self._totals[verdict] for verdict in _COUNTED})
        counts += Counter(program.verdict for program in self._open)
        if not counts:
            return "nothing was checked: no compiled program ran on the CPU"
        programs = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"programs: {programs}; coverage {int(100 * self.coverage)}%"

    def to_json(self) -> dict[str, Any]:
        """Without `value`. A program's `detail` may quote an element of a wrong result."""
        return {
            **{name: self._totals[name] for name in _TOTALS},
            "last_check": self._last_check,
            "coverage": self.coverage,
            "not_right": list(map(asdict, self._open)),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> CheckResult:
        programs = [CheckedProgram(**program) for program in data["not_right"]]
        return cls(None, programs, Counter({n: data[n] for n in _TOTALS}), data["last_check"])

    def _about_calls(self) -> str:
        if not (calls := self._totals["calls"]):
            return ""
        least = "at least " if self._totals["on_fast_path"] else ""
        last = f", the last at {clock(self._last_check)}" if self._last_check else ""
        return f"; {self._totals['checked_calls']} of {least}{calls} calls checked{last}"

    def _set(self, program: CheckedProgram, verdict: str) -> None:
        for name, change in ((program.verdict, -1), (verdict, 1)):
            if name in _COUNTED:
                self._totals.update({name: change, f"{name}_ops": change * program.size})
        if verdict not in _COUNTED and program.verdict in ("", *_COUNTED):
            self._open.append(program)
        program.verdict = verdict

    def _add(self, other: CheckResult, prefix: str = "") -> None:
        self._open += [replace(program, line=prefix + program.line) for program in other._open]
        self._totals.update(other._totals)
        self._last_check = max(self._last_check or 0, other._last_check or 0) or None

    def _since(self, earlier: CheckResult) -> CheckResult:
        totals = Counter({name: self._totals[name] - earlier._totals[name] for name in _TOTALS})
        return CheckResult(None, self._open[len(earlier._open) :], totals, self._last_check)


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))
