"""Has the framework's referee judge one side's call, on its own operands or on the other side's."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Collection

from safecast._errors import SafecastError, first_line
from safecast.adapter import adapters
from safecast.compare.align import paired
from safecast.compare.referee import Compares, Finding, RecordedCall, Referee
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.judge import Verdict
from safecast.record.format import GENERATOR, NUMBER, Call, Value
from safecast.record.reader import Recording
from safecast.table import Facts, why_unaffected

NO_VALUES = Finding(Verdict("unchecked", "its values were not recorded"))


class Judging:
    def __init__(self, recordings: tuple[Recording, Recording]) -> None:
        self._recordings = recordings
        self.seconds = 0.0

    def has_values(self, side: int, call: Call, positions: Collection[int]) -> bool:
        has = self._recordings[side].has
        return all(map(has, call.inputs)) and any(has(call.outputs[n]) for n in positions)

    def judge(
        self, side: int, call: Call, positions: Collection[int], other: Call | None = None
    ) -> Finding:
        """Of the outputs at `positions`. With `other`, they are held to the other run's program."""
        if not self.has_values(side, call, positions):
            return NO_VALUES
        start = time.monotonic()
        try:
            return _referee(call.program.framework).judge(
                self._recorded(side, call, positions, other)
            )
        except SafecastError:
            raise
        except Exception as error:
            return Finding(Verdict("unchecked", first_line(error) or type(error).__name__))
        finally:
            self.seconds += time.monotonic() - start

    def explain(
        self, side: int, call: Call, positions: Collection[int], found: Finding
    ) -> tuple[str | None, Finding]:
        """The rule whose fault it is, by the release and the CPU of that run."""
        framework = call.program.framework
        with contextlib.suppress(Exception):
            known = call.environment.facts
            facts = Facts(**{**known, "features": frozenset(known["features"])})
            table = load_table(Settings.from_environment(os.environ)).of(framework)
            rules = [x for x in table if x.tier == "default" and not why_unaffected(x, facts)]
            return _referee(framework).explain(
                self._recorded(side, call, positions), found, rules
            ) or (None, found)
        return None, found

    def _recorded(
        self, side: int, call: Call, positions: Collection[int], other: Call | None = None
    ) -> RecordedCall:
        own, others = self._recordings[side], self._recordings[1 - side]
        outputs = [
            own.array(x) if n in positions and own.has(x) else None
            for n, x in enumerate(call.outputs)
        ]
        if other is None:
            return RecordedCall(call.program, [_loaded(own, x) for x in call.inputs], outputs, own)
        partners = {n: call.inputs[m] for m, n in paired(call.inputs, other.inputs)}
        inputs = [
            _loaded(own, partners[n]) if n in partners else _loaded(others, x)
            for n, x in enumerate(other.inputs)
        ]
        return RecordedCall(other.program, inputs, outputs, others)


def _loaded(recording: Recording, value: Value) -> tuple[Value, object]:
    return value, None if value.dtype in (NUMBER, GENERATOR) else recording.array(value)


@functools.cache
def _referee(framework: str) -> Referee:
    adapter = adapters().get(framework)
    if not (isinstance(adapter, Compares) and adapter.installed_version()):
        raise NotImplementedError(f"{framework} is not installed here")
    return adapter.referee()
