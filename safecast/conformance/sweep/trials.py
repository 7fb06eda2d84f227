"""The arguments for a cell's program, and what it must return. The same for every framework.

With `r` the op's result, the contexts are:

    alone, vectorized, scan   r
    folded                    r, of operands that are constants of the program
    constant                  r, with one operand a constant that a second argument picks
    literal                   r, with one such constant, since a lone op gets another code generator
    broadcast                 r, with the last operand a column
    max, sum                  r reduced over rows that hold each operand twice
    dot                       r times an identity matrix
    select                    where(r >= 0, r, 1), or where(r, 3, 5) of a predicate
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from safecast.conformance.reference import aggregates, elementwise
from safecast.conformance.reference.expected import Expected
from safecast.conformance.reference.formats import BOOL, FORMATS, INT32, Array, Format
from safecast.conformance.sweep import inputs
from safecast.conformance.sweep.cells import SweepCase

_MAX_CALLS = 256


@dataclass(frozen=True)
class SweepInputs:
    calls: list[tuple[Array, ...]]
    expected: Expected  # of all the calls' results, flat
    describe: Callable[[int], str]  # the inputs behind one element of `expected`
    constants: tuple[tuple[int, Array], ...] = ()  # each with the position that it takes


def trial_for(cell: SweepCase) -> SweepInputs:
    if cell.op in aggregates.ARITY:
        return _aggregate(cell)
    return _with_constants(cell) if cell.context in ("constant", "literal") else _elementwise(cell)


def _elementwise(cell: SweepCase) -> SweepInputs:
    format = FORMATS[cell.dtype]
    repeats = cell.shape[-1] if cell.context in ("max", "sum", "broadcast") else 1
    per_call = math.prod(cell.shape) // repeats
    room = per_call * (1 if cell.context == "folded" else _MAX_CALLS)
    if cell.op == "convert":
        target = FORMATS[cell.target]
        operands: tuple[Array, ...] = (inputs.cast_operand(format, target, cell.seed)[:room],)
        expected = elementwise.convert(format, target, *operands)
    else:
        arity = elementwise.OPS[cell.op].arity
        operands = tuple(x[:room] for x in inputs.operands(format, arity, cell.seed))
        expected = elementwise.apply(cell.op, format, *operands)

    usable = np.ones(len(expected.want), bool)
    if cell.context == "dot" and expected.format.is_float:
        # One NaN or infinity would spread over its whole row.
        usable = expected.has_one_answer & (np.abs(expected.want) < expected.format.max)
    lanes = _filling_calls(np.flatnonzero(usable), per_call)
    stored = [format.store(x[lanes]).repeat(repeats).reshape(-1, *cell.shape) for x in operands]
    if cell.context == "broadcast":
        stored[-1] = stored[-1][..., :1]
        lanes = lanes.repeat(repeats)
    calls = list(zip(*stored, strict=True))
    if cell.context == "dot":
        identity = expected.format.store(np.eye(cell.shape[-1], dtype=expected.format.wide))
        calls = [(*call, identity) for call in calls]
    with np.errstate(all="ignore"):
        expected = _consumed(cell.context, expected.take(lanes))
    return SweepInputs(calls, expected, lambda i: _listed(x[lanes[i]] for x in operands))


def _consumed(context: str, r: Expected) -> Expected:
    """Each consumer gives the same answer whether or not `r` keeps excess precision."""
    format = r.format
    if context == "dot":
        return r.with_either_zero()
    if context == "sum" and format.is_float:
        twice = format.round(r.want * 2)
        open = ~r.has_one_answer | ~format.holds(twice)
        return replace(r, want=twice, open=open, also=()).with_either_zero()
    if context == "sum":
        total = aggregates.accumulator(format)
        return Expected.exactly(total, total.wrap(r.want + r.want), ~r.has_one_answer)
    if context == "select" and format is BOOL:
        return Expected.exactly(INT32, np.where(r.want, 3, 5), ~r.has_one_answer)
    if context == "select":
        # A result that rounded to zero may still be negative to the comparison.
        open = ~r.has_one_answer | ((r.want == 0) & r.rounded)
        want = np.where(r.want >= 0, r.want, np.ones_like(r.want))
        return replace(r, want=want, open=open, also=())
    return r


def _with_constants(cell: SweepCase) -> SweepInputs:
    format = FORMATS[cell.dtype]
    values = inputs.constants(format)
    plain = (values == 0) | (values == 1)
    on_the_right, on_the_left = values, values[plain]
    if cell.context == "literal":
        candidates = values if plain.all() else values[~plain]
        pick = random.Random(repr(cell)).randrange(len(candidates))
        on_the_right, on_the_left = candidates[[pick]], values[:0]
    values = np.concatenate([on_the_right, on_the_left])
    positions = np.repeat([1, 0], [len(on_the_right), len(on_the_left)])
    variable = inputs.operands(format, 1, cell.seed)[0][:1024]
    lanes = _filling_calls(np.arange(len(variable) * len(values)), cell.shape[0])
    x, which = variable[lanes // len(values)], (lanes % len(values)).astype(np.int32)
    a, b = np.where(positions[which] == 1, (x, values[which]), (values[which], x))
    stored = (column.reshape(-1, *cell.shape) for column in (format.store(x), which))
    return SweepInputs(
        list(zip(*stored, strict=True)),
        elementwise.apply(cell.op, format, a, b),
        lambda i: f"{_listed((a[i], b[i]))} (the {('first', 'second')[positions[which[i]]]} fixed)",
        tuple(zip(positions.tolist(), format.store(values), strict=True)),
    )


def _aggregate(cell: SweepCase) -> SweepInputs:
    format, rng = FORMATS[cell.dtype], np.random.default_rng(cell.seed)
    count = max(2, 48 // cell.shape[0])
    operands = [_rows(cell, format, rng) for _ in range(count)]
    answers = [aggregates.apply(cell.op, format, *call) for call in operands]
    want, open = (
        np.concatenate([getattr(answer, field).ravel() for answer in answers])
        for field in ("want", "open")
    )

    def describe(i: int) -> str:
        call, element = divmod(i, len(want) // count)
        row = operands[call][0][element * cell.shape[0] * count // len(want)]
        return f"a row of {np.array2string(np.unique(row), threshold=8)}"

    return SweepInputs(
        [tuple(format.store(x) for x in call) for call in operands],
        Expected.exactly(answers[0].format, want, open).with_either_zero(),
        describe,
    )


def _rows(cell: SweepCase, format: Format, rng: np.random.Generator) -> tuple[Array, ...]:
    rows, length = cell.shape
    if cell.op in aggregates.SUMS:
        x, y = (_summands(format, rng, (n, length)) for n in (rows, min(rows, 8)))
        return (x, y)[: aggregates.ARITY[cell.op]]
    # Each row is one value with another planted in it, so no edge value drowns the rest.
    plain = rng.choice(inputs.edges(format), (rows, 1)).repeat(length, axis=1)
    planted = plain.copy()
    planted[range(rows), rng.integers(length, size=rows)] = rng.choice(inputs.edges(format), rows)
    if format.has_nan:
        planted[0, rng.integers(length)] = np.nan
    return (planted, plain)[: aggregates.ARITY[cell.op]]


def _summands(format: Format, rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    if not format.is_float:
        return inputs.sample(format, rng, math.prod(shape)).reshape(shape)
    # Few enough non-zeros that most sums are exact in any order.
    density = 2**format.mantissa_bits / shape[1]
    return np.where(rng.random(shape) < density, rng.integers(-2, 3, shape), 0.0)


def _filling_calls(lanes: Array, per_call: int) -> Array:
    return np.resize(lanes, math.ceil(len(lanes) / per_call) * per_call)


def _listed(values: Iterable[np.generic]) -> str:
    return ", ".join(repr(value.item()) for value in values)
