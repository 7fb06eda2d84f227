"""One small record for each thing that happens, and the three ways in which it is delivered."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from safecast import _clock
from safecast._errors import SafecastWarning, error_summary

FORMAT = 1
EventKind = Literal["attached", "fired", "checked", "wrong", "healed", "unguarded"]
Line = Callable[[], "str | None"]
"""Finds the user's line, which takes a walk of the stack."""

logger = logging.getLogger("safecast")
_SENTENCES = {
    "attached": "guarding {framework}",
    "fired": "the rule {rule} fired",
    "checked": "a call of {program} is {verdict}",
    "wrong": "{program} went wrong ({verdict})",
    "healed": "{program} is healed by the variant '{variant}'",
    "unguarded": "NOT guarding {program}",
}
_delivering = threading.local()
_warned: dict[Any, Any] = {}


@dataclass(frozen=True)
class Event:
    """It never holds the user's data or arguments. A field that does not apply is None."""

    kind: EventKind
    time: float
    """In seconds since 1970."""
    host: str
    process: int
    rank: int | None
    device: str | None = "cpu"
    framework: str | None = None
    line: str | None = None
    """In the user's source, as "train.py:12"."""
    program: str | None = None
    rule: str | None = None
    variant: str | None = None
    verdict: str | None = None
    error: float | None = None
    """Of a wrong element, relative to the larger of it and the right one. 1 for NaN or inf."""
    wrong_elements: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self)}

    def __str__(self) -> str:
        rank = "" if self.rank is None else f"rank {self.rank}"
        parts = ("safecast", rank, self.line, _SENTENCES[self.kind].format(**vars(self)))
        return ": ".join(filter(None, parts))


@dataclass(frozen=True)
class Listeners:
    callback: Callable[[Event], object] | None = None
    path: str = ""
    rank: Callable[[], int | None] = lambda: None
    calling_line: Line = lambda: None
    tally: Callable[[str | None, Line], None] | None = None
    """Gets the rule, if any, of each event, at less cost than a callback."""
    failed: set[str] = field(default_factory=set)


_listeners = Listeners()


def listen(listeners: Listeners) -> None:
    global _listeners
    _listeners = listeners


def emit(kind: EventKind, line: Line = lambda: None, is_quiet: bool = False, **fields: Any) -> None:
    """Never raises. Unless somebody listens, it does not even look for the line."""
    listeners = _listeners
    if listeners.tally:
        with _unless_broken("the summary", listeners):
            listeners.tally(fields.get("rule"), line)
    level = logging.WARNING if kind in ("wrong", "unguarded") and not is_quiet else logging.INFO
    if not (listeners.callback or listeners.path or logger.isEnabledFor(level)):
        return
    import platform

    rank = place = None
    with contextlib.suppress(Exception):
        rank, place = listeners.rank(), line()
    event = Event(kind, _clock.date(), platform.node(), os.getpid(), rank, line=place, **fields)
    with _unless_broken("the logger", listeners):
        logger.log(level, "%s", event, extra={f"safecast_{k}": v for k, v in vars(event).items()})
    if listeners.path:
        with _unless_broken(listeners.path, listeners):
            _append(listeners.path, f"{json.dumps(event.to_json())}\n".encode())
    if listeners.callback and not getattr(_delivering, "is_busy", False):
        _delivering.is_busy = True  # a callback that compiles would call itself without end
        try:
            with _unless_broken("on_event", listeners):
                listeners.callback(event)
        finally:
            _delivering.is_busy = False


def warn_at(line: str | None, message: str) -> None:
    """Gives a SafecastWarning that points at the user's line, and not at safecast's."""
    file, _, number = (line or "").rpartition(":")
    file, number = (file, number) if number.isdigit() else ("safecast", "0")
    warnings.warn_explicit(message, SafecastWarning, file, int(number), "safecast", _warned)


def warn_unguarded(what: str, problem: BaseException | str) -> None:
    line = _listeners.calling_line()
    emit("unguarded", lambda: line, program=what)
    reason = problem if isinstance(problem, str) else error_summary(problem)
    warn_at(line, f"safecast is NOT guarding {what}: {reason}")


@contextlib.contextmanager
def fail_open(what: str) -> Iterator[None]:
    """Turns a bug of the guard into a warning, since the program may well be healthy."""
    try:
        yield
    except Exception as error:
        warn_unguarded(what, error)


def _append(path: str, line: bytes) -> None:
    """Opens it anew each time, so that it may be rotated, and forked processes share no lock."""
    import fcntl

    with open(
        path, "ab", 0, opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK, 0o666)
    ) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            if (written := file.write(line) or 0) < len(line):
                file.truncate(file.tell() - written)  # half a line would spoil the next one too
                raise OSError("no room for a whole line")
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a fork in another thread may hold the file open


@contextlib.contextmanager
def _unless_broken(way: str, listeners: Listeners) -> Iterator[None]:
    """Says so once. A warning would not do, since the program may have made those errors."""
    try:
        yield
    except Exception as error:
        if way not in listeners.failed:
            listeners.failed.add(way)
            with contextlib.suppress(Exception):
                logger.warning("safecast: events do not reach %s: %s", way, error_summary(error))
