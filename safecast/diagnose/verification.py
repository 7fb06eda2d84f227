"""Judges all that a run of the user's program left in its journal."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from safecast._errors import KnownFaultError
from safecast._settings import Settings
from safecast.conformance.workers import CallFailed
from safecast.diagnose import pieces
from safecast.diagnose.bench import Bench, Fault, Judgement, Lab, compare
from safecast.diagnose.journal import COMPILING, Compiled, Journal
from safecast.diagnose.judge import TooSlow
from safecast.diagnose.launch import Ending
from safecast.diagnose.literals import Array, numpy_dtype, type_of_array
from safecast.diagnose.program import CONTROL_FLOW, Block, Case, Value
from safecast.diagnose.shrink_ops import Shrinker, shrink_ops

MAX_TENSOR_ELEMENTS = 2**25
# A result counts as judged if no more than this share of its elements have a useless bound.
_LOOSE_SHARE = 0.1


@dataclass
class Finding:
    program: str
    call: int
    line: str | None
    found: Fault
    """The whole program, or the piece of it, that failed."""
    shrinker: Shrinker
    replays: bool = True
    """False if only the user's own process got it wrong."""
    opinions: dict[str, str] = field(default_factory=dict)
    """What each further judge says of the smallest failing program."""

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
        failed = {
            busy.key: (busy.call, f"the program {ending} there") for busy in ending.unfinished
        }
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
        assert compiled is not None
        if not (calls or failed):
            return
        bench = Bench.like(compiled, self._lab, self._settings)
        examiner = _Examiner(bench, lambda reason: self._leave(key, reason))
        try:
            program = bench.call("read", compiled.bytecode, compiled.line)
            for call, fault, replays in self._faults(key, examiner, program, calls, failed):
                shrinker = Shrinker(bench, fault, self._progress)
                self._confirm(
                    key, Finding(compiled.name, call, compiled.line, fault, shrinker, replays)
                )
                return
        except TooSlow:
            self._leave(key, "too large: too slow to evaluate")
        except CallFailed as failure:
            self._leave(key, f"could not be read ({str(failure).splitlines()[0][:80]})")
        except MemoryError:
            self._leave(key, "too large: out of memory")

    def _faults(
        self,
        key: str,
        examiner: _Examiner,
        program: Block,
        calls: list[int],
        failed: tuple[int, str] | None,
    ) -> Iterator[tuple[int, Fault, bool]]:
        def case_of(inputs: Sequence[Array]) -> Case | None:
            if [type_of_array(array) for array in inputs] == [p.type for p in program.params]:
                return Case(program, tuple(inputs))
            self._leave(key, "its inputs do not fit its parameters, as under pmap")
            return None

        if any(r.type.size > MAX_TENSOR_ELEMENTS for op in program.walk() for r in op.results):
            self._leave(key, f"too large: a tensor of over {MAX_TENSOR_ELEMENTS} elements")
            return
        if failed:
            call, what = failed
            ones = [np.ones(p.type.shape, numpy_dtype(p.type.dtype)) for p in program.params]
            inputs = self._journal.read(key, call, "inputs")
            if (case := case_of(inputs or ones)) and (fault := examiner.replay(case)):
                yield call, fault, True
            if inputs is None and call != COMPILING:
                self.result.calls_to_record.append(call)
                what += f", in call {call}, which --call {call} would record"
            self._leave(key, f"{what}, but a replay shows no fault of the compiler")
            calls = [other for other in calls if other != call]
        for call in reversed(calls):
            if case := case_of(self._journal.read(key, call, "inputs") or []):
                outputs = self._journal.read(key, call, "outputs")
                found = examiner.examine(case, outputs, in_pieces=call == calls[-1])
                self.result.calls_judged += 1
                if found:
                    yield call, *found

    def _confirm(self, key: str, finding: Finding) -> None:
        self.result.findings.append(finding)
        self._progress(
            f"{finding.program}: {finding.fault.failure.kind}; looking for the ops at fault"
        )
        if finding.replays:
            shrink_ops(finding.shrinker)
        if finding.replays and finding.fault.failure.kind == "wrong result":
            finding.opinions = second_opinions(finding.shrinker.bench, finding.fault.case)
            if finding.opinions[INTERPRETER] == SIDES_WITH_COMPILER:
                self.result.findings.remove(finding)
                self._leave(key, f"the judges disagree on {', '.join(finding.ops)}")


INTERPRETER, OP_BY_OP = "the StableHLO reference interpreter", "XLA op by op, unoptimised"
SIDES_WITH_COMPILER = "gives the same wrong result"


def second_opinions(bench: Bench, case: Case) -> dict[str, str]:
    expected = bench.judge(case).expected
    compiled = None
    with contextlib.suppress(CallFailed):
        compiled = bench.run(case)

    def opinion(outputs: list[Array] | None) -> str:
        if outputs is None:
            return "cannot run it"
        if compare(expected, outputs) is None:
            return "gives the right result"
        is_same = compiled and [a.tobytes() for a in outputs] == [a.tobytes() for a in compiled]
        return SIDES_WITH_COMPILER if is_same else "gives yet another result"

    return {INTERPRETER: opinion(bench.interpreted(case)), OP_BY_OP: opinion(bench.op_by_op(case))}


class _Examiner:
    """Looks for a fault in the calls of one program."""

    def __init__(self, bench: Bench, leave: Callable[[str], None]) -> None:
        self._bench, self._leave = bench, leave

    def replay(self, case: Case) -> Fault | None:
        case = pieces.replayable(self._bench, case)
        failure = self._bench.test(case)
        return Fault(case, failure) if failure else None

    def examine(
        self, case: Case, outputs: list[Array] | None, in_pieces: bool
    ) -> tuple[Fault, bool] | None:
        """The fault, and whether it shows in a replay. `outputs` are the user's own."""
        program = case.program
        judgement = self._bench.judge(case, pieces.cuts(program) if in_pieces else ())
        self._name_gaps(judgement)
        if outputs is None or list(map(type_of_array, outputs)) != [
            r.type for r in program.results
        ]:
            open_results = list(program.results)
        elif failure := compare(judgement.expected, outputs):
            fault = self.replay(case)
            return fault or Fault(case, failure), fault is not None
        else:
            open_results = _loose(program, judgement)
        values = judgement.kept
        del judgement, outputs
        fault = self._in_pieces(case, open_results, values) if in_pieces else None
        return (fault, True) if fault else None

    def _in_pieces(
        self, case: Case, wanted: list[Value], values: dict[Value, Array]
    ) -> Fault | None:
        for piece in pieces.pieces(case, wanted, values):
            judgement = self._bench.judge(piece)
            if failure := self._bench.test(piece, judgement):
                return Fault(piece, failure)
            producers = piece.program.producers()
            for value in _loose(piece.program, judgement):
                if producers[value].name not in CONTROL_FLOW:
                    self._leave(f"no useful bound on a {value.type.dtype} {producers[value].name}")
        needed = replace(case.program, results=tuple(wanted)).pruned()
        for op in needed.ops:
            if op.name in CONTROL_FLOW:
                body = pieces.inside(
                    op, self._bench.values(Case.of(needed.ops, op.inputs(), case.arguments))
                )
                kept = self._bench.judge(body, pieces.cuts(body.program)).kept
                if op.name == "while":
                    self._leave("a loop's turns after the first")
                if fault := self._in_pieces(body, list(body.program.results), kept):
                    return fault
        return None

    def _name_gaps(self, judgement: Judgement) -> None:
        for reason in judgement.unjudged.values():
            self._leave(reason)


def _loose(program: Block, judgement: Judgement) -> list[Value]:
    pairs = zip(program.results, judgement.expected, strict=True)
    return [value for value, bound in pairs if bound.loose_count() > _LOOSE_SHARE * value.type.size]
