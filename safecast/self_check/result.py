"""What the self-check has found, in one call of `safecast.verify` or in a whole process."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from safecast.judge import OUTCOMES

_LINES_SHOWN, _MOST_GAPS = 8, 100
_COUNTED = ("right", "remembered")
Layer = Literal["compiler", "tracing", "kernel", "derivative"]
_LAYERS = {
    "tracing": "traced functions",
    "kernel": "kinds of kernel calls",
    "derivative": "kinds of derivatives",
}
"""What is checked beside compiled programs. Only a fault there changes the result's truth."""
_TOTALS = (
    *(f"{layer}_{verdict}" for layer in _LAYERS for verdict in OUTCOMES),
    "right", "right_ops", "remembered", "remembered_ops", "calls", "checked_calls",
    "outputs", "decided_outputs",  # of the checked calls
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
    layer: Layer = "compiler"
    decided: float = 0
    """Of an undecided one: the share of its outputs that were right in every checked call."""

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        healed = f"; healed by the variant '{self.healed_by}'" if self.healed_by else ""
        name = f"the tracing of {self.name}" if self.layer == "tracing" else self.name
        return f"{self.line}: {name}: {self.verdict}{detail}{healed}"


@dataclass(repr=False)
class CheckResult:
    """True only if something was compiled, and all of it was checked and right."""

    value: Any = None
    """What the function returned, healed where that was needed."""
    _open: list[CheckedProgram] = field(default_factory=list)
    _totals: Counter[str] = field(default_factory=Counter)
    """By `_TOTALS`. Most programs are only counted, since a process may compile without end."""
    _last_check: float | None = None
    _gaps: list[CheckedProgram] = field(default_factory=list)
    """The first few functions whose tracing is open, and the kernels that go unchecked."""

    @property
    def findings(self) -> list[CheckedProgram]:
        """The programs that the compiler got wrong."""
        return [program for program in self._open if program.verdict == "wrong"]

    @property
    def coverage(self) -> float:
        """The share of the programs' ops that were found right or wrong, from 0 to 1."""
        right, remembered = self._totals["right_ops"], self._totals["remembered_ops"]
        shares = ((x.size, 1 if x.verdict == "wrong" else x.decided) for x in self._open)
        decided = right + sum(size * share for size, share in shares)
        return decided / (right + remembered + sum(program.size for program in self._open) or 1)

    def __bool__(self) -> bool:
        return self._totals["right"] > 0 and not (self._open or self._totals["remembered"])

    def __repr__(self) -> str:
        programs = sorted(self._open, key=lambda program: program.verdict != "wrong")
        programs += [gap for gap in self._gaps if gap.verdict != "wrong"]
        lines = [
            self.headline() + self._about_calls(),
            *self._about_layers(),
            *(f"  {program}" for program in programs[:_LINES_SHOWN]),
        ]
        if len(programs) > _LINES_SHOWN:
            lines.append(f"  and {len(programs) - _LINES_SHOWN} more")
        return "\n".join(lines)

    def headline(self) -> str:
        counts = Counter({verdict: self._totals[verdict] for verdict in _COUNTED})
        counts += Counter(program.verdict for program in self._open)
        if not counts:
            is_idle = not self._totals["kernel_right"]
            return "nothing was checked: " * is_idle + "no compiled program ran"
        programs = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"programs: {programs}; coverage {int(100 * self.coverage)}%"

    def to_json(self) -> dict[str, Any]:
        """Without `value`. A program's `detail` may quote an element of a wrong result."""
        return {
            **{name: self._totals[name] for name in _TOTALS},
            "last_check": self._last_check,
            "coverage": self.coverage,
            "not_right": list(map(asdict, self._open)),
            "gaps": list(map(asdict, self._gaps)),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> CheckResult:
        programs, gaps = ([CheckedProgram(**x) for x in data[key]] for key in ("not_right", "gaps"))
        return cls(None, programs, Counter({n: data[n] for n in _TOTALS}), data["last_check"], gaps)

    def _about_layers(self) -> Iterator[str]:
        for layer, words in _LAYERS.items():
            counts = ((self._totals[f"{layer}_{verdict}"], verdict) for verdict in OUTCOMES)
            if shown := ", ".join(f"{count} {verdict}" for count, verdict in counts if count):
                yield f"  {words}: {shown}"

    def _about_calls(self) -> str:
        if not (calls := self._totals["calls"]):
            return ""
        least = "at least " if self._totals["on_fast_path"] else ""
        last = f", the last at {clock(self._last_check)}" if self._last_check else ""
        return f"; {self._totals['checked_calls']} of {least}{calls} calls checked{last}"

    def _set(self, program: CheckedProgram, verdict: str) -> None:
        earlier, program.verdict = program.verdict, verdict
        for name, change in ((earlier, -1), (verdict, 1)):
            if program.layer in _LAYERS:
                self._totals[f"{program.layer}_{name}"] += change
            elif name in _COUNTED:
                self._totals.update({name: change, f"{name}_ops": change * program.size})
        is_first_gap = verdict not in _COUNTED and earlier in ("", *_COUNTED)
        if verdict == "wrong" if program.layer in _LAYERS else is_first_gap:
            self._open.append(program)
        elif is_first_gap and program.layer == "tracing" and len(self._gaps) < _MOST_GAPS:
            self._gaps.append(program)

    def _add(self, other: CheckResult, prefix: str = "") -> None:
        self._open += [replace(program, line=prefix + program.line) for program in other._open]
        self._gaps += [replace(program, line=prefix + program.line) for program in other._gaps]
        self._totals.update(other._totals)
        self._last_check = max(self._last_check or 0, other._last_check or 0) or None

    def _since(self, earlier: CheckResult) -> CheckResult:
        totals = Counter({name: self._totals[name] - earlier._totals[name] for name in _TOTALS})
        programs, gaps = self._open[len(earlier._open) :], self._gaps[len(earlier._gaps) :]
        return CheckResult(None, programs, totals, self._last_check, gaps)


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))
