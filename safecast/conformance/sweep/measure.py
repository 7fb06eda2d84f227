"""Runs one cell and judges it. This is the part that runs in a worker."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

import safecast
from safecast.adapter import adapters
from safecast.conformance.reference.expected import LAST_BIT, RIGHT, WRONG, ZERO_SIGN
from safecast.conformance.reference.formats import Array
from safecast.conformance.sweep.cells import Outcome, SweepCase
from safecast.conformance.sweep.trials import SweepInputs

_VERDICTS = {ZERO_SIGN: "zero-sign", LAST_BIT: "last-bit", WRONG: "wrong"}
_MESSAGE_KEPT = 400
_firings: dict[str, int] = {}  # each rule's count after this worker's previous cell


class Unsupported(Exception):
    """The framework does not offer this op or dtype, and says so before it compiles."""


class Sweep(Protocol):
    def version(self) -> str: ...

    def build(self, cell: SweepCase) -> tuple[Callable[..., Any], SweepInputs]:
        """The compiled program, and what to call it with. Raises Unsupported."""


@runtime_checkable
class Sweeps(Protocol):
    def sweep(self) -> Sweep: ...


@functools.cache
def _load(framework: str, guard: str) -> Sweep:
    adapter = adapters()[framework]
    assert isinstance(adapter, Sweeps)
    sweep = adapter.sweep()
    if guard != "off":
        safecast.install(exact=guard == "exact", verify=False)
    return sweep


def describe(framework: str, guard: str) -> tuple[str, list[str]]:
    """The framework's version, and the active rules."""
    version = _load(framework, guard).version()
    return version, [r.id for r in safecast.status() if guard != "off" and r.state == "active"]


def measure(framework: str, guard: str, cell: SweepCase) -> Outcome:
    sweep = _load(framework, guard)
    try:
        program, trial = sweep.build(cell)
        got = np.concatenate([np.asarray(program(*call)).ravel() for call in trial.calls])
    except Unsupported as error:
        return Outcome("unsupported", detail=_message(error))
    except Exception as error:
        refused = isinstance(error, safecast.KnownFaultError)
        outcome = Outcome("refused" if refused else "error", detail=_message(error))
    else:
        outcome = judge(trial, got)
    return replace(outcome, rules=_newly_fired()) if guard != "off" else outcome


def judge(trial: SweepInputs, stored: Array) -> Outcome:
    expected = trial.expected
    checked = int(np.count_nonzero(~expected.open))
    if (stored.dtype, stored.size) != (expected.format.dtype, expected.want.size):
        wanted = f"{expected.want.size} of {expected.format.name}"
        return Outcome(
            "wrong", checked, checked, f"got {stored.size} of {stored.dtype}, want {wanted}"
        )
    got = expected.format.widen(stored)
    grades = expected.judge(got)
    worst = int(grades.argmax())
    if grades[worst] == RIGHT:
        return Outcome("right", checked)
    values = f"got {got[worst].item()!r}, want {expected.want[worst].item()!r}"
    mismatched = int(np.count_nonzero(grades != RIGHT))
    return Outcome(
        _VERDICTS[grades[worst]], checked, mismatched, f"{trial.describe(worst)}: {values}"
    )


def _newly_fired() -> tuple[str, ...]:
    counts = {rule.id: rule.fired for rule in safecast.status()}
    fired = tuple(id for id, count in counts.items() if count != _firings.get(id, 0))
    _firings.update(counts)
    return fired


def _message(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:_MESSAGE_KEPT]
