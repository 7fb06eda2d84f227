"""Looks for a fault in one call of a program: as a whole, and where that says little, in pieces."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from safecast.diagnose.backend import Backend
from safecast.diagnose.model import Finding
from safecast.frameworks.jax.diagnose import pieces
from safecast.frameworks.jax.diagnose.bench import Bench, Judgement, compare
from safecast.frameworks.jax.diagnose.literals import Array, type_of_array
from safecast.frameworks.jax.diagnose.program import Block, BlockCase, Value, arguments_of, case_of
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW
from safecast.sandbox import CallFailed

INTERPRETER, OP_BY_OP = "the StableHLO reference interpreter", "XLA op by op, unoptimised"
_RIGHT, _SAME = "gives the right result", "gives the same wrong result"

# A result counts as judged if no more than this share of its elements have a useless bound.
_LOOSE_SHARE = 0.1


def replay(backend: Backend[Block], case: BlockCase) -> Finding | None:
    case = pieces.replayable(Bench.of(backend), case)
    failure = backend.test(case)
    if not failure and any(op.is_inlined for op in case.program.walk(bodies=True)):
        case = replace(case, program=case.program.with_calls())
        failure = backend.test(case)
    return Finding(backend, case, failure) if failure else None


class Examiner:
    """`leave` is told of all that could not be judged. The methods raise Inconclusive."""

    def __init__(self, backend: Backend[Block], leave: Callable[[str], None]) -> None:
        self._backend, self._bench, self._leave = backend, Bench.of(backend), leave

    def examine(self, case: BlockCase, outputs: list[Array] | None) -> Finding | None:
        """`outputs` are what the user's process got."""
        program = case.program
        judgement = self._judge_for_cutting(case)
        types = [result.type for result in program.results]
        if outputs is None or list(map(type_of_array, outputs)) != types:
            open_results = list(program.results)
        elif failure := compare(judgement.expected, outputs):
            return replay(self._backend, case) or Finding(self._backend, case, failure, "run")
        else:
            open_results = _loose(program, judgement)
        judgement.expected.clear()  # frees memory
        return self._in_pieces(case, open_results, judgement)

    def _judge_for_cutting(self, case: BlockCase) -> Judgement:
        judgement = self._bench.judge(case, pieces.cuts(case.program))
        for reason in judgement.unjudged.values():
            self._leave(reason)
        return judgement

    def _in_pieces(self, case: BlockCase, wanted: list[Value], whole: Judgement) -> Finding | None:
        for piece in pieces.pieces(case, wanted, whole.kept, without=whole.unjudged):
            if finding := self._in_piece(piece):
                return finding
        needed = replace(case.program, results=tuple(wanted)).pruned()
        regions = [op for op in needed.ops if op.name in CONTROL_FLOW]
        inputs = [value for op in regions for value in op.inputs()]
        values = self._bench.values(case_of(needed.ops, inputs, arguments_of(case)))
        for op in regions:
            if op.name == "while":
                self._leave("a loop's turns after the first")
            body = pieces.inside(op, values)
            judgement = self._judge_for_cutting(body)
            if finding := self._in_pieces(body, list(body.program.results), judgement):
                return finding
        return None

    def _in_piece(self, piece: BlockCase) -> Finding | None:
        judgement = self._bench.judge(piece)
        failure = self._bench.test(piece, judgement)
        if failure and failure.kind == "wrong result":
            return Finding(self._backend, piece, failure, "piece")
        if failure:  # which the user's program did not meet
            self._leave(f"a piece of it could not be replayed ({failure.detail})")
        producers = piece.program.producers()
        for value in _loose(piece.program, judgement):
            if producers[value].name not in CONTROL_FLOW:
                self._leave(f"no useful bound on a {value.type.dtype} {producers[value].name}")
        return None


def _loose(program: Block, judgement: Judgement) -> list[Value]:
    pairs = zip(program.results, judgement.expected, strict=True)
    return [value for value, bound in pairs if bound.loose_count() > _LOOSE_SHARE * value.type.size]


def second_opinions(bench: Bench, case: BlockCase) -> dict[str, str]:
    expected = bench.judge(case).expected
    compiled = None
    with contextlib.suppress(CallFailed):
        compiled = bench.run(case)

    def opinion(outputs: list[Array] | None) -> str:
        if outputs is None:
            return "cannot run it"
        if compare(expected, outputs) is None:
            return _RIGHT
        is_same = compiled and [a.tobytes() for a in outputs] == [a.tobytes() for a in compiled]
        return _SAME if is_same else "gives yet another result"

    return {INTERPRETER: opinion(bench.interpreted(case)), OP_BY_OP: opinion(bench.op_by_op(case))}


def is_disputed(opinions: Mapping[str, str]) -> bool:
    """The interpreter shares code with XLA's constant folder, so its word alone does not acquit."""
    return opinions[INTERPRETER] == _SAME and opinions[OP_BY_OP] != _RIGHT
