"""What the self-check has found, in one call of `safecast.verify` or in a whole process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

_LINES_SHOWN = 8


@dataclass
class CheckedProgram:
    name: str
    line: str
    size: int
    """In ops."""
    verdict: str = ""
    """The worst of its calls': "right", "unchecked", "undecided" or "wrong"."""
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
    _right: int = 0
    _right_size: int = 0
    """Right programs are only counted, since a process may compile without end."""

    @property
    def findings(self) -> list[CheckedProgram]:
        """The programs that the compiler got wrong."""
        return [program for program in self._open if program.verdict == "wrong"]

    @property
    def coverage(self) -> float:
        """The share of the programs' ops that were found right or wrong, from 0 to 1."""
        decided = self._right_size + sum(program.size for program in self.findings)
        return decided / (self._right_size + sum(program.size for program in self._open) or 1)

    def __bool__(self) -> bool:
        return self._right > 0 and not self._open

    def __repr__(self) -> str:
        programs = sorted(self._open, key=lambda program: program.verdict != "wrong")
        lines = [self.headline(), *(f"  {program}" for program in programs[:_LINES_SHOWN])]
        if len(programs) > _LINES_SHOWN:
            lines.append(f"  and {len(programs) - _LINES_SHOWN} more")
        return "\n".join(lines)

    def headline(self) -> str:
        counts = Counter(right=self._right) + Counter(program.verdict for program in self._open)
        if not counts:
            return "nothing was checked: no compiled program ran on the CPU"
        programs = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"programs: {programs}; coverage {int(100 * self.coverage)}%"

    def to_json(self) -> dict[str, Any]:
        """Without `value`. A program's `detail` may quote an element of a wrong result."""
        return {
            "right": self._right,
            "right_ops": self._right_size,
            "coverage": self.coverage,
            "not_right": list(map(asdict, self._open)),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> CheckResult:
        programs = [CheckedProgram(**program) for program in data["not_right"]]
        return cls(None, programs, data["right"], data["right_ops"])

    def _set(self, program: CheckedProgram, verdict: str) -> None:
        change = (verdict == "right") - (program.verdict == "right")
        self._right += change
        self._right_size += change * program.size
        if verdict != "right" and program.verdict in ("", "right"):
            self._open.append(program)
        program.verdict = verdict

    def _add(self, other: CheckResult, prefix: str = "") -> None:
        self._open += [replace(program, line=prefix + program.line) for program in other._open]
        self._right += other._right
        self._right_size += other._right_size

    def _since(self, earlier: CheckResult) -> CheckResult:
        right, size = self._right - earlier._right, self._right_size - earlier._right_size
        return CheckResult(None, self._open[len(earlier._open) :], right, size)
