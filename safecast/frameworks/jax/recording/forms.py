"""A `Block` as JSON, which any release reads, and without MLIR's parser.

A value is its number in the order of definition. A block is [parameters' types, ops, results].
An op is [dialect, name, operands, results' types, attributes in MLIR's words, regions, literal].
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.program import Block, Op, Value
from safecast.table import TensorType


def written(program: Block, literal_of: Callable[[Array], Any]) -> tuple[Any, list[str | None]]:
    """With the lines of its ops, in the order of their definition."""
    numbers, lines = dict[Value, int](), list[str | None]()

    def define(values: tuple[Value, ...]) -> list[Any]:
        for value in values:
            numbers[value] = len(numbers)
        return [[x.type.dtype, list(x.type.shape)] for x in values]

    def block(own: Block) -> list[Any]:
        return [define(own.params), list(map(op, own.ops)), [numbers[x] for x in own.results]]

    def op(own: Op) -> list[Any]:
        lines.append(own.line)
        operands, regions = [numbers[x] for x in own.operands], list(map(block, own.regions))
        literal = None if own.literal is None else literal_of(own.literal)
        return [
            own.dialect,
            own.name,
            operands,
            define(own.results),
            dict(own.attrs),
            regions,
            literal,
        ]

    return block(program), lines


def read(
    form: Any, lines: Iterator[str | None], array_of: Callable[[Any, TensorType], Array]
) -> Block:
    values: list[Value] = []

    def define(types: Any) -> tuple[Value, ...]:
        values.extend(new := [Value(TensorType(str(d), tuple(map(int, s)))) for d, s in types])
        return tuple(new)

    def block(params: Any, ops: Any, results: Any) -> Block:
        return Block(define(params), tuple(op(*x) for x in ops), tuple(values[n] for n in results))

    def op(
        dialect: str, name: str, operands: Any, types: Any, attrs: Any, regions: Any, literal: Any
    ) -> Op:
        line, used = next(lines, None), tuple(values[n] for n in operands)
        inner, results = tuple(block(*x) for x in regions), define(types)
        array = None if literal is None else array_of(literal, results[0].type)
        return Op(name, used, results, dict(attrs), inner, dialect, line, array)

    return block(*form)
