"""Finds the line of the user's own code among stack frames."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

from safecast.frameworks import all_frameworks


def user_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """The best of (file, line) frames, innermost first, as "file.py:12".

    Frames of safecast and the frameworks never count. Those of installed libraries and of
    Python itself count only if there is no other.
    """
    import sysconfig

    modules = (sys.modules.get(name) for name in ("safecast", "jaxlib", "wrapt", *all_frameworks()))
    ours = tuple(os.path.join(path, "") for m in modules for path in getattr(m, "__path__", ()))
    standard_library = os.path.join(sysconfig.get_path("stdlib"), "")

    def rank(frame: tuple[str, int]) -> int:
        file = frame[0]
        if "site-packages" in file or "dist-packages" in file:
            return 1
        return 2 if file.startswith((standard_library, "<frozen")) else 0

    best = min((frame for frame in frames if not frame[0].startswith(ours)), key=rank, default=None)
    return None if best is None else f"{best[0]}:{best[1]}"


def calling_line() -> str | None:
    import traceback

    stack = traceback.walk_stack(sys._getframe())
    return user_line((frame.f_code.co_filename, line) for frame, line in stack)
