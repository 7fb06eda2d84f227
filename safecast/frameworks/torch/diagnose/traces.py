"""In the user's process: judges Dynamo's tracing, which no replay elsewhere could show."""

from __future__ import annotations

import itertools
import pickle
import sys
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

from safecast.diagnose.recorder import Recorder
from safecast.diagnose.recording import COMPILING, RecordedProgram
from safecast.frameworks.torch import devices, private, private_frames
from safecast.frameworks.torch.diagnose.in_process import verdict_of
from safecast.frameworks.torch.private_frames import Trace
from safecast.frameworks.torch.run.program import Program, Statement
from safecast.frameworks.torch.run.rehearsal import Frame
from safecast.frameworks.torch.run.trace_judge import TraceJudge
from safecast.judge import RIGHT, Verdict
from safecast.self_check.schedule import SAMPLED_CALLS


class RecordedFrame:
    """It heals nothing, so that the program runs as it would have."""

    def __init__(self, recorder: Recorder, trace: Trace) -> None:
        self._recorder, self._judge = recorder, TraceJudge(trace)
        self._calls, self._lock = itertools.count(1), threading.Lock()
        self.skips: Iterator[bool] = iter(())

    def code(self) -> CodeType | None:
        if self._judge.is_torchs_own:
            return None
        if reason := self._judge.why_unchecked(self._recorder.devices):
            self._note(COMPILING, Verdict("unchecked", reason))
            return None
        private.never_compile(self._look)
        return private_frames.with_detour(self._judge.trace.transformed, self, self._look, bool)

    def _look(self, *cells: Any) -> bool:
        """Called first thing by the frame's code."""
        call, judge = next(self._calls), self._judge
        is_due = call in SAMPLED_CALLS or self._recorder.is_sampled(call)
        if not is_due or devices.is_capturing(judge.device) or not self._lock.acquire(False):
            return False
        frame, lost = Frame.of(judge.trace, sys._getframe(1), cells), None

        def judge_frame() -> Verdict:
            nonlocal lost
            verdict = judge.judge(frame, is_thorough=True)
            lost = judge.first_lost_op(frame) if verdict.is_wrong else None
            return verdict

        try:
            verdict = verdict_of(judge_frame)
        finally:
            self._lock.release()
        if verdict != RIGHT:
            self._note(call, verdict, *filter(None, [lost]))
        if verdict.is_wrong:
            self.skips = itertools.repeat(False)
        return False

    def _note(self, call: int, verdict: Verdict, *steps: Statement) -> None:
        judge, outline = self._judge, pickle.dumps(Program((), steps, ()))
        setup = {"device": judge.device.type}
        program = RecordedProgram("torch", judge.name, judge.line, outline, setup)
        self._recorder.note_verdict(program, call, "tracing", verdict)
