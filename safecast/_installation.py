"""The start-up hook's way in. `safecast enable` has written this name into users' environments."""

from __future__ import annotations

import os
import threading

from safecast import _state
from safecast.guard import children

_starting = threading.RLock()
_has_started = False


def autostart() -> None:
    """Once, though two threads may each be importing a framework."""
    global _has_started
    with _starting:
        if not _has_started:
            if children.RECORD_VARIABLE in os.environ:
                from safecast.record.writer import start_recording

                start_recording()
            if not os.environ.get(children.UNGUARDED_VARIABLE):
                _state.install_unless_chosen()
            if children.RECORDING_VARIABLE in os.environ:
                from safecast.diagnose.backend import start_recorders

                start_recorders()
            _has_started = True
