"""Cuts a program into pieces that can be judged and replayed.

A rigorous bound grows with each layer, and after a few it passes anything. So the program is cut
where rounding has just happened and a product or a decision is about to magnify it. Each piece
takes the values at its cuts as exact inputs.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from safecast._errors import Inconclusive
from safecast.frameworks.jax.run.judge import is_inexact, is_known, taken_branch
from safecast.frameworks.jax.run.literals import Array, numpy_dtype, type_of_array
from safecast.frameworks.jax.run.program import (
    CONSTRAINT,
    Block,
    BlockCase,
    Op,
    Value,
    arguments_of,
    case_of,
)
from safecast.frameworks.jax.run.worker import Worker, can_replay
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW, tagged
from safecast.judge import Case

_MOST_ELEMENTS = 2**22
"""That one piece may return."""
# The judge holds a few tensors at once, each with 16 bytes an element.
MAX_TENSOR_ELEMENTS = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 128
_LARGEST_CONSTANT = 2**18
_NEVER_ROUND, _MAGNIFY = frozenset((*tagged("exact"), CONSTRAINT)), frozenset(tagged("steps"))


def _magnifies(op: Op) -> bool:
    """Floats that become integers count, as in a convert or an argmax."""
    return op.name in _MAGNIFY or not all(is_inexact(r.type.dtype) for r in op.results)


def _is_opaque(op: Op) -> bool:
    return op.name in CONTROL_FLOW or not is_known(op) or not can_replay(op)


def cuts(program: Block) -> set[Value]:
    producers = {result: op for op in program.ops for result in op.results}
    found = {r for op in program.ops if _is_opaque(op) for r in op.results}
    pending = [value for op in program.ops if _magnifies(op) for value in op.inputs()]
    seen: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in seen and value in producers and is_inexact(value.type.dtype):
            seen.add(value)
            if producers[value].name in _NEVER_ROUND:
                pending.extend(producers[value].operands)
            else:
                found.add(value)
    return found


def pieces(
    case: BlockCase,
    wanted: Iterable[Value],
    values: Mapping[Value, Array],
    without: Collection[Op] = (),
) -> Iterator[BlockCase]:
    """Between them they compute all that `wanted` needs. `values` holds those at the cuts."""
    program = Block(case.program.params, case.program.ops, tuple(wanted)).pruned()
    stand_ins = {value: replace(value) for value in cuts(program) if value in values}
    known = {**arguments_of(case), **{stand_ins[value]: values[value] for value in stand_ins}}
    ops = [
        op.with_inputs(lambda value: stand_ins.get(value, value))
        for op in program.ops
        if can_replay(op) and is_known(op) and op not in without
    ]
    ends = {*stand_ins, *program.results}
    group: list[Value] = []
    size = 0
    for value in (result for op in ops for result in op.results if result in ends):
        if group and size + value.type.size > _MOST_ELEMENTS:
            yield case_of(ops, group, known)
            group, size = [], 0
        group.append(value)
        size += value.type.size
    if group:
        yield case_of(ops, group, known)


def inside(op: Op, values: Mapping[Value, Array]) -> BlockCase:
    """The branch that is taken, as a program of its own."""
    body = taken_branch(op, np.asarray(values[op.operands[0]]))
    made = {result for inner in body.ops for result in inner.results}
    return case_of(body.ops, [result for result in body.results if result in made], values)


def replayable(worker: Worker, case: BlockCase) -> BlockCase:
    """Without callbacks and the like. Their results become inputs."""
    program = case.program
    if all(map(can_replay, program.ops)):
        return case
    values = worker.values(case)
    ops = [op for op in program.ops if can_replay(op)]
    ends = [*program.results, *(v for op in program.ops if not can_replay(op) for v in op.inputs())]
    made = {result for op in ops for result in op.results}
    return case_of(ops, [value for value in ends if value in made], values)


def case_of_call(program: Block, inputs: Sequence[Array] | None) -> BlockCase:
    """Without inputs, it makes some up."""
    if any(r.type.size > MAX_TENSOR_ELEMENTS for op in program.walk() for r in op.results):
        raise Inconclusive(f"too large: a tensor of over {MAX_TENSOR_ELEMENTS:,} elements")
    types = [param.type for param in program.params]
    if inputs is None:
        inputs = [np.ones(shape, numpy_dtype(dtype)) for dtype, shape in types]
    if list(map(type_of_array, inputs)) != types:
        raise Inconclusive("its inputs do not fit its parameters, as under pmap")
    # Weights that the function closed over would be printed and parsed at every compile.
    weights = {
        op: op.literal for op in program.ops if op.literal is not None and _is_large(op.literal)
    }
    params = (*program.params, *(op.results[0] for op in weights))
    ops = tuple(op for op in program.ops if op not in weights)
    return Case(Block(params, ops, program.results), (*inputs, *weights.values()))


def _is_large(literal: Array) -> bool:
    return literal.size > _LARGEST_CONSTANT and any(literal.strides)
