"""Runs a plan from start to report."""

from __future__ import annotations

import contextlib
import platform
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safecast._errors import SafecastError
from safecast.campaign import run_jobs
from safecast.campaign.journal import open_journal
from safecast.conformance.sweep.cells import FAULTS, INEXACT, VERDICTS, Result, SweepCase
from safecast.conformance.sweep.plan import Plan
from safecast.conformance.sweep.runner import Job
from safecast.host import about_target

FORMAT = 1


@dataclass(frozen=True)
class Report:
    plan: Plan
    guard: str  # "off", "default" or "exact"
    compiler: str
    machine: str
    active_rules: list[str]
    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        """What is left wrong although this tier should cure it; without the guard, all of it."""
        failing = FAULTS if self.guard == "default" else FAULTS + INEXACT
        return [result for result in self.results if result.final.verdict in failing]

    def counts(self) -> dict[str, dict[str, int]]:
        """The number of programs by verdict, unguarded and guarded."""
        sides = ("unguarded",) if self.guard == "off" else ("unguarded", "guarded")
        tallies = {s: Counter(getattr(r, s).verdict for r in self.results) for s in sides}
        return {side: {v: tally[v] for v in VERDICTS} for side, tally in tallies.items()}

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "counts": self.counts(), **asdict(self)}


def sweep(
    plan: Plan,
    guard: str,
    *,
    jobs: int,
    journal_path: Path,
    resume: bool = False,
    on_result: Callable[[int, int, str], None] = lambda done, total, name: None,
) -> Report:
    """Leaves the journal in place: delete it once the report is safe."""
    cells = plan.cells()
    if not cells:
        raise SafecastError(f"the {plan.level} level has no such program for {plan.framework}")
    if journal_path.exists() and not resume:
        raise SafecastError(
            f"{journal_path} holds an unfinished sweep: pass --resume, or delete it"
        )
    results: dict[SweepCase, Result] = {}
    workers = [Job(plan.framework, guard) for _ in range(jobs)]

    def keep(line: Mapping[str, Any]) -> None:
        result = Result.from_json(line)
        results[result.cell] = result

    def record(result: Result) -> None:
        add(asdict(result))
        on_result(len(results), len(cells), str(result.cell))

    with contextlib.closing(workers[0]):
        compiler, active_rules = workers[0].describe()
        machine = f"{platform.system()} {platform.machine()}{about_target()}"
        facts = {"guard": guard, "compiler": compiler, "machine": machine, "rules": active_rules}
        with open_journal(journal_path, {"format": FORMAT, **asdict(plan), **facts}, keep) as add:
            due = [cell for cell in cells if cell not in results]
            run_jobs(workers, due, lambda job, cell: [job.run(cell)], record)
    return Report(plan, guard, compiler, machine, active_rules, [results[cell] for cell in cells])
