"""Keeps each result on disk as it arrives, so that an interrupted sweep can go on."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safecast._errors import SafecastError
from safecast.conformance.sweep.cells import Result


def begin(path: Path, header: dict[str, Any], resume: bool) -> list[Result]:
    """The results so far. A journal is continued only under the same `header`."""
    first_line = json.dumps(header) + "\n"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(first_line)
        return []
    if not resume:
        raise SafecastError(f"{path} holds an unfinished sweep: pass --resume, or delete it")
    # A kill may have cut the last line short.
    lines = [line for line in path.read_bytes().splitlines(True) if line.endswith(b"\n")]
    try:
        earlier = json.loads(lines[0])
        changed = [key for key, value in json.loads(first_line).items() if earlier[key] != value]
        if changed:
            was = f"{changed[0]} was {json.dumps(earlier[changed[0]])}"
            raise SafecastError(f"{path} is of another sweep ({was}): repeat that, or delete it")
        results = [Result.from_json(json.loads(line)) for line in lines[1:]]
    except (ValueError, LookupError, TypeError) as error:
        raise SafecastError(f"{path} is damaged ({error!r}): delete it") from error
    with path.open("r+b") as file:
        file.truncate(sum(map(len, lines)))
    return results


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps(asdict(result)), file=file)
