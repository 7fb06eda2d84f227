"""The hunt's folder, and the journal in it from which a hunt goes on."""

from __future__ import annotations

import contextlib
import fcntl
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safecast._errors import SafecastError
from safecast.hunt.model import Catch, Encounter

JOURNAL = "hunt.jsonl"
_FORMAT = 1
_ELSEWHERE = "name another folder with --out"


class Logbook(contextlib.ExitStack):
    """Takes a folder that is empty, or that holds a hunt of the same `header`."""

    def __init__(self, folder: Path, header: Mapping[str, Any]) -> None:
        super().__init__()
        self.folder, self.header = folder, header
        self.encounters: dict[int, Encounter] = {}
        self.catches: dict[str, Catch] = {}
        path = folder / JOURNAL
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not path.exists() and any(folder.iterdir()):
                raise SafecastError(f"{folder} is neither empty nor a hunt's; {_ELSEWHERE}")
            self._file = self.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._resume(path)
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise SafecastError(f"another hunt is running in {folder}") from None
            if isinstance(error, OSError):
                raise SafecastError(f"{folder}: {error.strerror}") from None
            raise

    @property
    def seconds(self) -> float:
        """That the hunt has taken, in all its runs."""
        return max((each.seconds for each in self.encounters.values()), default=0.0)

    def add(self, entry: Encounter | Catch) -> None:
        self._write({"catch" if isinstance(entry, Catch) else "program": asdict(entry)})
        self._keep(entry)

    def _keep(self, entry: Encounter | Catch) -> None:
        if isinstance(entry, Catch):
            self.catches[entry.key] = entry
        else:
            self.encounters[entry.number] = entry

    def _write(self, line: Mapping[str, Any]) -> None:
        try:
            self._file.write(f"{json.dumps(line)}\n".encode())
        except OSError as error:
            raise SafecastError(f"{self.folder / JOURNAL}: {error.strerror}") from None

    def _resume(self, path: Path) -> None:
        wanted = json.loads(json.dumps({"format": _FORMAT, **self.header}))
        if not (content := path.read_bytes()):
            self._write(wanted)
            return
        whole = content[: content.rfind(b"\n") + 1]  # a kill may have cut the last line short
        try:
            earlier, *lines = map(json.loads, whole.splitlines())
            for name, value in wanted.items():
                if earlier[name] != value:
                    was = f"its {name} is {json.dumps(earlier[name])}, not {json.dumps(value)}"
                    raise SafecastError(f"{self.folder} holds another hunt ({was}); {_ELSEWHERE}")
            for line in lines:
                is_catch = "catch" in line
                self._keep(Catch(**line["catch"]) if is_catch else Encounter(**line["program"]))
        except (ValueError, LookupError, TypeError) as error:
            raise SafecastError(f"{path} is damaged ({error!r}); {_ELSEWHERE}") from None
        self._file.truncate(len(whole))
