"""Removes ops from a failing program for as long as it fails in the same way."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from safecast._errors import Inconclusive
from safecast.diagnose.shrink import FEW_OPS, Shrinker
from safecast.frameworks.jax.run.literals import numpy_dtype
from safecast.frameworks.jax.run.loops import Turns
from safecast.frameworks.jax.run.pieces import inside
from safecast.frameworks.jax.run.program import (
    Block,
    BlockCase,
    Op,
    Value,
    arguments_of,
    case_of,
    constant,
)
from safecast.frameworks.jax.run.worker import Worker
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW
from safecast.judge import RIGHT, Verdict

_MOST_TURNS, _TURNS_SECONDS = 256, 30.0


@dataclass
class ImpatientTest:
    """Edits often make a loop endless, and no cure can be shown on such a program.

    A loop that outlasts the original by far counts as endless, unless the original may be.
    """

    worker: Worker
    original: BlockCase
    failure: Verdict

    def __call__(self, case: BlockCase) -> Verdict:
        if not case.program.results:
            return RIGHT
        if not any(op.name == "while" for op in case.program.walk()) or self._impatient is None:
            return self.worker.test(case)
        if (judgement := self._impatient.judge(case)).may_be_endless:
            raise Inconclusive("a loop that may be endless")
        return self.worker.test(case, judgement)

    @functools.cached_property
    def _impatient(self) -> Worker | None:
        started = time.thread_time()
        if self.worker.judge(self.original).may_be_endless and self.failure.kind != "wrong result":
            return None
        return replace(self.worker, loop_seconds=0.05 + 3 * (time.thread_time() - started))


def shrink_ops(worker: Worker, shrinker: Shrinker) -> None:
    def repeat(variants: Callable[[Block], Iterator[Block]]) -> bool:
        return shrinker.repeat(lambda case: _cases(case, variants(case.program)))

    while True:
        repeat(_less_dead_code)
        _keep_one_wrong_result(shrinker)
        _drop_runs_of_ops(worker, shrinker)
        if _enter_regions(worker, shrinker) or repeat(_simpler_loops):
            continue
        if shrinker.case.program.op_count() > FEW_OPS:
            return
        if not (repeat(_bypasses) | _fold_constants(worker, shrinker)):
            repeat(_fewer_results)
            repeat(_fewer_calls)
            return


def _cases(case: BlockCase, programs: Iterable[Block]) -> Iterator[BlockCase]:
    """Edits of the case's program, without their dead code and, if it had any, with it."""
    for program in programs:
        for form in [program.pruned(deep=True), *([program] if _dead_ops(case.program) else [])]:
            yield case_of(form.ops, form.results, arguments_of(case))


def _dead_ops(program: Block) -> list[Op]:
    """Those in loops and branches that nothing uses."""
    ops = list(program.walk())
    regions = [region for op in ops if op.name in CONTROL_FLOW for region in op.regions]
    used = {v for op in ops for v in op.inputs()} | {
        v for region in regions for v in region.results
    }
    return [op for region in regions for op in region.ops if used.isdisjoint(op.results)]


def _less_dead_code(program: Block) -> Iterator[Block]:
    return (program.spliced(op, [], op.results) for op in _dead_ops(program))


def _keep_one_wrong_result(shrinker: Shrinker) -> None:
    program = shrinker.case.program
    if len(program.results) > 1:
        cones = (
            replace(program, results=(program.results[i],)).pruned()
            for i in shrinker.failure.wrong_results[:32]
        )
        any(map(shrinker.attempt, _cases(shrinker.case, sorted(cones, key=Block.op_count)[:3])))


def _fewer_results(program: Block) -> Iterator[Block]:
    for position in range(len(program.results)):
        yield replace(program, results=program.results[:position] + program.results[position + 1 :])


def _fewer_calls(program: Block) -> Iterator[Block]:
    for op in program.walk(bodies=True):
        if op.is_called:
            yield program.spliced(op, [replace(op, is_called=False)], op.results)


def _constant_ops(program: Block) -> list[Op]:
    """Constants, and broadcasts and converts of them."""
    fixed: set[Value] = set()
    ops = []
    for op in program.ops:
        if op.name in ("constant", "broadcast_in_dim", "convert") and fixed.issuperset(op.operands):
            fixed.update(op.results)
            ops.append(op)
    return ops


def _depth_first(program: Block) -> list[Op]:
    """The ops in an order that keeps each close to what feeds it."""
    producers = {result: op for op in program.ops for result in op.results}
    order: dict[Op, None] = {}
    pending = [(producers[v], False) for v in reversed(program.results) if v in producers]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            order[op] = None
        elif op not in order:
            pending.append((op, True))
            pending.extend((producers[v], False) for v in reversed(op.inputs()) if v in producers)
    return list(order)


def _drop_runs_of_ops(worker: Worker, shrinker: Shrinker) -> None:
    """Delta debugging. What a dropped op made becomes an input; what only it used, a result."""
    program, values = shrinker.case.program, worker.values(shrinker.case)
    constants = _constant_ops(program)
    fixed = set(constants)
    ops = [op for op in _depth_first(program) if op not in fixed]
    live = {*program.results, *(value for op in ops for value in op.inputs())}

    def keeps_failing(kept: Sequence[Op]) -> bool:
        used = {value for op in kept for value in op.inputs()} - set(program.results)
        results = [r for op in kept for r in op.results if r in live and r not in used]
        return shrinker.attempt(case_of([*constants, *kept], results, values))

    if not ops:
        return
    run = len(ops)
    while run > 1:
        run = max(min(run, len(ops)) // 2, 1)
        start = 0
        while start < len(ops):
            rest = ops[:start] + ops[start + run :]
            if keeps_failing(rest):
                ops = rest
            else:
                start += run


def _enter_regions(worker: Worker, shrinker: Shrinker) -> bool:
    """Tries the branch taken, and the turns of a loop, as programs of their own."""
    case = shrinker.case
    for op in case.program.ops:
        if op.name not in CONTROL_FLOW:
            continue
        values = worker.values(case)
        if op.name != "while":
            if shrinker.attempt(inside(op, values)):
                return True
            continue
        turns = Turns(worker, op, values, _TURNS_SECONDS)
        for turn in itertools.islice(turns, _MOST_TURNS):
            if shrinker.attempt(turn):
                return True
            if shrinker.failure.kind != "wrong result":
                break
            turns.advance(worker.judge(turn).stored(turn.program))
    return False


def _simpler_loops(program: Block) -> Iterator[Block]:
    for op in reversed(list(program.walk())):
        if op.name == "while":
            yield program.spliced(op, [], op.operands)
            for position in range(len(op.operands)):
                yield _without_carry(program, op, position)


def _without_carry(program: Block, loop: Op, position: int) -> Block:
    """The loop uses the carry's first value throughout."""

    def others(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return values[:position] + values[position + 1 :]

    def without(region: Block) -> Block:
        gone = region.params[position]
        region = replace(region, params=others(region.params))
        return region.mapped(lambda value: start if value is gone else value)

    start, results = loop.operands[position], list(loop.results)
    condition, body = map(without, loop.regions)
    regions = (condition, replace(body, results=others(body.results)))
    shorter = replace(
        loop, operands=others(loop.operands), results=others(loop.results), regions=regions
    )
    results[position] = start
    return program.spliced(loop, [shorter], results)


def _bypasses(program: Block) -> Iterator[Block]:
    """An op gives way to an operand of its own type; within a loop or branch, to 1 or 0 too."""
    for op in reversed(list(program.walk())):
        if len(op.results) == 1 and op.name != "constant":
            (result,) = op.results
            for operand in dict.fromkeys(op.operands):
                if operand.type == result.type:
                    yield program.spliced(op, [], [operand])
            if op not in program.ops:
                for number in (1, 0):
                    filled = np.full(result.type.shape, number, numpy_dtype(result.type.dtype))
                    yield program.spliced(op, [constant(result, filled, op.line)], [result])


def _initial_values(op: Op) -> Sequence[Value]:
    if op.name in ("reduce", "reduce_window"):
        return op.operands[len(op.results) :]
    return op.operands[2:] if op.name == "select_and_scatter" else ()


def _fold_constants(worker: Worker, shrinker: Shrinker) -> bool:
    """Makes each constant expression an input, or else a single constant."""
    before = shrinker.case
    for old in reversed(_constant_ops(shrinker.case.program)):
        case, (result,) = shrinker.case, old.results
        if (op := case.program.producers().get(result)) is None or result in case.program.results:
            continue
        values = worker.values(case)
        rest = [other for other in case.program.ops if other is not op]
        # Made-up numbers for a reduction's identity would give a program of another meaning.
        is_free = not any(result in _initial_values(other) for other in rest)
        is_input = is_free and shrinker.attempt(case_of(rest, case.program.results, values))
        if not is_input and op.operands:
            folded = constant(result, values[result], op.line)
            any(map(shrinker.attempt, _cases(case, [case.program.spliced(op, [folded], [result])])))
    return shrinker.case is not before
