"""Keeps each result on disk as it arrives, so that an interrupted campaign can go on."""

from __future__ import annotations

import contextlib
import fcntl
import json
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safecast._errors import SafecastError

Line = Mapping[str, Any]
_ELSEWHERE = "name another folder with --out"


@contextlib.contextmanager
def open_journal(
    path: Path, header: Line, keep: Callable[[Line], None]
) -> Iterator[Callable[[Line], None]]:
    """Shows `keep` each line so far, and gives the function that adds one, which shows it too.

    A journal is continued only under the same `header`, and by one process at a time.
    """

    def write(line: Line) -> None:
        with _naming(path):
            file.write(f"{json.dumps(line)}\n".encode())

    def add(line: Line) -> None:
        write(line)
        keep(line)

    with contextlib.ExitStack() as stack:
        with _naming(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if content := path.read_bytes():
                whole = content[: content.rfind(b"\n") + 1]  # a kill may have cut the last line
                _replay(path, whole, header, keep)
                file.truncate(len(whole))
            else:
                write(header)
        yield add


def _replay(path: Path, content: bytes, header: Line, keep: Callable[[Line], None]) -> None:
    try:
        earlier, *lines = map(json.loads, content.splitlines())
        for name, value in json.loads(json.dumps(header)).items():
            if earlier[name] != value:
                old, new = (textwrap.shorten(json.dumps(x), 200) for x in (earlier[name], value))
                was = f"its {name} is {old}, not {new}"
                raise SafecastError(f"{path} is of another run ({was}); {_ELSEWHERE}")
        for line in lines:
            keep(line)
    except (ValueError, LookupError, TypeError) as error:
        raise SafecastError(f"{path} is damaged ({error!r}); {_ELSEWHERE}") from None


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise SafecastError(f"another run is going on in {path.parent}") from None
    except OSError as error:
        raise SafecastError(f"{error.filename or path}: {error.strerror}") from None
