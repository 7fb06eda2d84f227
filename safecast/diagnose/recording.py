"""The folder through which the recorder, in processes that may die at any time, tells what ran."""

from __future__ import annotations

import os
import pickle
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CALLS_VARIABLE = "SAFECAST_RECORDING_CALLS"

COMPILING = 0
"""Stands for a call's number, which counts from 1."""

# The program in hand (0 for none), its call, since when, and the thread's count of calls.
_STATUS = struct.Struct("qqdq")


@dataclass(frozen=True)
class RecordedProgram:
    """A program as the user's process handed it to the compiler."""

    framework: str
    name: str
    line: str | None
    content: bytes
    setup: Mapping[str, Any]


@dataclass(frozen=True)
class Busy:
    """A compile or call that has begun and not ended."""

    key: str
    call: int
    since: float


class Recording:
    """Entries are named `key.call.kind`, where a key is `process-program`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._threads = folder / "threads"
        self._threads.mkdir(parents=True, exist_ok=True)
        self._calls: dict[str, int] = {}

    def write(self, key: str, call: int, kind: str, items: Iterable[Any]) -> None:
        path = self.folder / f"{key}.{call}.{kind}"
        partial = self.folder / f"{path.name}-partial"
        with partial.open("wb") as file:
            for item in items:  # one at a time, so that no more than one is copied
                pickle.dump(item, file, protocol=5)
        partial.rename(path)

    def read(self, key: str, call: int, kind: str) -> list[Any] | None:
        path, items = self.folder / f"{key}.{call}.{kind}", []
        if not path.exists():
            return None
        with path.open("rb") as file:
            while file.peek(1):
                items.append(pickle.load(file))
        return items

    def entries(self, kind: str) -> list[tuple[str, int]]:
        """The (key, call) of each entry of this kind, oldest first."""
        paths = sorted(self.folder.glob(f"*.{kind}"), key=lambda path: path.stat().st_mtime_ns)
        return [(path.name.split(".")[0], int(path.name.split(".")[1])) for path in paths]

    def set_status(self, program: int, call: int = COMPILING) -> None:
        """Says what this thread is busy with; program 0 is nothing."""
        thread = f"{os.getpid()}-{threading.get_ident()}"
        count = self._calls[thread] = self._calls.get(thread, 0) + (call != COMPILING)
        descriptor = os.open(f"{self._threads}/{thread}", os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(descriptor, _STATUS.pack(program, call, time.time(), count))
        os.close(descriptor)

    def busy(self) -> list[Busy]:
        return [
            Busy(f"{process}-{program}", call, since)
            for process, (program, call, since, _) in self._statuses()
            if program
        ]

    def call_count(self) -> int:
        return sum(status[3] for _, status in self._statuses())

    def _statuses(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        for path in self._threads.iterdir():
            if len(data := path.read_bytes()) == _STATUS.size:
                yield path.name.partition("-")[0], _STATUS.unpack(data)
