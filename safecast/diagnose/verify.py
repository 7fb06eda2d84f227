"""Runs the user's program, and judges all that it left in its journal."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections import defaultdict
from typing import Any

from safecast._errors import KnownFaultError
from safecast.diagnose.backend import Backend, backend_types
from safecast.diagnose.coverage import Coverage
from safecast.diagnose.investigate import locate
from safecast.diagnose.launch import Ending, Launch, run_recorded
from safecast.diagnose.model import Case, Finding, Inconclusive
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
        self.coverage = Coverage()
        self.cures: dict[str, list[bool | None]] = {}
        """For each rule that fired: whether it changed the result of each call that it met."""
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
        self._uncounted: dict[str, set[int]] = defaultdict(set)
        for key, call in journal.entries("skipped"):
            self._leave(key, (journal.read(key, call, "skipped") or [""])[0])
            self._uncounted[key].add(call)
        samples, failed = defaultdict(list), self._failed_calls(ending)
        for key, call in journal.entries("inputs"):
            samples[key].append(call)
            self._uncounted[key].add(call)
        self._fired: dict[str, set[str]] = defaultdict(set)
        for key, call in [] if first_only else journal.entries("fired"):
            self._fired[key].update(journal.read(key, call, "fired") or ())
            self.cures.update((rule, []) for rule in sorted(self._fired[key]))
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
            self.coverage.add_unsized(sum(map(len, self._uncounted.values())))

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
        if not (compiled and (self._uncounted[key] or failed)):
            return
        backend_type = backend_types()[compiled.framework]
        backend = backend_type(self._session, self._launch.settings, compiled.setup)
        work = None
        try:
            program = backend.load(compiled)
            work = backend.work(program)
            if failed and (finding := self._replay_failure(key, backend, program, *failed)):
                self._confirm(key, finding, compiled, failed[0])
                return
            for call in calls:
                if not failed or call != failed[0]:
                    case = backend.case(program, read(call, "inputs") or [])
                    if self._judge_call(key, compiled, call, backend, case):
                        return
        except Inconclusive as reason:
            self._leave(key, str(reason))
            self.is_failure_unexplained |= failed is not None
        finally:
            if work is not None:
                for _ in self._uncounted.pop(key):
                    self.coverage.add(compiled.framework, work, 0)

    def _judge_call(
        self, key: str, compiled: Compiled, call: int, backend: Backend[Any], case: Case[Any]
    ) -> bool:
        """True if it shows a fault."""
        assessment = backend.assess(case, self._journal.read(key, call, "outputs"))
        for gap in assessment.gaps:
            self._leave(key, gap)
        self.calls_judged += 1
        if finding := assessment.finding:
            finding.whole = case
        if finding and not self._confirm(key, finding, compiled, call):
            return False
        self._uncounted[key].discard(call)
        self.coverage.add(compiled.framework, assessment.work, assessment.judged)
        for rule in self._fired[key]:
            if True not in self.cures[rule]:
                self.cures[rule].append(None)
                with contextlib.suppress(Inconclusive):
                    self.cures[rule][-1] = backend.cure_changes_result(case, rule)
        return finding is not None

    def cure_effects(self) -> dict[str, bool | None]:
        """For each rule that fired, whether its cure changed a result. None if that is unknown."""
        return {
            rule: True if True in seen else None if None in seen or not seen else False
            for rule, seen in self.cures.items()
        }

    def _replay_failure(
        self, key: str, backend: Backend[Any], program: Any, call: int, what: str
    ) -> Finding | None:
        # A compiler that is shown the first call's inputs has them saved before it starts.
        inputs = self._journal.read(key, call or 1, "inputs")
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

    def _confirm(self, key: str, finding: Finding, compiled: Compiled, call: int) -> bool:
        finding.program, finding.line, finding.call = compiled.name, compiled.line, call
        self.findings.append(finding)
        try:
            if finding.replays:
                locate(finding)
        except Inconclusive as doubt:
            self.findings.remove(finding)
            self._leave(key, str(doubt))
        return finding in self.findings
