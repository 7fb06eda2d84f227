"""Turns the guard on for every Python of an environment, with files in its site-packages."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path

from safecast._errors import SafecastError
from safecast.guard.children import STARTUP_FOLDER

_MODULE = "_safecast_autostart"
_POINTER = """\
import os, sys

def watch():
    folder = os.path.join(os.path.dirname(__file__), {folder!a})
    sys.path.insert(0, folder)
    try:
        __import__("_safecast_watcher").watch()
    except ImportError:
        sys.stderr.write(
            "safecast is NOT guarding: it has left " + folder + ". Run `safecast enable` again, "
            "or delete " + __file__[:-3] + ".*\\n"
        )
    finally:
        sys.path.remove(folder)
"""


def _path(suffix: str) -> Path:
    return Path(sysconfig.get_path("purelib"), _MODULE + suffix)


def is_enabled() -> bool:
    return _path(".pth").exists()


def switch(on: bool) -> Path:
    """Returns the .pth file's path."""
    # Relative if it can be, so that the environment may move.
    folder = STARTUP_FOLDER.removeprefix(os.path.join(_path("").parent, ""))
    files = {
        ".py": _POINTER.format(folder=folder),
        ".pth": f"import {_MODULE}; {_MODULE}.watch()\n",
        ".start": f"{_MODULE}:watch\n",  # PEP 829: read from Python 3.15, in the other's place
    }
    try:
        for suffix in files if on else reversed(files):
            if on:
                _path(suffix).write_text(files[suffix])
            else:
                _path(suffix).unlink(missing_ok=True)
    except OSError as error:
        raise SafecastError(f"cannot change {error.filename}: {error.strerror}") from None
    return _path(".pth")
