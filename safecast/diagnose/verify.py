"""Runs the user's program, and judges all that it left in its recording."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections import defaultdict
from typing import Any

from safecast._errors import Inconclusive, KnownFaultError
from safecast.diagnose.backend import Backend, backend_types
from safecast.diagnose.finding import Finding
from safecast.diagnose.investigate import locate
from safecast.diagnose.launch import Ending, Launch, run_recorded
from safecast.diagnose.recording import COMPILING, RecordedProgram, Recording
from safecast.judge import Case
from safecast.sandbox.session import Session

_ENDED = "the program ended there"


class Coverage:
    """Of the sampled calls. Each framework has its own unit of work, so each weighs the same."""

    def __init__(self) -> None:
        self._calls: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._unsized = 0

    def add(self, framework: str, work: float, judged: float) -> None:
        self._calls[framework].append((work, judged))

    def add_unsized(self, calls: int) -> None:
        """Calls that were not judged, and whose work is unknown. Each counts as the largest."""
        self._unsized += calls

    @property
    def share(self) -> float:
        """From 0 to 1, and 0 if nothing ran."""
        shares = []
        for calls in self._calls.values():
            works, judged = zip(*calls, strict=True)
            total = sum(works) + self._unsized * max(works)
            shares.append(sum(judged) / total if total else float(not self._unsized))
        return min(sum(shares) / len(shares), 1.0) if shares else 0.0


def percent(share: float) -> str:
    """Rounded down, so that "100%" means all."""
    return f"{int(share * 1000 + 1e-6) / 10:g}%"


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
        self.averted: dict[str, Finding] = {}
        """For each of those rules, what goes wrong without it, if that is more than rounding."""
        self.has_own_guard = False
        """The program installs the guard itself."""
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
        self._recording = Recording(session.new_path())
        seconds = session.time_left() * share
        self.ending = run_recorded(self._launch, self._recording, seconds, session)
        session.progress(f"the program {self.ending}")
        self._judge_all(self.ending, first_only)
        shutil.rmtree(self._recording.folder)

    def _judge_all(self, ending: Ending, first_only: bool) -> None:
        recording = self._recording
        keys = [key for key, _ in recording.entries("program")]
        self.programs, self.calls = len(keys), recording.call_count()
        self.has_own_guard = bool(recording.entries("installed"))
        self._uncounted: dict[str, set[int]] = defaultdict(set)
        for key, call in recording.entries("skipped"):
            self._leave(key, (recording.read(key, call, "skipped") or [""])[0])
            self._uncounted[key].add(call)
        samples, failed = defaultdict(list), self._failed_calls(ending)
        for key, call in recording.entries("inputs"):
            samples[key].append(call)
            self._uncounted[key].add(call)
        self._fired: dict[str, set[str]] = defaultdict(set)
        for key, call in [] if first_only else recording.entries("fired"):
            self._fired[key].update(recording.read(key, call, "fired") or ())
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
            self._add_verdicts()

    def _add_verdicts(self) -> None:
        """Those of the user's process. They come last, since no rule can cure their faults."""
        seen = set()
        for key, call in self._recording.entries("verdict"):
            recorded, part, verdict = self._recording.read(key, call, "verdict") or []
            name = f"{recorded.name} ({recorded.line})"
            if not verdict.is_wrong:
                self.unjudged[f"its {part}, as {verdict.detail}"][name] = name
            elif name not in seen:  # each rank or recompile meets it again
                seen.add(name)
                backend = self._backend_for(recorded)
                case, place = Case(backend.load(recorded), ()), (recorded.name, call, recorded.line)
                self.findings.append(Finding(backend, case, verdict, part, *place))

    def _backend_for(self, recorded: RecordedProgram) -> Backend[Any]:
        backend_type = backend_types()[recorded.framework]
        return backend_type(self._session, self._launch.settings, recorded.setup)

    def _failed_calls(self, ending: Ending) -> dict[str, tuple[int, str]]:
        failed = {busy.key: (busy.call, _ENDED) for busy in ending.unfinished}
        for key, call in self._recording.entries("error"):
            kind, message = self._recording.read(key, call, "error") or ("", "")
            if kind == KnownFaultError.__name__:
                self.refusals.append(message)
            else:
                failed.setdefault(key, (call, f"it raised {kind} there"))
        return failed

    def _recorded(self, key: str) -> RecordedProgram | None:
        found: list[RecordedProgram] | None = self._recording.read(key, COMPILING, "program")
        return found[0] if found else None

    def _leave(self, key: str, reason: str) -> None:
        recorded = self._recorded(key)
        name = f"{recorded.name} ({recorded.line})" if recorded else "a program"
        self.unjudged[reason][key] = name

    def _judge_program(self, key: str, calls: list[int], failed: tuple[int, str] | None) -> None:
        recorded, read = self._recorded(key), functools.partial(self._recording.read, key)
        if not (recorded and (self._uncounted[key] or failed)):
            return
        backend, work = self._backend_for(recorded), None
        try:
            program = backend.load(recorded)
            work = backend.work(program)
            if failed and (finding := self._replay_failure(key, backend, program, *failed)):
                self._confirm(key, finding, recorded, failed[0])
                return
            for call in calls:
                if not failed or call != failed[0]:
                    case = backend.case(program, read(call, "inputs") or [])
                    if self._judge_call(key, recorded, call, backend, case):
                        return
        except Inconclusive as reason:
            self._leave(key, str(reason))
            self.is_failure_unexplained |= failed is not None
        finally:
            if work is not None:
                for _ in self._uncounted.pop(key):
                    self.coverage.add(recorded.framework, work, 0)

    def _judge_call(
        self, key: str, recorded: RecordedProgram, call: int, backend: Backend[Any], case: Case[Any]
    ) -> bool:
        """True if it shows a fault."""
        assessment = backend.assess(case, self._recording.read(key, call, "outputs"))
        for gap in assessment.gaps:
            self._leave(key, gap)
        self.calls_judged += 1
        if finding := Finding.of(backend, assessment):
            finding.whole = case
            if not self._confirm(key, finding, recorded, call):
                return False
        self._uncounted[key].discard(call)
        self.coverage.add(recorded.framework, assessment.work, assessment.judged)
        for rule in self._fired[key]:
            if True not in self.cures[rule]:
                self.cures[rule].append(None)
                with contextlib.suppress(Inconclusive):
                    self.cures[rule][-1] = backend.cure_changes_result(case, rule)
                    if self.cures[rule][-1] and not finding:
                        self._note_averted(rule, backend.without(rule), case, recorded.line)
        return finding is not None

    def _note_averted(
        self, rule: str, uncured: Backend[Any], case: Case[Any], line: str | None
    ) -> None:
        if finding := Finding.of(uncured, uncured.assess(case, None)):
            finding.line, whole = line, finding.failure
            finding.shrink(uncured.op_passes())
            finding.failure, self.averted[rule] = whole, finding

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
        inputs = self._recording.read(key, call or 1, "inputs")
        if inputs is None and call != COMPILING:
            self.calls_to_record.append(call)
            self._leave(key, f"{what}, in call {call}, which --call {call} would record")
            return None
        finding = Finding.of(backend, backend.replay(backend.case(program, inputs)))
        if not finding:
            self._leave(key, f"{what}, but a replay shows no fault of the compiler")
            # None of the user's code runs during a compile.
            self.is_failure_unexplained |= (call, what) == (COMPILING, _ENDED)
        return finding

    def _confirm(self, key: str, finding: Finding, recorded: RecordedProgram, call: int) -> bool:
        finding.program, finding.line, finding.call = recorded.name, recorded.line, call
        self.findings.append(finding)
        try:
            if finding.replays:
                locate(finding)
        except Inconclusive as doubt:
            self.findings.remove(finding)
            self._leave(key, str(doubt))
        return finding in self.findings
