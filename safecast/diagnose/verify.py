"""Runs the user's program, and judges all that it left in its journal."""

from __future__ import annotations

import functools
import shutil
from collections import defaultdict
from typing import Any

from safecast._errors import KnownFaultError
from safecast.diagnose.backend import Backend, backend_types
from safecast.diagnose.investigate import locate
from safecast.diagnose.launch import Ending, Launch, run_recorded
from safecast.diagnose.model import Finding, Inconclusive
from safecast.diagnose.recording import COMPILING, Compiled, Journal
from safecast.diagnose.session import Session

_ENDED = "the program ended there"


class Verification:
    """Of one run. Filled in as the work goes on, so that it holds good whenever that stops."""

    def __init__(self, session: Session, launch: Launch) -> None:
        self._session, self._launch = session, launch
        self.ending: Ending | None = None
        self.programs = self.calls = self.calls_judged = 0
        self.findings: list[Finding] = []
        self.unjudged: dict[str, dict[str, str]] = defaultdict(dict)
        """For each reason, the programs by their keys, with name and line."""
        self.refusals: list[str] = []
        self.calls_to_record: list[int] = []
        """Calls that failed, and were not in the sample."""
        self.is_failure_unexplained = False
        """A compile or call failed, and could not be examined."""

    @property
    def returncode(self) -> int | None:
        return self.ending.returncode if self.ending else None

    def run(self, share: float, first_only: bool = False) -> None:
        """The program gets at most `share` of the time that is left."""
        session = self._session
        self._journal = Journal(session.new_path())
        seconds = session.time_left() * share
        self.ending = run_recorded(self._launch, self._journal, seconds, session)
        session.progress(f"the program {self.ending}")
        self._judge_all(self.ending, first_only)
        shutil.rmtree(self._journal.folder)

    def _judge_all(self, ending: Ending, first_only: bool) -> None:
        journal = self._journal
        keys = [key for key, _ in journal.entries("program")]
        self.programs, self.calls = len(keys), journal.call_count()
        for key, call in journal.entries("skipped"):
            self._leave(key, (journal.read(key, call, "skipped") or [""])[0])
        samples, failed = defaultdict(list), self._failed_calls(ending)
        for key, call in journal.entries("inputs"):
            samples[key].append(call)
        pending = sorted(keys, key=lambda key: key not in failed)
        try:
            while pending and not (first_only and self.findings):
                number = len(keys) - len(pending) + 1
                self._session.progress(f"judging program {number} of {len(keys)}")
                self._judge_program(pending[0], samples[pending[0]], failed.get(pending[0]))
                del pending[0]
        finally:
            for key in pending:
                self._leave(key, "stopped before the end")

    def _failed_calls(self, ending: Ending) -> dict[str, tuple[int, str]]:
        failed = {busy.key: (busy.call, _ENDED) for busy in ending.unfinished}
        for key, call in self._journal.entries("error"):
            kind, message = self._journal.read(key, call, "error") or ("", "")
            if kind == KnownFaultError.__name__:
                self.refusals.append(message)
            else:
                failed.setdefault(key, (call, f"it raised {kind} there"))
        return failed

    def _compiled(self, key: str) -> Compiled | None:
        found: list[Compiled] | None = self._journal.read(key, COMPILING, "program")
        return found[0] if found else None

    def _leave(self, key: str, reason: str) -> None:
        compiled = self._compiled(key)
        name = f"{compiled.name} ({compiled.line})" if compiled else "a program"
        self.unjudged[reason][key] = name

    def _judge_program(self, key: str, calls: list[int], failed: tuple[int, str] | None) -> None:
        compiled, read = self._compiled(key), functools.partial(self._journal.read, key)
        if not (compiled and (calls or failed)):
            return
        backend_type = backend_types()[compiled.framework]
        backend = backend_type(self._session, self._launch.settings, compiled.setup)
        try:
            program = backend.load(compiled)
            if failed and (finding := self._replay_failure(key, backend, program, *failed)):
                self._confirm(key, finding, compiled, failed[0])
                return
            for call in calls:
                if not failed or call != failed[0]:
                    case = backend.case(program, read(call, "inputs") or [])
                    leave = functools.partial(self._leave, key)
                    finding = backend.examine(case, read(call, "outputs"), leave)
                    self.calls_judged += 1
                    if finding:
                        self._confirm(key, finding, compiled, call)
                        return
        except Inconclusive as reason:
            self._leave(key, str(reason))
            self.is_failure_unexplained |= failed is not None

    def _replay_failure(
        self, key: str, backend: Backend[Any], program: Any, call: int, what: str
    ) -> Finding | None:
        inputs = self._journal.read(key, call, "inputs")
        if inputs is None and call != COMPILING:
            self.calls_to_record.append(call)
            self._leave(key, f"{what}, in call {call}, which --call {call} would record")
            return None
        finding = backend.replay(backend.case(program, inputs))
        if not finding:
            self._leave(key, f"{what}, but a replay shows no fault of the compiler")
            # None of the user's code runs during a compile.
            self.is_failure_unexplained |= (call, what) == (COMPILING, _ENDED)
        return finding

    def _confirm(self, key: str, finding: Finding, compiled: Compiled, call: int) -> None:
        finding.program, finding.line, finding.call = compiled.name, compiled.line, call
        self.findings.append(finding)
        try:
            if finding.replays:
                locate(finding)
        except Inconclusive as doubt:
            self.findings.remove(finding)
            self._leave(key, str(doubt))
