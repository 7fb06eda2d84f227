"""Passes the guard on to child processes, through their environment."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

from safecast.guard.settings import Settings

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
STARTUP_FOLDER = os.path.join(_PACKAGE, "_startup")
RECORDING_VARIABLE = "SAFECAST_RECORDING"
"""Set by `safecast verify`: the folder to record into."""
RECORD_VARIABLE = "SAFECAST_RECORD"
"""Set by `safecast record`: the folder of the recording."""
UNGUARDED_VARIABLE = "SAFECAST_UNGUARDED"
"""Set by `safecast record`: the start-up hook installs nothing, until the program itself has."""
EXPLAIN_VARIABLE = "SAFECAST_EXPLAIN"
"""Set by `safecast rules explain`; see `explaining`."""
JOB_VARIABLE = "SAFECAST_JOB"
"""Set by `safecast run` and by pytest: the folders in which each process keeps its totals."""
SUMMARY_VARIABLE = "SAFECAST_SUMMARY"
"""Set by `safecast run`: the id of the process that sums up the first of those at its exit."""


@dataclass(frozen=True)
class Exported:
    before: Mapping[str, str | None]
    after: Mapping[str, str | None]

    def users_environment(self) -> dict[str, str]:
        """The environment without what `export` put there."""
        environment = dict(os.environ)
        self._undo(environment)
        return environment

    def restore(self) -> None:
        self._undo(os.environ)

    def _undo(self, environment: MutableMapping[str, str]) -> None:
        for name, value in self.after.items():
            if environment.get(name) == value:
                _assign(environment, name, self.before[name])
            elif name == "PYTHONPATH" and name in environment:  # the program has extended it
                entries = environment[name].split(os.pathsep)
                environment[name] = os.pathsep.join(e for e in entries if e != STARTUP_FOLDER)


def export(settings: Settings) -> Exported:
    wanted = {**settings.to_environment(), UNGUARDED_VARIABLE: ""}
    path = os.environ.get("PYTHONPATH", "")
    if not settings.disable_all and STARTUP_FOLDER not in path.split(os.pathsep):
        wanted["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_FOLDER, path]))
    after = {n: value or None for n, value in wanted.items() if os.environ.get(n, "") != value}
    before = {name: os.environ.get(name) for name in after}
    for name, value in after.items():
        _assign(os.environ, name, value)
    return Exported(before, after)


def _assign(environment: MutableMapping[str, str], name: str, value: str | None) -> None:
    if value is None:
        environment.pop(name, None)
    else:
        environment[name] = value
