"""Looks for a fault in one call of a program: as a whole, and where that says little, in pieces."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from safecast import _clock
from safecast.frameworks.jax.run import pieces
from safecast.frameworks.jax.run.judge import LONG_LOOP, unconfirmed_count, work_of
from safecast.frameworks.jax.run.literals import Array, type_of_array
from safecast.frameworks.jax.run.loops import Turns
from safecast.frameworks.jax.run.program import Block, BlockCase, Op, Value, arguments_of
from safecast.frameworks.jax.run.worker import Judgement, Worker, can_replay, compare
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW
from safecast.judge import RIGHT, Assessment, Verdict

# A piece's result counts as judged if no more than this share of its elements stay open.
_OPEN_SHARE = 0.1
_WHOLE_LOOP_SECONDS, _TURNS_SECONDS = 15.0, 90.0


def replay(worker: Worker, case: BlockCase) -> Assessment:
    case = pieces.replayable(worker, case)
    verdict = worker.test(case)
    if not verdict.is_wrong and any(op.is_inlined for op in case.program.walk(bodies=True)):
        case = replace(case, program=case.program.with_calls())
        verdict = worker.test(case)
    return Assessment(verdict, case)


class _Found(Exception):
    """Its argument is the `Assessment` of a piece that is wrong."""


@dataclass(frozen=True)
class _Work:
    work: float = 0
    judged: float = 0

    def __add__(self, other: _Work) -> _Work:
        return _Work(self.work + other.work, self.judged + other.judged)


class PiecewiseJudge:
    """For one call."""

    def __init__(self, worker: Worker, seconds: float | None = None) -> None:
        """Loops get a share of `seconds`, by default of all that the session has left."""
        self._replaying, seconds = worker, seconds or worker.session.time_left()
        self._worker = replace(worker, loop_seconds=min(_WHOLE_LOOP_SECONDS, seconds / 8))
        self._turns_seconds = min(_TURNS_SECONDS, seconds / 4)
        self._turns_end: float | None = None
        self._gaps: dict[str, None] = {}

    def assess(self, case: BlockCase, outputs: list[Array] | None) -> Assessment:
        """`outputs` are what the user's process got. Raises Inconclusive."""
        if list(map(type_of_array, outputs or ())) != [v.type for v in case.program.results]:
            outputs = None
        judgement = self._judge(case)
        try:
            verdict = RIGHT if outputs is None else compare(judgement.expected, outputs)
            if not verdict.is_wrong:
                tally = self._tally(case, outputs, judgement)
                if outputs is not None:
                    verdict = compare(self._worker.narrowed(case, judgement, outputs), outputs)
            if not verdict.is_wrong:
                return Assessment(RIGHT, case, "run", tally.work, tally.judged, list(self._gaps))
            judgement.expected.clear()  # frees memory
            if not (fault := replay(self._replaying, case)).verdict.is_wrong:
                fault = Assessment(verdict, case, "run")
        except _Found as found:
            (fault,) = found.args
        work = sum(judgement.work.values())
        return replace(fault, work=work, judged=work, gaps=list(self._gaps))

    def _judge(self, case: BlockCase) -> Judgement:
        controls = (op for op in case.program.ops if op.name in CONTROL_FLOW)
        keep = {*pieces.cuts(case.program), *(value for op in controls for value in op.inputs())}
        return self._worker.judge(case, keep)

    def _tally(self, case: BlockCase, outputs: list[Array] | None, whole: Judgement) -> _Work:
        """All is judged that leads only to results with the judge's digits. The rest is cut up."""
        wanted = list(case.program.results)
        if outputs is not None:
            rows = zip(wanted, whole.expected, outputs, strict=True)
            wanted = [value for value, bound, got in rows if unconfirmed_count(bound, got)]
        open_ops = self._in_pieces(case, wanted, whole) if wanted else set()
        values, tally = {**arguments_of(case), **whole.kept}, _Work()
        for op, work in whole.work.items():
            if op.name in CONTROL_FLOW and (op in open_ops or _is_abandoned(op, whole)):
                tally += self._inside(op, values)
            else:
                tally += _Work(work, 0 if op in open_ops else work - whole.foreign_work[op])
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
        trial = self._worker.trial(piece, narrow=narrow)
        self._note(piece, trial.verdict)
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

    def _note(self, piece: BlockCase, verdict: Verdict) -> None:
        if verdict.kind == "wrong result":
            raise _Found(Assessment(verdict, piece, "piece"))
        if verdict.is_wrong:  # in a way that the user's program did not meet
            self._gaps[f"a piece of it could not be replayed ({verdict.detail})"] = None

    def _inside(self, op: Op, values: Mapping[Value, Array]) -> _Work:
        if op.name != "while":
            return self._body(pieces.inside(op, values))[0]
        # The loops of one call share their time.
        self._turns_end = self._turns_end or _clock.now() + self._turns_seconds
        turns = Turns(self._worker, op, values, max(self._turns_end - _clock.now(), 1.0))
        tally, seen = _Work(), 0
        for turn in turns:
            own, results = self._body(turn)
            turns.advance(results)
            tally, seen = tally + own, seen + 1
        if turns.skipped is None:
            self._gaps[f"{LONG_LOOP}, after its first turns"] = None
            return _Work(max(tally.work, work_of(op)), 0)
        if turns.skipped:
            self._gaps[f"{LONG_LOOP}, but for turns spread over its length"] = None
        return _Work(tally.work * (1 + turns.skipped / max(seen, 1)), tally.judged)

    def _body(self, case: BlockCase) -> tuple[_Work, list[Array]]:
        """Of a branch or a turn, compiled alone. Gives the judge's results too."""
        judgement, outputs = self._judge(case), None
        if case.program.results and all(map(can_replay, case.program.ops)):
            trial = self._worker.trial(case, judgement, narrow=False)
            self._note(case, trial.verdict)
            outputs = trial.outputs
        return self._tally(case, outputs, judgement), judgement.stored(case.program)


def _holds(op: Op, others: Collection[Op]) -> bool:
    return any(inner in others for inner in Block((), (op,), ()).walk())


def _is_abandoned(op: Op, judgement: Judgement) -> bool:
    return _holds(op, [loop for loop, why in judgement.unjudged.items() if why == LONG_LOOP])
