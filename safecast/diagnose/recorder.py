"""Runs in the user's process, and writes each program and a sample of its calls to the journal."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import wrapt

from safecast.diagnose.recording import CALLS_VARIABLE, COMPILING, Compiled, Journal
from safecast.frameworks import Framework, all_frameworks
from safecast.guard.children import JOURNAL_VARIABLE
from safecast.guard.source import calling_line
from safecast.guard.state import firings

SAMPLED_CALLS = frozenset({1, 8, 64, 512})
# Judging a call takes several times the memory of its arrays.
MAX_CALL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 12
MAX_TOTAL_BYTES = 8 * 2**30

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Entry:
    """One compiled program's place in the journal."""

    number: int = field(default_factory=lambda: next(_numbers))
    process: int = field(default_factory=os.getpid)
    calls: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @property
    def key(self) -> str:
        return f"{self.process}-{self.number}"


@functools.cache
def start_recorders() -> None:
    for name, framework in all_frameworks().items():
        if framework.has_part("diagnose"):
            wrapt.register_post_import_hook(functools.partial(_start, framework), name)


def _start(framework: Framework, _module: object) -> None:
    recorder = Recorder(framework.name, Journal(Path(os.environ[JOURNAL_VARIABLE])))
    atexit.register(lambda: recorder.note_firings(Entry(), COMPILING, Counter()))
    try:
        framework.part("diagnose").BACKEND.record(recorder)
    except Exception as error:
        reason = f"everything, as this {framework.name} cannot be recorded: {error}"
        recorder.skip(Entry(), COMPILING, reason)


class Recorder:
    def __init__(self, framework: str, journal: Journal) -> None:
        self._framework, self._journal = framework, journal
        self._sampled = SAMPLED_CALLS | set(map(int, os.environ.get(CALLS_VARIABLE, "").split()))
        self._written = 0

    def program(self, name: str, content: bytes, setup: Mapping[str, Any]) -> Entry:
        """Call it before the compile, and compile within `busy(entry, COMPILING)`."""
        entry = Entry()
        if self._has_room(entry, COMPILING, len(content)):
            compiled = Compiled(self._framework, name, calling_line(), content, setup)
            self._journal.write(entry.key, COMPILING, "program", [compiled])
        return entry

    def is_sampled(self, call: int) -> bool:
        return call in self._sampled

    def save(
        self, entry: Entry, call: int, kind: str, arrays: Sequence[Any], copy: Callable[[Any], Any]
    ) -> bool:
        """The "inputs" or "outputs" of a call. Each has `nbytes`, and `copy` makes it picklable."""
        try:
            if not self._has_room(entry, call, sum(array.nbytes for array in arrays)):
                return False
            self._journal.write(entry.key, call, kind, map(copy, arrays))
        except Exception as error:  # the user's program must go on as it would have
            self.skip(entry, call, f"{kind} not recorded ({type(error).__name__})")
            return False
        return True

    @contextlib.contextmanager
    def busy(self, entry: Entry, call: int) -> Iterator[None]:
        """Tells, should the process die or hang, what it was doing."""
        self._journal.set_status(entry.number, call)
        before = firings() if call == COMPILING or call in self._sampled else None
        try:
            yield
        except Exception as error:
            self.note_error(entry, call, error)
            raise
        finally:
            self._journal.set_status(0)
            if before is not None:
                self.note_firings(entry, call, before)

    def note_firings(self, entry: Entry, call: int, before: Counter[str]) -> None:
        if fired := firings() - before:
            with contextlib.suppress(OSError):
                self._journal.write(entry.key, call, "fired", fired)

    def note_error(self, entry: Entry, call: int, error: Exception) -> None:
        if call == COMPILING or call in self._sampled or not self._journal.entries("error"):
            self._journal.write(entry.key, call, "error", [type(error).__name__, str(error)])

    def skip(self, entry: Entry, call: int, reason: str) -> None:
        with contextlib.suppress(OSError):
            self._journal.write(entry.key, call, "skipped", [reason])

    def _has_room(self, entry: Entry, call: int, size: int) -> bool:
        if size > MAX_CALL_BYTES:
            self.skip(entry, call, f"too large: over {MAX_CALL_BYTES >> 20} MiB")
        elif self._written + size > MAX_TOTAL_BYTES:
            self.skip(entry, call, f"not recorded: the {MAX_TOTAL_BYTES >> 30} GiB were used up")
        elif 2 * size > shutil.disk_usage(self._journal.folder).free:
            self.skip(entry, call, "not recorded: the temporary folder is short of room")
        else:
            self._written += size
            return True
        return False
