"""Runs a program under the recorder, and writes the recording's manifest."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safecast import __version__
from safecast._errors import SafecastError
from safecast.guard.children import RECORD_VARIABLE, STARTUP_FOLDER, UNGUARDED_VARIABLE
from safecast.record.format import FORMAT, JOURNAL, MANIFEST, VALUES
from safecast.record.store import private_opener


def record(
    python: str,
    arguments: Sequence[str],
    folder: Path,
    cap: int,
    digests_only: bool = False,
    from_call: int = 0,
    output: int | None = None,
) -> int:
    """Gives the program's return code. `output` is a descriptor for its standard output."""
    words = 2 if arguments[0] == "-m" else 1  # its own arguments may hold secrets
    command = [
        *map(os.path.basename, arguments[:words]),
        *["YOUR_ARGUMENTS"] * bool(arguments[words:]),
    ]
    manifest: dict[str, Any] = {"format": FORMAT, "safecast": __version__, "command": command}
    manifest |= {"cap": cap, "digests_only": digests_only, "from_call": from_call}
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise SafecastError(f"{folder} is not empty; a recording needs a folder of its own")
        folder.chmod(0o700)
        (folder / VALUES).mkdir(0o700)
        _write_manifest(folder, manifest)
    except OSError as error:
        raise SafecastError(f"{folder}: {error.strerror}") from None
    path = os.pathsep.join(filter(None, [STARTUP_FOLDER, os.environ.get("PYTHONPATH")]))
    variables = {
        "PYTHONPATH": path,
        RECORD_VARIABLE: str(folder.resolve()),
        UNGUARDED_VARIABLE: "1",
    }
    with contextlib.ExitStack() as undo:
        process = subprocess.Popen([python, *arguments], env=os.environ | variables, stdout=output)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            # A terminal has sent Ctrl-C to the program already.
            is_sent = number == signal.SIGINT and os.isatty(0)
            handler = (lambda *_: None) if is_sent else lambda n, _: process.send_signal(n)
            undo.callback(signal.signal, number, signal.signal(number, handler))
        returncode = process.wait()
    sizes = {x.parent.name: x.stat().st_size for x in folder.glob(f"*/{JOURNAL}")}
    with contextlib.suppress(OSError):  # it then counts as killed
        _write_manifest(folder, {**manifest, "returncode": returncode, "journal_bytes": sizes})
    return returncode


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    with open(partial := folder / f"{MANIFEST}.partial", "w", opener=private_opener) as file:
        json.dump(manifest, file, indent=2)
    partial.replace(folder / MANIFEST)
