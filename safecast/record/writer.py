"""Runs in the user's process, and writes each call to the journal of its thread."""

from __future__ import annotations

import atexit
import binascii
import contextlib
import dataclasses
import functools
import itertools
import json
import linecache
import os
import platform
import re
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import wrapt
import xxhash

from safecast import host
from safecast._errors import error_summary
from safecast.adapter import Adapter, adapters
from safecast.guard.activation import current_facts
from safecast.guard.children import RECORD_VARIABLE
from safecast.guard.user_line import is_users_file
from safecast.record.format import CUT_SHORT, JOURNAL, MANIFEST, OUTSIDE, SAMPLES, Program, sealed
from safecast.record.store import Store, private_opener

Memory = Callable[[], Any]
"""Gives a value's bytes, as an array."""


@runtime_checkable
class Records(Protocol):
    def record(self, writer: Writer) -> None:
        """Called once the framework is imported. It must change none of the program's numbers."""


class Described(NamedTuple):
    """A value, but for its origin."""

    digest: str
    head: str
    samples: str

    def entry(self, origin: int, has_samples: bool = True) -> str:
        return f'[{self.head},{origin},"{self.samples if has_samples else ""}"]'


class Writer:
    """Of one process."""

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        self.folder, self.has_samples = folder, not manifest["digests_only"]
        self.first_call: int = manifest["from_call"]
        self._cap: int = manifest["cap"] if self.has_samples else 0
        self._start()
        os.register_at_fork(after_in_child=self._start)
        atexit.register(lambda: self.store.flush())

    @property
    def stream(self) -> Stream:
        if (stream := getattr(self._thread, "stream", None)) is None:
            stream = self._thread.stream = Stream(self)
        return stream

    @contextlib.contextmanager
    def or_skipped(self, name: str) -> Iterator[None]:
        """The user's program must go on as it would have."""
        try:
            yield
        except Exception as error:
            self.skip(
                name, str(error) if type(error) is NotImplementedError else error_summary(error)
            )

    def skip(self, name: str, reason: str, device: str = "cpu") -> None:
        if device != "cpu":
            reason = f"it runs on {device}, and only the CPU is recorded"
        self.stream.skip(name, reason)

    def _start(self) -> None:
        self._thread, self.store = threading.local(), Store(self.folder, self._cap)


class Stream:
    """The calls of one thread."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._file = writer, -1
        self.number = 0
        """Of the next call."""
        self._programs: dict[Hashable, int] = {}
        self._lines: dict[tuple[str, int], int] = {}
        self._settings: dict[str, Any] = {}
        self._skipped: set[tuple[str, str]] = set()

    def describe(
        self,
        data: Any,
        dtype: str,
        itemsize: int,
        shape: Sequence[int],
        strides: Sequence[int] = (),
    ) -> Described:
        """`data` are its bytes, as an array."""
        digest, samples = xxhash.xxh3_64_hexdigest(data), b""
        if self._writer.has_samples and (count := data.size // itemsize):
            rows = data.reshape(count, itemsize)[:: count // SAMPLES + (count > SAMPLES) | 1]
            samples = binascii.b2a_base64(rows[:SAMPLES].tobytes(), newline=False)
        self.keep(digest, lambda: data)
        return Described(
            digest, f'"{digest}","{dtype}",{list(shape)},{list(strides)}', samples.decode()
        )

    def keep(self, digest: str, memory: Memory) -> None:
        writer = self._writer
        if writer.store.lacks(digest) and self.number >= writer.first_call:
            writer.store.keep(digest, memory())

    def program(self, key: Hashable, make: Callable[[], Program]) -> int:
        if (number := self._programs.get(key)) is None:
            self._write(["program", vars(make())])
            number = self._programs[key] = len(self._programs)
        return number

    def note_settings(
        self, adapter: Adapter, settings: Mapping[str, Any], explains: Mapping[str, str]
    ) -> None:
        if settings != self._settings.get(adapter.name) and (facts := current_facts(adapter)):
            self._settings[adapter.name], machine = settings, host.detect()
            known = {**dataclasses.asdict(facts), "features": sorted(facts.features)}
            where = {
                "cpu": machine.cpu_id,
                "arch": machine.arch,
                "python": platform.python_version(),
            }
            parts = {"release": facts.version, "host": where, "facts": known}
            self._write(
                ["environment", adapter.name, {**parts, "settings": settings, "explains": explains}]
            )

    def line(self) -> int:
        """That of the user's own code which is running."""
        frame: Any = sys._getframe(1)
        while frame.f_back and not is_users_file(frame.f_code.co_filename):
            frame = frame.f_back
        place = frame.f_code.co_filename, frame.f_lineno or 0
        if (number := self._lines.get(place)) is None:
            text = xxhash.xxh3_64_hexdigest(os.fsencode(linecache.getline(*place).strip()))
            self._write(["line", short_place(f"{place[0]}:{place[1]}"), text])
            number = self._lines[place] = len(self._lines)
        return number

    @contextlib.contextmanager
    def within(self, framework: str, name: str) -> Iterator[None]:
        """Tells, should the process die, what it was in."""
        self._write(["begin", framework, name, self.line()])
        try:
            yield
        finally:
            self._append('["end"]')

    def call(self, program: int, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        self._append(f'["call",{program},{self.line()},[{",".join(inputs)}],[{",".join(outputs)}]]')
        self.number += 1

    def replaced(self, origin: int) -> None:
        self._append(f'["replaced",{origin}]')

    def skip(self, name: str, reason: str) -> None:
        if (name, reason) not in self._skipped:
            self._skipped.add((name, reason))
            self._write(["skipped", name, reason])

    def _write(self, entry: list[Any]) -> None:
        self._append(json.dumps(entry, separators=(",", ":"), default=repr))

    def _append(self, entry: str) -> None:
        """At once, so that a killed run loses none."""
        if self._file == -1:
            self._file = self._open()
        try:
            if self._file >= 0:
                os.write(self._file, sealed(entry))
        except OSError:
            self._file = -2
            with contextlib.suppress(OSError):
                (self._writer.folder / CUT_SHORT).touch(0o600)

    def _open(self) -> int:
        process = getattr(sys.modules.get("multiprocessing"), "current_process", lambda: None)()
        rank = next(
            filter(None, map(os.getenv, ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))), ""
        )
        parts = [
            rank and f"rank{rank}",
            getattr(process, "name", ""),
            threading.current_thread().name,
        ]
        name = "-".join(x for x in parts if x and not x.startswith("Main")) or "main"
        for count in itertools.count(1):
            folder = self._writer.folder / f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:80]}.{count}"
            try:
                folder.mkdir(0o700)
                descriptor = private_opener(
                    folder / JOURNAL, os.O_WRONLY | os.O_CREAT | os.O_APPEND
                )
            except FileExistsError:
                continue
            except OSError:
                break
            weakref.finalize(self, os.close, descriptor).atexit = False
            return descriptor
        return -2


def short_place(line: str | None) -> str | None:
    """Without its folder, which is another on another machine."""
    return line and os.path.basename(line)


def plain(dtype: str, digest: str) -> str:
    """The entry of an input that is no tensor."""
    return json.dumps([digest, dtype, [], [], OUTSIDE, ""])


def start_recording() -> None:
    """Of each framework, once that is imported."""
    writer = Writer(Path(os.environ[RECORD_VARIABLE]))

    def start(name: str, adapter: Records, _module: object) -> None:
        with writer.or_skipped(f"all of {name}"):
            adapter.record(writer)

    for name, adapter in adapters().items():
        if isinstance(adapter, Records):
            wrapt.register_post_import_hook(functools.partial(start, name, adapter), name)
