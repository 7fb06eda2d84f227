"""Hands programs to the jobs until the budget is spent, and writes down what comes back."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from safecast._errors import SafecastError
from safecast.hunt.job import Job
from safecast.hunt.logbook import Logbook
from safecast.hunt.model import CAUGHT, DISPUTED, UNJUDGED, Catch, Encounter, HuntPlan
from safecast.sandbox import CallFailed

_MOST_UNJUDGED_IN_A_ROW = 20


@dataclass(frozen=True)
class Limits:
    seconds: float = math.inf
    """Of all the hunt's runs together. What is begun by then is finished."""
    programs: int | None = None
    jobs: int = 1
    memory: int = 3 * 2**30
    """For each process, in bytes."""


class Hunt:
    def __init__(
        self,
        plan: HuntPlan,
        limits: Limits,
        logbook: Logbook,
        show: Callable[[Encounter | Catch], None] = lambda _: None,
    ) -> None:
        self._limits, self._logbook, self._show = limits, logbook, show
        self._jobs = [Job(plan, logbook.folder, limits.memory) for _ in range(limits.jobs)]
        self._began = time.monotonic() - logbook.seconds
        numbers = map(plan.number, itertools.islice(itertools.count(), limits.programs))
        self._numbers = (number for number in numbers if number not in logbook.encounters)
        self._pool = ThreadPoolExecutor(limits.jobs)
        self._tasks: dict[Future[Any], tuple[Job, int | Encounter]] = {}
        """What each job is at: the number that it examines, or what it diagnoses."""
        self._unjudged = 0

    def run(self) -> None:
        """However it ends, the logbook is whole and no process is left."""
        try:
            for job in self._jobs:
                self._next_program(job)
            while self._tasks:
                for task in wait(self._tasks, return_when=FIRST_COMPLETED).done:
                    self._finish(task, *self._tasks.pop(task))
        finally:
            is_busy = True
            while is_busy:  # a thread may be just about to start its process
                is_busy = bool(wait(self._tasks, timeout=0.05).not_done)
                for job in self._jobs:
                    job.close()
            self._pool.shutdown()

    def _next_program(self, job: Job) -> None:
        in_time = time.monotonic() - self._began < self._limits.seconds
        if in_time and (number := next(self._numbers, None)) is not None:
            catches = list(self._logbook.catches.values())
            self._tasks[self._pool.submit(job.examine, number, catches)] = job, number

    def _finish(self, task: Future[Any], job: Job, subject: int | Encounter) -> None:
        if isinstance(subject, Encounter):
            found = subject
            try:
                self._note(task.result())
            except CallFailed as failure:
                problem = f"it could not be diagnosed ({failure})"
                self._note(Catch(found.key, DISPUTED, found.number, found.detail, problem))
        else:
            try:
                found = task.result()
            except CallFailed as failure:
                found = Encounter(subject, UNJUDGED, f"it could not be examined ({failure})"[:200])
            if found.verdict == CAUGHT and not self._is_claimed(found.key):
                self._tasks[self._pool.submit(job.diagnose, found)] = job, found
                return
        self._note(replace(found, seconds=round(time.monotonic() - self._began, 2)))
        self._unjudged = self._unjudged + 1 if found.verdict == UNJUDGED else 0
        if self._unjudged == _MOST_UNJUDGED_IN_A_ROW:
            raise SafecastError(f"no program can be judged here: {found.detail}")
        self._next_program(job)

    def _is_claimed(self, key: str) -> bool:
        begun = (subject for _, subject in self._tasks.values() if isinstance(subject, Encounter))
        return key in self._logbook.catches or any(found.key == key for found in begun)

    def _note(self, entry: Encounter | Catch) -> None:
        self._logbook.add(entry)
        self._show(entry)
