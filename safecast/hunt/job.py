"""A `Hunter` in a process of its own, so that the caps hold for the judge too."""

from __future__ import annotations

import contextlib
import functools
import resource
from collections.abc import Sequence
from pathlib import Path

from safecast.hunt.generator import hunting_adapters
from safecast.hunt.hunter import PATIENCE, Hunter
from safecast.hunt.model import CaseResult, FailureGroup, HuntPlan
from safecast.sandbox import Sandbox

# Frameworks keep something of every program that they compile.
_PROGRAMS_A_PROCESS = 2000
_ENVIRONMENT = {
    # The guard only warns if a cure does not compile, and goes on without it.
    "PYTHONWARNINGS": "error:safecast is NOT guarding",
    "PYTHONHASHSEED": "0",
    "OPENBLAS_NUM_THREADS": "1",
}


class Job:
    """Its calls raise CallFailed if the process is lost. The next call starts another."""

    def __init__(self, plan: HuntPlan, folder: Path, memory: int) -> None:
        self._setup, self._count = (plan, folder.resolve(), memory), 0
        self._sandbox = Sandbox({**_ENVIRONMENT, "SAFECAST_DISABLE": ""})
        self._timeout = (
            3 * PATIENCE * hunting_adapters()[plan.framework].generator_type().hang_after
        )

    def examine(self, number: int, groups: Sequence[FailureGroup]) -> CaseResult:
        self._count += 1
        if self._count % _PROGRAMS_A_PROCESS == 0:
            self.close()
        found: CaseResult = self._sandbox.call(
            _examine, self._setup, number, groups, timeout=self._timeout
        )
        return found

    def diagnose(self, found: CaseResult) -> FailureGroup:
        group: FailureGroup = self._sandbox.call(
            _diagnose, self._setup, found, timeout=self._timeout
        )
        return group

    def close(self) -> None:
        self._sandbox.close()


@functools.cache
def _hunter(plan: HuntPlan, folder: Path, memory: int) -> Hunter:
    with contextlib.suppress(ValueError):  # macOS refuses it, and a lower cap stays
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    return Hunter(plan, folder)


def _examine(
    setup: tuple[HuntPlan, Path, int], number: int, groups: list[FailureGroup]
) -> CaseResult:
    return _hunter(*setup).examine(number, groups)


def _diagnose(setup: tuple[HuntPlan, Path, int], found: CaseResult) -> FailureGroup:
    return _hunter(*setup).diagnose(found)
