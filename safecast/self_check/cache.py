"""What earlier processes learnt of a program. Holds a hash of it, and none of its data."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safecast.judge import OUTCOMES
from safecast.table.measurements import store, warn_of_cache

FORMAT = 1
"""Raise it when a verdict or the name of a variant comes to mean something else."""


@dataclass(frozen=True)
class CachedVerdict:
    verdict: str
    variant: str = ""
    """The way to compile it that was right, if the usual one was not."""
    calls: int = 0
    """The sample is done up to this call."""
    blank: tuple[int, ...] = ()
    """The inputs that held one value throughout in every checked call."""


@dataclass(frozen=True)
class VerdictCache:
    path: Path

    def read(self) -> CachedVerdict | None:
        try:
            data = json.loads(self.path.read_bytes())
            if data["verdict"] not in OUTCOMES:
                raise ValueError(data["verdict"])
            blank = tuple(map(int, data["blank"]))
            return CachedVerdict(data["verdict"], str(data["variant"]), int(data["calls"]), blank)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError):
            warn_of_cache(f"ignores unreadable verdicts in {self.path.parent}, and checks again")
            return None

    def write(self, cached: CachedVerdict) -> None:
        store(self.path, json.dumps(dataclasses.asdict(cached)))

    @contextlib.contextmanager
    def crash_marker(self, step: str) -> Iterator[None]:
        """Leaves a file behind if the process dies within. Its length counts such deaths in a row,
        and its lock tells the living apart."""
        mark, earlier = self._mark(step), self.crashes_in(step)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # `write` warns of a cache that takes nothing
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

    def _mark(self, step: str) -> Path:
        return self.path.with_suffix(f".{step}")
