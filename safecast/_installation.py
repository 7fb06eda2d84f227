"""The start-up hook's way in. `safecast enable` has written this name into users' environments."""

from __future__ import annotations

import os
import threading

from safecast.guard import children, state

_starting = threading.RLock()
_has_started = False


def autostart() -> None:
    """Once, though two threads may each be importing a framework."""
    global _has_started
    with _starting:
        if not _has_started:
            _start()
            _has_started = True


def _start() -> None:
    state.install_unless_chosen()
    if children.JOURNAL_VARIABLE in os.environ:
        from safecast.diagnose.recorder import start_recorders

        start_recorders()
