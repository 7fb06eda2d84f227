"""The start-up hook's way in. `safecast enable` has written this name into users' environments."""

from __future__ import annotations

import os

from safecast.guard import children, state


def autostart() -> None:
    state.install_unless_chosen()
    if children.JOURNAL_VARIABLE in os.environ:
        from safecast.diagnose.recorder import start_recorders

        start_recorders()
