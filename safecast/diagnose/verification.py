"""Judges all that a run of the user's program left in its journal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from safecast._errors import KnownFaultError
from safecast._settings import Settings
from safecast.conformance.workers import CallFailed
from safecast.diagnose.bench import Bench, Fault, Inconclusive, Lab
from safecast.diagnose.examiner import Examiner, Sighting, is_disputed, second_opinions
from safecast.diagnose.journal import COMPILING, Compiled, Journal
from safecast.diagnose.launch import Ending
from safecast.diagnose.literals import Array, numpy_dtype, type_of_array
from safecast.diagnose.program import Block, Case
from safecast.diagnose.shrink_ops import FEW_OPS, Shrinker, shrink_ops

MAX_TENSOR_ELEMENTS = 2**25
_ENDED = "the program ended there"


@dataclass
class Finding:
    program: str
    call: int
    line: str | None
    found: Fault
    """The whole program, or the piece of it, that failed."""
    shrinker: Shrinker
    seen_in: str = "replay"
    """As for a `Sighting`."""
    opinions: dict[str, str] = field(default_factory=dict)
    """What each further judge says of the smallest failing program."""

    @property
    def replays(self) -> bool:
        return self.seen_in != "run"

    @property
    def fault(self) -> Fault:
        return self.shrinker.best

    @property
    def ops(self) -> list[str]:
        return [op.label for op in self.fault.case.program.walk() if op.name != "constant"]

    @property
    def lines(self) -> list[str]:
        """The user's lines behind the ops, last op first."""
        ops = reversed(list(self.fault.case.program.walk()))
        lines = [op.line for op in ops if op.line and op.name != "constant"]
        return list(dict.fromkeys(lines or filter(None, [self.line])))


@dataclass
class Verification:
    """Filled in as the work goes on, so that it holds good whenever that stops."""

    ending: Ending | None = None
    programs: int = 0
    calls: int = 0
    calls_judged: int = 0
    findings: list[Finding] = field(default_factory=list)
    unjudged: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    """For each reason, the programs by their keys, with name and line."""
    refusals: list[str] = field(default_factory=list)
    calls_to_record: list[int] = field(default_factory=list)
    """Calls that failed, and were not in the sample."""
    is_failure_unexplained: bool = False
    """A compile or call failed, and could not be examined."""


class Verifier:
    def __init__(
        self, lab: Lab, settings: Settings, journal: Journal, progress: Callable[[str], None]
    ) -> None:
        self._lab, self._settings, self._journal, self._progress = lab, settings, journal, progress
        self.result = Verification()

    def judge_all(self, ending: Ending, first_only: bool = False) -> None:
        journal, result = self._journal, self.result
        keys = [key for key, _ in journal.entries("program")]
        result.ending, result.programs, result.calls = ending, len(keys), journal.call_count()
        for key, call in journal.entries("skipped"):
            self._leave(key, (journal.read(key, call, "skipped") or [""])[0])
        samples, failed = defaultdict(list), self._failed_calls(ending)
        for key, call in journal.entries("inputs"):
            samples[key].append(call)
        pending = sorted(keys, key=lambda key: key not in failed)
        try:
            while pending and not (first_only and result.findings):
                self._progress(f"judging program {len(keys) - len(pending) + 1} of {len(keys)}")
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
                self.result.refusals.append(message)
            else:
                failed.setdefault(key, (call, f"it raised {kind} there"))
        return failed

    def _compiled(self, key: str) -> Compiled | None:
        found: list[Compiled] | None = self._journal.read(key, COMPILING, "program")
        return found[0] if found else None

    def _leave(self, key: str, reason: str) -> None:
        compiled = self._compiled(key)
        name = f"{compiled.name} ({compiled.line})" if compiled else "a program"
        self.result.unjudged[reason][key] = name

    def _judge_program(self, key: str, calls: list[int], failed: tuple[int, str] | None) -> None:
        compiled = self._compiled(key)
        if not (compiled and (calls or failed)):
            return
        bench = Bench.like(compiled, self._lab, self._settings)
        examiner = Examiner(bench, lambda reason: self._leave(key, reason))
        try:
            program = _read(bench, compiled)
            if failed and (sighting := self._replay_failure(key, examiner, program, *failed)):
                self._confirm(key, self._finding(bench, compiled, failed[0], sighting))
                return
            for call in calls:
                if not failed or call != failed[0]:
                    case = _case(program, self._journal.read(key, call, "inputs") or [])
                    sighting = examiner.examine(case, self._journal.read(key, call, "outputs"))
                    self.result.calls_judged += 1
                    if sighting:
                        self._confirm(key, self._finding(bench, compiled, call, sighting))
                        return
        except Inconclusive as reason:
            self._leave(key, str(reason))
            self.result.is_failure_unexplained |= failed is not None

    def _replay_failure(
        self, key: str, examiner: Examiner, program: Block, call: int, what: str
    ) -> Sighting | None:
        inputs = self._journal.read(key, call, "inputs")
        if inputs is None and call != COMPILING:
            self.result.calls_to_record.append(call)
            self._leave(key, f"{what}, in call {call}, which --call {call} would record")
            return None
        ones = [
            np.ones(param.type.shape, numpy_dtype(param.type.dtype)) for param in program.params
        ]
        sighting = examiner.replay(_case(program, inputs or ones))
        if not sighting:
            self._leave(key, f"{what}, but a replay shows no fault of the compiler")
            # None of the user's code runs during a compile.
            self.result.is_failure_unexplained |= (call, what) == (COMPILING, _ENDED)
        return sighting

    def _finding(self, bench: Bench, compiled: Compiled, call: int, sighting: Sighting) -> Finding:
        shrinker = Shrinker(bench, sighting.fault, self._progress)
        return Finding(
            compiled.name, call, compiled.line, sighting.fault, shrinker, sighting.seen_in
        )

    def _confirm(self, key: str, finding: Finding) -> None:
        self.result.findings.append(finding)
        kind, doubt = finding.fault.failure.kind, None
        self._progress(f"{finding.program}: {kind}; looking for the ops at fault")
        if not finding.replays:
            return
        shrink_ops(finding.shrinker)
        if kind == "wrong result":
            finding.opinions = second_opinions(finding.shrinker.bench, finding.fault.case)
            if is_disputed(finding.opinions):
                doubt = f"the judges disagree on {', '.join(finding.ops)}"
        elif kind == "hang" and len(finding.ops) > FEW_OPS:
            doubt = "slow rather than stuck, as no small part of it hangs; raise --hang-after"
        if doubt:
            self.result.findings.remove(finding)
            self._leave(key, doubt)


def _read(bench: Bench, compiled: Compiled) -> Block:
    try:
        program: Block = bench.call("read", compiled.bytecode, compiled.line)
    except CallFailed as failure:
        raise Inconclusive(f"could not be read ({str(failure).splitlines()[0][:80]})") from None
    if any(r.type.size > MAX_TENSOR_ELEMENTS for op in program.walk() for r in op.results):
        raise Inconclusive(f"too large: a tensor of over {MAX_TENSOR_ELEMENTS:,} elements")
    return program


def _case(program: Block, inputs: Sequence[Array]) -> Case:
    if list(map(type_of_array, inputs)) != [param.type for param in program.params]:
        raise Inconclusive("its inputs do not fit its parameters, as under pmap")
    return Case(program, tuple(inputs))
