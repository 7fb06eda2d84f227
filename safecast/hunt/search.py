"""Hands programs to the jobs until the budget is spent, and writes down what comes back."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safecast._errors import Inconclusive, SafecastError
from safecast.campaign import run_jobs
from safecast.campaign.journal import open_journal
from safecast.hunt.job import Job
from safecast.hunt.model import CAUGHT, DISPUTED, UNJUDGED, CaseResult, FailureGroup, HuntPlan

_JOURNAL, _FORMAT = "hunt.jsonl", 1
_MOST_UNJUDGED_IN_A_ROW = 20

Entry = CaseResult | FailureGroup


@dataclass(frozen=True)
class Limits:
    seconds: float = math.inf
    """Of all the hunt's runs together. What is begun by then is finished."""
    programs: int | None = None
    jobs: int = 1
    memory: int = 3 * 2**30
    """For each process, in bytes."""


class Hunt:
    """Takes a folder that is empty, or that holds a hunt of the same `header`."""

    def __init__(self, plan: HuntPlan, folder: Path, header: Mapping[str, Any]) -> None:
        self._plan, self._folder, self.header = plan, folder, header
        self.results: dict[int, CaseResult] = {}
        self.groups: dict[str, FailureGroup] = {}
        self._claims: dict[str, int] = {}
        """For each group, the program that is diagnosed for all of it."""
        self._unjudged = 0

    @property
    def seconds(self) -> float:
        """That the hunt has taken, in all its runs."""
        return max((each.seconds for each in self.results.values()), default=0.0)

    def run(self, limits: Limits, show: Callable[[Entry], None]) -> None:
        """However it ends, the journal is whole and no process is left."""
        plan, path = self._plan, self._folder / _JOURNAL
        if not path.exists() and any(self._folder.glob("*")):
            problem = f"{self._folder} is neither empty nor a hunt's"
            raise SafecastError(f"{problem}; name another folder with --out")

        def record(entry: Entry) -> None:
            add({"catch" if isinstance(entry, FailureGroup) else "program": asdict(entry)})
            show(entry)
            self._unjudged = self._unjudged + 1 if entry.verdict == UNJUDGED else 0
            if self._unjudged == _MOST_UNJUDGED_IN_A_ROW:
                raise SafecastError(f"no program can be judged here: {entry.detail}")

        with open_journal(path, {"format": _FORMAT, **self.header}, self._keep) as add:
            self._began = time.monotonic() - self.seconds
            end = self._began + limits.seconds
            numbers = map(plan.number, itertools.islice(itertools.count(), limits.programs))
            new = (number for number in numbers if number not in self.results)
            due = itertools.takewhile(lambda _: time.monotonic() < end, new)
            jobs = [Job(plan, self._folder, limits.memory) for _ in range(limits.jobs)]
            run_jobs(jobs, due, self._examine, record)

    def _keep(self, line: Mapping[str, Any]) -> None:
        if "catch" in line:
            self.groups[line["catch"]["key"]] = FailureGroup(**line["catch"])
        else:
            self.results[line["program"]["number"]] = CaseResult(**line["program"])

    def _examine(self, job: Job, number: int) -> Iterator[Entry]:
        try:
            found = job.examine(number, list(self.groups.values()))
        except Inconclusive as failure:
            found = CaseResult(number, UNJUDGED, f"it could not be examined ({failure})"[:200])
        is_new = found.verdict == CAUGHT and found.key not in self.groups
        if is_new and self._claims.setdefault(found.key, number) == number:
            try:
                yield job.diagnose(found)
            except Inconclusive as failure:
                problem = f"it could not be diagnosed ({failure})"
                yield FailureGroup(found.key, DISPUTED, number, found.detail, problem)
        yield replace(found, seconds=round(time.monotonic() - self._began, 2))
