"""Turns a recorded MLIR module into a `Block`. Runs in the sandbox."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.dtypes import type_of
from safecast.frameworks.jax.ir.graph import CALLEE_ATTRS, is_annotation
from safecast.frameworks.jax.ir.ops import attribute, body_ops, frames_of
from safecast.frameworks.jax.run.literals import Array, parse_dense, type_of_array
from safecast.frameworks.jax.run.program import CONSTRAINT, Block, Op, Value, constraint
from safecast.frameworks.jax.run.sharding import Split, parse_mesh, parse_splits
from safecast.guard.user_line import user_line

MAX_OPS = 200_000

_LIBRARY_FOLDERS = ("site-packages", "dist-packages", os.path.dirname(os.__file__))


def read(bytecode: bytes, line: str | None, has_lines: bool = True) -> Block:
    """Tokens and tuples are left out. `line` stands in where an op names none of the user's."""
    with mlir.make_ir_context():
        module = ir.Module.parse(bytecode)
        return _Reader(module, has_lines).main(line)


class _Reader:
    def __init__(self, module: ir.Module, has_lines: bool) -> None:
        self._has_lines = has_lines
        self.functions = {
            ir.StringAttr(op.attributes["sym_name"]).value: op.operation
            for op in module.body.operations
            if op.operation.name == "func.func"
        }
        self._lines: dict[str, str | None] = {}
        self._count = self._call_depth = 0
        self._meshes = {
            ir.StringAttr(op.attributes["sym_name"]).value: parse_mesh(str(op.attributes["mesh"]))
            for op in module.body.operations
            if op.operation.name == "sdy.mesh"
        }
        self._mesh: tuple[int, ...] | None = None

    def main(self, line: str | None) -> Block:
        """The shardings that its results are given become constraints."""
        function, ops = self.functions["main"], list[Op]()
        arguments = function.regions[0].blocks[0].arguments
        splits = zip(arguments, self._splits_of(function, "arg_attrs"), strict=False)
        scope = {argument: Value(type_of(argument), split) for argument, split in splits}
        params = _tensors([scope[argument] for argument in arguments])
        results = self._inline(function.regions[0], scope, line, ops)
        wanted = zip(enumerate(results), self._splits_of(function, "res_attrs"), strict=False)
        for (position, result), split in wanted:
            if split and result.type.dtype:
                ops.append(constraint(result, split, None))
                results[position] = ops[-1].results[0]
        return Block(params, tuple(ops), _tensors(results))

    def _splits_of(self, function: Any, name: str) -> Iterator[Split | None]:
        given = attribute(function, name) if self._meshes else None
        yield from (self._split(str(own)) for own in (ir.ArrayAttr(given) if given else ()))
        yield from itertools.repeat(None)

    def _split(self, text: str) -> Split | None:
        """None too if it is on another mesh than the first, as a `Block` has only one."""
        split = next(iter(parse_splits(text, self._meshes)), None)
        self._mesh = self._mesh or (split.mesh if split else None)
        return split if split and split.mesh == self._mesh else None

    def block(
        self, region: ir.Region, scope: dict[Any, Value], line: str | None, carried: Sequence[Value]
    ) -> Block:
        params = _define(region.blocks[0].arguments, scope, carried)
        ops: list[Op] = []
        results = self._inline(region, scope, line, ops)
        return Block(_tensors(params), tuple(ops), _tensors(results))

    def _inline(
        self, region: ir.Region, scope: dict[Any, Value], outer_line: str | None, ops: list[Op]
    ) -> list[Value]:
        *body, terminator = body_ops(region)
        for op in body:
            dialect, _, name = op.name.partition(".")
            operands = [scope[operand] for operand in op.operands]
            attrs = _attributes(op)
            line = self._line(op, outer_line) if self._has_lines else None
            if name in CALLEE_ATTRS:
                callee = ir.FlatSymbolRefAttr(op.attributes[CALLEE_ATTRS[name]]).value
                inner = self.functions[callee].regions[0]
                arguments = dict(zip(inner.blocks[0].arguments, operands, strict=True))
                self._call_depth += 1
                returned = self._inline(inner, arguments, line, ops)
                self._call_depth -= 1
                scope.update(zip(op.results, returned, strict=True))
            elif is_annotation(op) and op.results[0].type == op.operands[0].type:
                split = self._split(attrs["sharding"]) if name == CONSTRAINT else None
                if split and operands[0].type.dtype:
                    ops.append(constraint(operands[0], split, line))
                    operands = list(ops[-1].results)
                scope[op.results[0]] = operands[0]
            else:
                self._count += 1
                if self._count > MAX_OPS:
                    raise OverflowError(f"more than {MAX_OPS} ops")
                carried = operands if name == "while" else []
                regions = tuple(self.block(r, scope, line, carried) for r in op.regions)
                literal = _literal(op) if name == "constant" else None
                dialect = "stablehlo" if name == "constant" else dialect
                results = _tensors(_define(op.results, scope, operands))
                if results:  # not a print or the like
                    ops.append(
                        Op(
                            name,
                            _tensors(operands),
                            results,
                            attrs,
                            regions,
                            dialect,
                            line,
                            literal,
                            is_inlined=self._call_depth > 0,
                        )
                    )
        return [scope[operand] for operand in terminator.operands]

    def _line(self, op: ir.Operation, outer_line: str | None) -> str | None:
        location = str(op.location)
        if location not in self._lines:
            self._lines[location] = user_line(x for x in frames_of(op) if _is_users(x[0]))
        return self._lines[location] or outer_line


@functools.cache
def _is_users(file: str) -> bool:
    """Not a library's, nor the "-" of a module that was parsed from text."""
    return os.path.exists(file) and not any(folder in file for folder in _LIBRARY_FOLDERS)


def _attributes(op: ir.Operation) -> dict[str, str]:
    """Those with a dialect's prefix are annotations, which may hold the user's names."""
    if op.name.endswith(".constant"):
        return {}
    named = (op.attributes[index] for index in range(len(op.attributes)))
    return {n.name: str(n.attr) for n in named if "." not in n.name or "backend_config" in n.name}


def _literal(op: ir.Operation) -> Array:
    tensor = type_of(op.result)
    if tensor.dtype.startswith("complex"):
        # Fetching such an attribute aborts some releases of MLIR's bindings.
        text = op.get_asm(print_generic_op_form=True, use_local_scope=True)
        return parse_dense(re.findall(r"dense<.*?> : tensor<.*?>>", text)[0])
    value = op.attributes["value"]
    if tensor.size >= 2**16 and not ir.DenseElementsAttr(value).is_splat:
        with contextlib.suppress(TypeError, ValueError, BufferError):  # a dtype without a buffer
            array = np.array(memoryview(ir.DenseElementsAttr(value)))
            if type_of_array(array) == tensor:
                return array
    return parse_dense(str(value))


def _define(
    values: Iterable[Any], scope: dict[Any, Value], sources: Sequence[Value]
) -> list[Value]:
    """Each is split as the source in its place is, or else as the first that is split at all."""
    defined = {}
    for position, value in enumerate(values):
        tensor, split = type_of(value), None
        for source in (*sources[position : position + 1], *sources):
            if source.split and not (split and any(split.axes)):
                split = source.split.inherited(source.type.shape, tensor.shape)
        defined[value] = Value(tensor, split)
    scope.update(defined)
    return list(defined.values())


def _tensors(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if value.type.dtype)
