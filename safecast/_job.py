"""Sums up a job: each process keeps its totals in a folder, and the job's owner reads them."""

from __future__ import annotations

import atexit
import contextlib
import copy
import json
import os
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safecast._events import Line
from safecast.guard.children import JOB_VARIABLE
from safecast.self_check.result import CheckResult

_PROMPT_WRITES, _SECONDS_BETWEEN = 200, 1.0
_PROCESSES_SHOWN = 16


@dataclass
class Totals:
    """Of one process."""

    process: int
    rank: int | None = None
    test: str = ""
    """The pytest test that started it."""
    fired: Counter[str] = field(default_factory=Counter)
    lines: dict[str, str | None] = field(default_factory=dict)
    """Where each rule first fired."""
    checks: CheckResult | None = None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "checks": None if self.checks is None else self.checks.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Totals:
        checks = data["checks"] and CheckResult.from_json(data["checks"])
        return cls(**{**data, "fired": Counter(data["fired"]), "checks": checks})

    @property
    def name(self) -> str:
        return f"process {self.process}" if self.rank is None else f"rank {self.rank}"


class Tally:
    """Keeps this process's `Totals` on disk as they grow, since it may end without notice."""

    def __init__(self, rank: Callable[[], int | None]) -> None:
        self._rank = rank
        self.labels: Mapping[str, str] = {}
        """What to call a rule, if not by its id alone."""
        self.checks: CheckResult | None = None
        """The installation's. A forked child leaves out what it has inherited of that."""
        self._start()
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._start)

    def note(self, rule: str | None, line: Line) -> None:
        with self._lock:
            if rule := rule and self.labels.get(rule, rule):
                self._totals.fired[rule] += 1
                if rule not in self._totals.lines:
                    self._totals.lines[rule] = line()
            self._notes += 1
            self._is_stale = True
            if self._notes == _PROMPT_WRITES and (util := sys.modules.get("multiprocessing.util")):
                util.Finalize(None, self._flush, exitpriority=0)  # its workers skip atexit
            if self._notes <= _PROMPT_WRITES or time.monotonic() > self._next_write:
                self._flush()

    def _start(self) -> None:
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        self._totals, self._lock = Totals(os.getpid(), test=test), threading.RLock()
        self._name, self._notes, self._is_stale = f"{os.getpid()}-{os.urandom(4).hex()}", 0, False
        self._inherited = CheckResult() if self.checks is None else copy.deepcopy(self.checks)

    def _finish(self) -> None:
        self._is_stale = self._notes > 0  # calls are counted without an event
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            if not self._is_stale:
                return
            totals, self._is_stale = self._totals, False
            self._next_write = time.monotonic() + _SECONDS_BETWEEN
            totals.checks = None if self.checks is None else self.checks._since(self._inherited)
            totals.rank = totals.rank if (rank := self._rank()) is None else rank
            for folder in filter(None, os.environ.get(JOB_VARIABLE, "").split(os.pathsep)):
                with contextlib.suppress(FileNotFoundError):  # the job has been summed up
                    (partial := Path(folder, self._name)).write_text(json.dumps(totals.to_json()))
                    partial.replace(partial.with_suffix(".json"))


def new_folder() -> str:
    """This process and those that it starts keep their totals there from now on."""
    import tempfile

    folder = tempfile.mkdtemp(prefix="safecast-job-")
    os.environ[JOB_VARIABLE] = os.pathsep.join(filter(None, [folder, os.getenv(JOB_VARIABLE)]))
    return folder


def collect(folder: str) -> list[Totals]:
    """By rank. It removes the folder, so a second call gives nothing."""
    found = [Totals.from_json(json.loads(p.read_bytes())) for p in Path(folder).glob("*.json")]
    shutil.rmtree(folder, ignore_errors=True)
    return sorted(found, key=lambda each: (each.rank is None, each.rank, each.process))


def fired_lines(job: Sequence[Totals]) -> Iterator[str]:
    fired = sum((each.fired for each in job), Counter[str]())
    counts = ", ".join(f"{rule} x{count}" for rule, count in fired.items())
    yield f"safecast: fired: {counts or 'none'}"
    busy = [each for each in job if each.fired] if _has_several(job) else []
    for each in busy[:_PROCESSES_SHOWN]:
        for rule, count in each.fired.items():
            yield f"  {each.name}: {rule} x{count}, first at {each.lines[rule] or 'unknown line'}"
    if len(busy) > _PROCESSES_SHOWN:
        yield f"  and {len(busy) - _PROCESSES_SHOWN} more processes"


def check_lines(job: Sequence[Totals]) -> Iterator[str]:
    checked = [(each.name, each.checks) for each in job if each.checks is not None]
    total = CheckResult()
    for name, checks in checked:
        total._add(checks, f"{name}: " if _has_several(job) else "")
    if checked:
        yield f"safecast: self-check: {total!r}"


def print_summary(folder: str) -> None:
    """For `safecast run`. Nothing, if no process has imported a framework."""
    if (job := collect(folder)) and sys.stderr:
        print(*fired_lines(job), *check_lines(job), sep="\n", file=sys.stderr, flush=True)


def _has_several(job: Sequence[Totals]) -> bool:
    return len(job) > 1 or any(each.rank is not None for each in job)
