"""Turns the guard on for every Python of an environment, with files in its site-packages."""

from __future__ import annotations

import sysconfig
from pathlib import Path

from safecast._errors import SafecastError
from safecast.guard.children import STARTUP_FOLDER

_MODULE = "_safecast_autostart"


def _path(suffix: str) -> Path:
    return Path(sysconfig.get_path("purelib"), _MODULE + suffix)


def is_enabled() -> bool:
    return _path(".pth").exists()


def switch(on: bool) -> Path:
    """Returns the .pth file's path."""
    files = {
        # A copy, so that start-up neither imports safecast nor breaks when it is uninstalled.
        ".py": Path(STARTUP_FOLDER, f"{_MODULE}.py").read_text(),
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
