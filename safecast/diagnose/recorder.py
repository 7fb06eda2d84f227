"""Runs in the user's process, and records each program and a sample of its calls."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safecast._state import firings, is_programs_own
from safecast.diagnose.recording import CALLS_VARIABLE, COMPILING, RecordedProgram, Recording
from safecast.guard.children import RECORDING_VARIABLE
from safecast.guard.settings import Settings
from safecast.guard.user_line import calling_line
from safecast.judge import Verdict

SAMPLED_CALLS = frozenset({1, 8, 64, 512})
# Judging a call takes several times the memory of its arrays.
MAX_CALL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 12
MAX_TOTAL_BYTES = 8 * 2**30

_numbers = itertools.count(1)


@dataclass(frozen=True)
class ProgramHandle:
    """One compiled program's place in the recording."""

    number: int = field(default_factory=lambda: next(_numbers))
    process: int = field(default_factory=os.getpid)
    calls: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @property
    def key(self) -> str:
        return f"{self.process}-{self.number}"


class Recorder:
    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._recording = Recording(Path(os.environ[RECORDING_VARIABLE]))
        self._skipped: set[tuple[str, str]] = set()
        atexit.register(lambda: self.note_firings(ProgramHandle(), COMPILING, Counter()))
        self._sampled = SAMPLED_CALLS | set(map(int, os.environ.get(CALLS_VARIABLE, "").split()))
        self._written = 0
        self.devices = Settings.from_environment(os.environ).devices

    def program(self, name: str, content: bytes, setup: Mapping[str, Any]) -> ProgramHandle:
        """Call it before the compile, and compile within `busy(handle, COMPILING)`."""
        handle = ProgramHandle()
        if self._has_room(handle, COMPILING, len(content)):
            recorded = RecordedProgram(self._framework, name, calling_line(), content, setup)
            self._recording.write(handle.key, COMPILING, "program", [recorded])
        return handle

    def is_sampled(self, call: int) -> bool:
        return call in self._sampled

    def save(
        self,
        handle: ProgramHandle,
        call: int,
        kind: str,
        arrays: Sequence[Any],
        copy: Callable[[Any], Any],
    ) -> bool:
        """The "inputs" or "outputs" of a call. Each has `nbytes`, and `copy` makes it picklable."""
        try:
            if not self._has_room(handle, call, sum(array.nbytes for array in arrays)):
                return False
            self._recording.write(handle.key, call, kind, map(copy, arrays))
        except Exception as error:  # the user's program must go on as it would have
            self.skip(handle, call, f"{kind} not recorded ({type(error).__name__})")
            return False
        return True

    @contextlib.contextmanager
    def busy(self, handle: ProgramHandle, call: int) -> Iterator[None]:
        """Tells, should the process die or hang, what it was doing."""
        self._recording.set_status(handle.number, call)
        before = firings() if call == COMPILING or call in self._sampled else None
        try:
            yield
        except Exception as error:
            self.note_error(handle, call, error)
            raise
        finally:
            self._recording.set_status(0)
            if before is not None:
                self.note_firings(handle, call, before)

    def note_firings(self, handle: ProgramHandle, call: int, before: Counter[str]) -> None:
        if fired := firings() - before:
            with contextlib.suppress(OSError):
                self._recording.write(handle.key, call, "fired", fired)
                if is_programs_own():
                    self._recording.write(handle.key, call, "installed", [])

    def note_error(self, handle: ProgramHandle, call: int, error: Exception) -> None:
        if call == COMPILING or call in self._sampled or not self._recording.entries("error"):
            self._recording.write(handle.key, call, "error", [type(error).__name__, str(error)])

    def note_verdict(
        self, program: RecordedProgram, call: int, part: str, verdict: Verdict
    ) -> None:
        """For a part that is judged in this process, such as the "tracing", and is not right."""
        with contextlib.suppress(OSError):
            self._recording.write(ProgramHandle().key, call, "verdict", [program, part, verdict])

    def skip(self, handle: ProgramHandle, call: int, reason: str) -> None:
        with contextlib.suppress(OSError):
            self._recording.write(handle.key, call, "skipped", [reason])

    def skip_program(self, name: str, reason: str, device: str = "cpu") -> None:
        """For one that cannot be recorded at all. It is noted once, however often it is called."""
        if (name, reason) not in self._skipped:
            self._skipped.add((name, reason))
            self.skip(ProgramHandle(), COMPILING, reason)

    def _has_room(self, handle: ProgramHandle, call: int, size: int) -> bool:
        if size > MAX_CALL_BYTES:
            self.skip(handle, call, f"too large: over {MAX_CALL_BYTES >> 20} MiB")
        elif self._written + size > MAX_TOTAL_BYTES:
            self.skip(handle, call, f"not recorded: the {MAX_TOTAL_BYTES >> 30} GiB were used up")
        elif 2 * size > shutil.disk_usage(self._recording.folder).free:
            self.skip(handle, call, "not recorded: the temporary folder is short of room")
        else:
            self._written += size
            return True
        return False
