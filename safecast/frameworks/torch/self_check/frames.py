"""The self-check for Dynamo's tracing: a detour at the start of each frame that it has traced."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType
from typing import Any

from safecast import _clock
from safecast._signals import handlers_wait
from safecast.frameworks.torch import devices, private, private_frames
from safecast.frameworks.torch.private_frames import Trace
from safecast.frameworks.torch.run.rehearsal import Frame
from safecast.frameworks.torch.run.trace_judge import TraceJudge
from safecast.frameworks.torch.run.variants import UNCOMPILED
from safecast.guard.user_line import as_shown
from safecast.judge import Verdict
from safecast.self_check.check import SelfCheck, Variants

_SKIPPED_CALLS, _BUSY_SECONDS = 31, 0.01


class CheckedFrame:
    def __init__(self, self_check: SelfCheck, trace: Trace) -> None:
        self._self_check, self._trace = self_check, trace
        judge = self._judge = TraceJudge(trace)
        self._check = self_check.program(
            None, judge.name, judge.line, 1, layer="tracing", device=judge.device.type
        )
        self._lock, self._wake, self._is_healed = threading.Lock(), 0.0, False
        self.skips: Iterator[bool] = iter(())
        """While calls come quickly, most do not even read the clock."""
        self._last_look = 0.0

    def code(self) -> CodeType | None:
        if self._judge.is_torchs_own:
            return None
        if reason := self._judge.why_unchecked(self._self_check.guard.devices):
            self._check.report_unchecked(reason)
            return None
        private.never_compile(self._is_wrong)
        private.never_compile(self._run_as_written)
        return private_frames.with_detour(
            self._trace.transformed, self, self._is_wrong, self._run_as_written
        )

    def _is_wrong(self, *cells: Any) -> bool:
        """Called first thing by the frame's code."""
        if (now := _clock.now()) < self._wake:
            if now - self._last_look < _BUSY_SECONDS and not self._is_healed:
                self.skips = itertools.repeat(False, _SKIPPED_CALLS)
            self._last_look = now
            return self._is_healed
        if not devices.is_capturing(self._judge.device) and self._lock.acquire(blocking=False):
            try:
                if self._check.is_due(0, bool):
                    frame = Frame.of(self._trace, sys._getframe(1), cells)
                    cure = Variants([UNCOMPILED], lambda _: True, self._heal)
                    devices.wait_for(self._judge.device)
                    with handlers_wait(), private.as_part_of_compile():
                        self._check.judge([lambda: self._verdict(frame)], cure)
                self._wake = float("inf") if self._is_healed else self._check.wake
            finally:
                self._lock.release()
        return self._is_healed

    def _run_as_written(self, *cells: Any) -> Any:
        frame = Frame.of(self._trace, sys._getframe(1), cells)
        return frame.run(self._trace.original, frame.arguments)

    def _heal(self, variant: str) -> None:
        self._is_healed, self.skips = True, iter(())

    def _verdict(self, frame: Frame) -> Verdict:
        verdict = self._judge.judge(frame, self._self_check.is_thorough)
        if verdict.is_wrong and (lost := self._judge.first_lost_op(frame)) and lost.line:
            place = f"the two part at {lost.op} in {as_shown(lost.line)}"
            return replace(verdict, detail=f"{verdict.detail}; {place}")
        return verdict
