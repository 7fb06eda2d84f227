"""Turns the guard on for every Python of an environment, with a .pth file."""

from __future__ import annotations

import shutil
import sysconfig
from pathlib import Path

from safecast._errors import SafecastError
from safecast._inheritance import STARTUP_FOLDER

_MODULE = "_safecast_autostart"


def _paths() -> tuple[Path, Path]:
    site_packages = Path(sysconfig.get_path("purelib"))
    return site_packages / f"{_MODULE}.pth", site_packages / f"{_MODULE}.py"


def is_enabled() -> bool:
    return _paths()[0].exists()


def switch(on: bool) -> Path:
    """Returns the .pth file's path."""
    trigger, module = _paths()
    try:
        if on:
            # A copy, so that start-up neither imports safecast nor breaks when it is uninstalled.
            shutil.copyfile(Path(STARTUP_FOLDER, module.name), module)
            trigger.write_text(f"import {_MODULE}\n")
        else:
            trigger.unlink(missing_ok=True)
            module.unlink(missing_ok=True)
    except OSError as error:
        raise SafecastError(f"cannot change {error.filename}: {error.strerror}") from None
    return trigger
