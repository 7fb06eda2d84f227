"""Looks for a fault in one call of a program: as a whole, and where that says little, in pieces."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from safecast.diagnose.backend import Backend
from safecast.diagnose.model import Assessment, Failure, Finding
from safecast.frameworks.jax.diagnose import pieces
from safecast.frameworks.jax.diagnose.bench import Bench, Judgement, can_replay, compare
from safecast.frameworks.jax.diagnose.judge import LONG_LOOP, unconfirmed_count, work_of
from safecast.frameworks.jax.diagnose.literals import Array, type_of_array
from safecast.frameworks.jax.diagnose.loops import Turns
from safecast.frameworks.jax.diagnose.program import Block, BlockCase, Op, Value, arguments_of
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW

# A piece's result counts as judged if no more than this share of its elements stay open.
_OPEN_SHARE = 0.1
_WHOLE_LOOP_SECONDS, _TURNS_SECONDS = 15.0, 90.0


def replay(backend: Backend[Block], case: BlockCase) -> Finding | None:
    case = pieces.replayable(Bench.of(backend), case)
    failure = backend.test(case)
    if not failure and any(op.is_inlined for op in case.program.walk(bodies=True)):
        case = replace(case, program=case.program.with_calls())
        failure = backend.test(case)
    return Finding(backend, case, failure) if failure else None


class _Found(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


@dataclass(frozen=True)
class _Tally:
    work: float = 0
    judged: float = 0

    def __add__(self, other: _Tally) -> _Tally:
        return _Tally(self.work + other.work, self.judged + other.judged)


class Examiner:
    """For one call."""

    def __init__(self, backend: Backend[Block]) -> None:
        self._backend, seconds = backend, backend.session.time_left()
        self._bench = replace(Bench.of(backend), loop_seconds=min(_WHOLE_LOOP_SECONDS, seconds / 8))
        self._turns_seconds = min(_TURNS_SECONDS, seconds / 4)
        self._turns_end: float | None = None
        self._gaps: dict[str, None] = {}

    def assess(self, case: BlockCase, outputs: list[Array] | None) -> Assessment:
        """`outputs` are what the user's process got. Raises Inconclusive."""
        if list(map(type_of_array, outputs or ())) != [v.type for v in case.program.results]:
            outputs = None
        judgement = self._judge(case)
        try:
            failure = None if outputs is None else compare(judgement.expected, outputs)
            if not failure:
                tally = self._tally(case, outputs, judgement)
                if outputs is not None:
                    failure = compare(self._bench.narrowed(case, judgement, outputs), outputs)
            if not failure:
                return Assessment(None, tally.work, tally.judged, list(self._gaps))
            judgement.expected.clear()  # frees memory
            finding = replay(self._backend, case) or Finding(self._backend, case, failure, "run")
        except _Found as found:
            finding = found.finding
        work = sum(judgement.work.values())
        return Assessment(finding, work, work, list(self._gaps))

    def _judge(self, case: BlockCase) -> Judgement:
        controls = (op for op in case.program.ops if op.name in CONTROL_FLOW)
        keep = {*pieces.cuts(case.program), *(value for op in controls for value in op.inputs())}
        return self._bench.judge(case, keep)

    def _tally(self, case: BlockCase, outputs: list[Array] | None, whole: Judgement) -> _Tally:
        """All is judged that leads only to results with the judge's digits. The rest is cut up."""
        wanted = list(case.program.results)
        if outputs is not None:
            rows = zip(wanted, whole.expected, outputs, strict=True)
            wanted = [value for value, bound, got in rows if unconfirmed_count(bound, got)]
        open_ops = self._in_pieces(case, wanted, whole) if wanted else set()
        values, tally = {**arguments_of(case), **whole.kept}, _Tally()
        for op, work in whole.work.items():
            if op.name in CONTROL_FLOW and (op in open_ops or _is_abandoned(op, whole)):
                tally += self._inside(op, values)
            else:
                tally += _Tally(work, 0 if op in open_ops else work - whole.foreign_work[op])
        self._gaps.update((why, None) for op, why in whole.unjudged.items() if op.name != "while")
        return tally

    def _in_pieces(self, case: BlockCase, wanted: list[Value], whole: Judgement) -> set[Op]:
        """Gives the ops that stay open."""
        program = case.program
        needed = replace(program, results=tuple(wanted)).pruned().ops
        slow = [op for op in needed if op.name == "while" and _holds(op, whole.unjudged)]
        loose: set[Value] = set()
        for piece in pieces.pieces(case, wanted, whole.kept, without=slow):
            loose.update(self._open_values(piece))
        return {op for op in needed if op in slow or not can_replay(op) or loose & set(op.results)}

    def _open_values(self, piece: BlockCase) -> list[Value]:
        program = piece.program
        # A loop is about to be judged by its turns, which is surer than narrowing its bound.
        narrow = not any(op.name in CONTROL_FLOW for op in program.ops)
        trial = self._bench.trial(piece, narrow=narrow)
        self._note(piece, trial.failure)
        loose = list(program.results)
        if trial.outputs is not None:
            loose = [
                value
                for value, bound, got in zip(loose, trial.expected, trial.outputs, strict=True)
                if unconfirmed_count(bound, got, or_bounded=True) > _OPEN_SHARE * got.size
            ]
            producers = program.producers()
            for value in loose:
                if (name := producers[value].name) not in CONTROL_FLOW:
                    self._gaps[f"no useful bound on a {value.type.dtype} {name}"] = None
        open_ops = replace(program, results=tuple(loose)).pruned().ops
        return [result for op in open_ops for result in op.results]

    def _note(self, piece: BlockCase, failure: Failure | None) -> None:
        if failure and failure.kind == "wrong result":
            raise _Found(Finding(self._backend, piece, failure, "piece"))
        if failure:  # which the user's program did not meet
            self._gaps[f"a piece of it could not be replayed ({failure.detail})"] = None

    def _inside(self, op: Op, values: Mapping[Value, Array]) -> _Tally:
        if op.name != "while":
            return self._body(pieces.inside(op, values))[0]
        # The loops of one call share their time.
        self._turns_end = self._turns_end or time.monotonic() + self._turns_seconds
        turns = Turns(self._bench, op, values, max(self._turns_end - time.monotonic(), 1.0))
        tally, seen = _Tally(), 0
        for turn in turns:
            own, results = self._body(turn)
            turns.advance(results)
            tally, seen = tally + own, seen + 1
        if turns.skipped is None:
            self._gaps[f"{LONG_LOOP}, after its first turns"] = None
            return _Tally(max(tally.work, work_of(op)), 0)
        if turns.skipped:
            self._gaps[f"{LONG_LOOP}, but for turns spread over its length"] = None
        return _Tally(tally.work * (1 + turns.skipped / max(seen, 1)), tally.judged)

    def _body(self, case: BlockCase) -> tuple[_Tally, list[Array]]:
        """Of a branch or a turn, compiled alone. Gives the judge's results too."""
        judgement, outputs = self._judge(case), None
        if case.program.results and all(map(can_replay, case.program.ops)):
            trial = self._bench.trial(case, judgement, narrow=False)
            self._note(case, trial.failure)
            outputs = trial.outputs
        return self._tally(case, outputs, judgement), judgement.stored(case.program)


def _holds(op: Op, others: Collection[Op]) -> bool:
    return any(inner in others for inner in Block((), (op,), ()).walk())


def _is_abandoned(op: Op, judgement: Judgement) -> bool:
    return _holds(op, [loop for loop, why in judgement.unjudged.items() if why == LONG_LOOP])
