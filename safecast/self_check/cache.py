"""What earlier processes learnt of a program. Holds a hash of it, and none of its data."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safecast import _clock
from safecast.self_check.schedule import Progress
from safecast.table.measurements import cache_folder, digest, store

FORMAT = 2
"""Raise it when a verdict or the name of a variant comes to mean something else."""
_SLOTS = 2**14
"""A program takes the place of any other in its slot, which bounds the cache with no sweeping."""


@dataclass(frozen=True)
class CachedVerdict:
    verdict: str = "right"
    variant: str = ""
    """The way to compile it that was right, if the usual one was not."""
    fault: str = ""
    """The kind of verdict that the usual one got."""


@dataclass(frozen=True)
class VerdictCache:
    """It says nothing of its own trouble, which costs no more than a repeated check."""

    key: str

    @functools.cached_property
    def path(self) -> Path:
        return cache_folder() / f"verdicts-{FORMAT}" / str(int(self.key, 16) % _SLOTS)

    def read(self) -> tuple[CachedVerdict, Progress] | None:
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            seal, verdict, progress = json.loads(self.path.read_bytes())
            if seal == digest([self.key, verdict, progress]):
                progress["blank"] = tuple(progress["blank"])
                return CachedVerdict(**verdict), Progress(**progress)
        return None

    def write(self, verdict: CachedVerdict, progress: Progress) -> None:
        parts = [vars(verdict), vars(progress)]
        with contextlib.suppress(OSError):
            store(self.path, json.dumps([digest([self.key, *parts]), *parts]))

    @contextlib.contextmanager
    def crash_marker(self, step: str) -> Iterator[None]:
        """Leaves a file behind if the process dies within. Its length counts such deaths in a row,
        and its lock tells the living apart."""
        mark, earlier = self._mark(step), self.crashes_in(step)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                mark.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(file := stack.enter_context(mark.open("a")), fcntl.LOCK_SH)
                stack.callback(mark.unlink, missing_ok=True)
                file.truncate(earlier + 1)
            yield

    def crashes_in(self, step: str) -> int:
        try:
            with self._mark(step).open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = os.fstat(file.fileno())
                return status.st_size if status.st_nlink else 0  # else its owner has just finished
        except OSError:
            return 0

    def seconds_since_crash(self, step: str) -> float:
        try:
            return _clock.date() - self._mark(step).stat().st_mtime
        except OSError:
            return math.inf

    def _mark(self, step: str) -> Path:
        return self.path.with_suffix(f".{step}")
