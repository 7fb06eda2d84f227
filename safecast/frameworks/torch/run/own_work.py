"""Marks the ops that a judge runs for its own ends, so that no kernel check is spent on them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    is_at_own_work = False
    is_checking_kernel = False
    """Then not even a convicted kernel is rerouted."""


THREAD = _Thread()


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    before, THREAD.is_at_own_work = THREAD.is_at_own_work, True
    try:
        yield
    finally:
        THREAD.is_at_own_work = before
