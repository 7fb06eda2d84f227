"""Opens a recording, which may be a stranger's. It raises SafecastError for a damaged one."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import xxhash

from safecast._errors import SafecastError, first_line
from safecast.record.format import (
    CUT_SHORT,
    FORMAT,
    GENERATOR,
    JOURNAL,
    MANIFEST,
    MOST_LINE_BYTES,
    NUMBER,
    OUTSIDE,
    VALUES,
    Call,
    Environment,
    Line,
    Program,
    Value,
    dtype_of,
    stored_order,
    unsealed,
)

_MOST_MANIFEST_BYTES, _MOST_AXES, _MOST_DESCRIBED_BYTES = 2**22, 32, 2**40
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OSError)


class Recording:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MANIFEST).exists():
            raise SafecastError(f"{folder} is no recording: it has no {MANIFEST}")
        with self.reading(MANIFEST):
            if _regular(folder / MANIFEST).stat().st_size > _MOST_MANIFEST_BYTES:
                raise ValueError(f"it has over {_MOST_MANIFEST_BYTES >> 20} MiB")
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] != FORMAT:
                version = first_line(manifest["format"], 20)
                raise SafecastError(
                    f"{folder} has the format {version}; upgrade safecast to open it"
                )
            self.command = [str(word) for word in manifest["command"]]
            self.returncode: int | None = (
                None if "returncode" not in manifest else int(manifest["returncode"])
            )
            """None if `record` was killed."""
            sizes = dict(manifest.get("journal_bytes", {}))
        self.is_cut_short = (folder / CUT_SHORT).exists()
        paths = sorted(folder.glob(f"*/{JOURNAL}"), key=lambda x: (x.parent.name != "main.1", x))
        self.journals = {path.parent.name: Journal(self, path) for path in paths}
        for name, size in sizes.items():
            with self.reading(f"{name}/{JOURNAL}"):
                if name not in self.journals or self.journals[name].path.stat().st_size < size:
                    raise ValueError("it is missing, or shorter than it was")
        self._packs: dict[str, Path] = {}
        for path in sorted((folder / VALUES).glob("*.safetensors")):
            with self.reading(f"{VALUES}/{path.name}"):
                self._packs.update(dict.fromkeys(_opened(_regular(path)).keys(), path))

    def has(self, value: Value) -> bool:
        return value.digest in self._packs or value.dtype in (NUMBER, GENERATOR)

    def array(self, value: Value) -> Any:
        """With its axes in their own order. It must be one that the recording `has`."""
        path = self._packs[value.digest]
        with self.reading(f"{VALUES}/{path.name}"):
            data = _opened(path).get_tensor(value.digest)
            if xxhash.xxh3_64_hexdigest(data) != value.digest:
                raise ValueError(f"the value {value.digest} is not what it was")
            order = stored_order(value.strides) or list(range(len(value.shape)))
            stored = data.view(dtype_of(value.dtype)).reshape([value.shape[n] for n in order])
            return stored.transpose(np.argsort(order)) if order else stored

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, safetensors.SafetensorError) as error:
            raise SafecastError(f"{self.folder} is damaged: {name}: {first_line(error)}") from None


class Journal:
    """The calls of one thread."""

    def __init__(self, recording: Recording, path: Path) -> None:
        self.recording, self.path = recording, path
        self.environments: dict[str, Environment] = {}
        self.skipped: list[str] = []
        self.unfinished: tuple[str, str, Line] | None = None
        """The framework, name and line of the compile or call in which it ends."""
        self.replaced: list[int] = []
        """Since its last call."""

    def calls(self) -> Iterator[Call]:
        programs, lines, number = list[Program](), list[Line](), 0
        for kind, *parts in self._entries():
            call = None
            try:
                if kind == "call":
                    program, line = programs[parts[0]], lines[parts[1]]
                    inputs, outputs = ([_value(x, number) for x in values] for values in parts[2:])
                    environment = self.environments[program.framework]
                    call = Call(number, program, line, inputs, outputs, environment, self.replaced)
                    number, self.replaced, self.unfinished = number + 1, [], None
                elif kind == "program":
                    programs.append(_program(**parts[0]))
                elif kind == "line":
                    lines.append(Line(*map(str, parts)))
                elif kind == "environment":
                    found = {k: str(x) if k == "release" else dict(x) for k, x in parts[1].items()}
                    self.environments[parts[0]] = Environment(**found)  # type: ignore[arg-type]
                elif kind == "replaced":
                    self.replaced.append(int(parts[0]))
                elif kind == "skipped":
                    self.skipped.append(f"{parts[0]}: {parts[1]}")
                else:
                    self.unfinished = (
                        None if kind == "end" else (str(parts[0]), str(parts[1]), lines[parts[2]])
                    )
            except _DAMAGE:
                with self._reading():
                    raise
            if call:
                yield call

    def _entries(self) -> Iterator[list[Any]]:
        self._line_number = 0
        with self._reading(), _regular(self.path).open("rb") as file:
            while line := file.readline(MOST_LINE_BYTES):
                self._line_number += 1
                if len(line) == MOST_LINE_BYTES:
                    raise ValueError(f"it has over {MOST_LINE_BYTES >> 20} MiB")
                if line.endswith(b"\n"):  # else the run was killed within it
                    kind, *parts = json.loads(unsealed(line))
                    yield [kind, *parts]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE:
            with self.recording.reading(
                f"{self.path.parent.name}/{JOURNAL}, line {self._line_number}"
            ):
                raise


def _program(framework: str, name: str, form: Any, **more: Any) -> Program:
    more["lines"] = [line and str(line) for line in more["lines"]]
    more["workspaces"] = list(map(int, more["workspaces"]))
    return Program(str(framework), str(name), form, **more)


def _value(entry: Any, number: int) -> Value:
    value = Value(*entry)
    if not (type(value.digest) is type(value.samples) is str and type(value.origin) is int):
        raise TypeError("a value's entry has the wrong types")
    if not OUTSIDE <= value.origin <= number:
        raise ValueError("a value comes from a later call")
    _check_type(value.dtype, tuple(value.shape), tuple(value.strides))
    return value


@functools.lru_cache(maxsize=4096, typed=True)
def _check_type(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    is_whole = all(type(n) is int and n >= 0 for n in (*shape, *strides))
    if not is_whole or len(shape) > _MOST_AXES or len(strides) not in (0, len(shape)):
        raise ValueError("a value has an impossible shape")
    if (
        dtype not in (NUMBER, GENERATOR)
        and math.prod(shape) * dtype_of(dtype).itemsize > _MOST_DESCRIBED_BYTES
    ):
        raise ValueError(f"a value has over {_MOST_DESCRIBED_BYTES >> 40} TiB")


def _regular(path: Path) -> Path:
    if (
        path.is_symlink()
        or (path.name != MANIFEST and path.parent.is_symlink())
        or not path.is_file()
    ):
        raise ValueError("it is no plain file")
    return path


@functools.lru_cache(maxsize=16)
def _opened(path: Path) -> Any:
    return safetensors.safe_open(path, "numpy")
