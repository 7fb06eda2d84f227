"""Finds the line of the user's own code, and what it says to safecast."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable

from safecast.adapter import adapters


def user_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """The best of (file, line) frames, innermost first, as "file.py:12".

    Frames of safecast and the frameworks never count. Those of installed libraries and of
    Python itself count only if there is no other.
    """
    modules = (sys.modules.get(name) for name in ("safecast", "jaxlib", "wrapt", *adapters()))
    ours = tuple(os.path.join(path, "") for m in modules for path in getattr(m, "__path__", ()))
    others = (f"{file}:{line}" for file, line in frames if not file.startswith(ours))
    return min(others, key=remoteness, default=None)


def calling_line() -> str | None:
    import traceback

    stack = traceback.walk_stack(sys._getframe())
    # An adapter in the making, and code that a framework generates, lie in other folders.
    ours = [f"{name}._" for name in adapters()] + [type(a).__module__ for a in adapters().values()]
    return user_line(
        (frame.f_code.co_filename, line)
        for frame, line in stack
        if not str(frame.f_globals.get("__name__")).startswith(tuple(ours))
    )


@functools.lru_cache(maxsize=2**14)
def is_users_file(file: str) -> bool:
    """Not that of a library, nor of code that a framework has generated."""
    is_generated = file.startswith("<") and file not in ("<string>", "<stdin>")
    return not (is_generated or remoteness(file)) and user_line([(file, 1)]) is not None


def best_line(traced: str | None) -> str | None:
    """An op's own line, or the caller's if that is more the user's: a traceback is cut short."""
    if traced and not remoteness(traced):
        return traced
    return min(filter(None, (traced, calling_line())), key=remoteness, default=None)


def as_shown(line: str) -> str:
    """In a notebook, the cell takes the place of the file that its kernel has made up."""
    file, _, number = line.rpartition(":")
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    cell = name_of and name_of(file)
    return f"{' '.join(cell)}, line {number}" if cell else line


def is_allowed(line: str, rule_id: str) -> bool:
    """True if the line ends with `# safecast: allow`, and names this rule or none."""
    import linecache

    file, _, number = line.rpartition(":")
    text = linecache.getline(file, int(number)) if number.isdigit() else ""
    found = re.search(r"#\s*safecast\s*:\s*allow\b([^#]*)", text.lower())
    return found is not None and rule_id in (re.findall(r"[\w-]+", found[1]) or [rule_id])


def remoteness(line: str) -> int:
    if "site-packages" in line or "dist-packages" in line:
        return 1
    standard_library = os.path.join(os.path.dirname(os.__file__), "")
    return 2 if line.startswith((standard_library, "<frozen", "-:")) else 0
