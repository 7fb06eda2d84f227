"""What the guard does about its own bugs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from safecast._errors import SafecastWarning


@contextlib.contextmanager
def surviving(what: str) -> Iterator[None]:
    """A bug of the guard must not stop a program that may well be healthy."""
    try:
        yield
    except Exception as error:
        warn_unguarded(what, error)


def warn_unguarded(what: str, error: Exception) -> None:
    problem = str(error).strip().partition("\n")[0]
    message = f"safecast is NOT guarding {what}: {type(error).__name__}: {problem}"
    warnings.warn(message, SafecastWarning, stacklevel=1)
