"""Turns a recorded MLIR module into a `Block`. Runs in the sandbox."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir

from safecast.frameworks.jax.diagnose.literals import parse_dense
from safecast.frameworks.jax.diagnose.program import Block, Op, Value
from safecast.frameworks.jax.ir.dtypes import type_of
from safecast.frameworks.jax.ir.graph import CALLEE_ATTRS, is_annotation
from safecast.frameworks.jax.ir.ops import body_ops
from safecast.guard.source import user_line

MAX_OPS = 200_000

_LIBRARY_FOLDERS = ("site-packages", "dist-packages", os.path.dirname(os.__file__))


def read(bytecode: bytes, line: str | None) -> Block:
    """Tokens and tuples are left out. `line` stands in where an op names none of the user's."""
    with mlir.make_ir_context():
        module = ir.Module.parse(bytecode)
        reader = _Reader(module)
        return reader.block(reader.functions["main"].regions[0], {}, line)


class _Reader:
    def __init__(self, module: Any) -> None:
        self.functions = {
            ir.StringAttr(op.attributes["sym_name"]).value: op.operation
            for op in module.body.operations
            if op.operation.name == "func.func"
        }
        self._lines: dict[str, str | None] = {}
        self._count = self._call_depth = 0

    def block(self, region: Any, scope: dict[Any, Value], line: str | None) -> Block:
        params = _define(region.blocks[0].arguments, scope)
        ops: list[Op] = []
        results = self._inline(region, scope, line, ops)
        return Block(_tensors(params), tuple(ops), _tensors(results))

    def _inline(
        self, region: Any, scope: dict[Any, Value], outer_line: str | None, ops: list[Op]
    ) -> list[Value]:
        *body, terminator = body_ops(region)
        for op in body:
            dialect, _, name = op.name.partition(".")
            operands = [scope[operand] for operand in op.operands]
            attrs = _attributes(op)
            line = self._line(op, outer_line)
            if name in CALLEE_ATTRS:
                callee = ir.FlatSymbolRefAttr(op.attributes[CALLEE_ATTRS[name]]).value
                inner = self.functions[callee].regions[0]
                arguments = dict(zip(inner.blocks[0].arguments, operands, strict=True))
                self._call_depth += 1
                returned = self._inline(inner, arguments, line, ops)
                self._call_depth -= 1
                scope.update(zip(op.results, returned, strict=True))
            elif is_annotation(op) and op.results[0].type == op.operands[0].type:
                scope[op.results[0]] = operands[0]
            else:
                self._count += 1
                if self._count > MAX_OPS:
                    raise OverflowError(f"more than {MAX_OPS} ops")
                regions = tuple(self.block(r, scope, line) for r in op.regions)
                literal = parse_dense(attrs.pop("value")) if name == "constant" else None
                dialect = "stablehlo" if name == "constant" else dialect
                results = _tensors(_define(op.results, scope))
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

    def _line(self, op: Any, outer_line: str | None) -> str | None:
        location = str(op.location)
        if location not in self._lines:
            frames = re.findall(r'"([^"]+)":(\d+):\d+', location)
            self._lines[location] = user_line((f, int(n)) for f, n in frames if _is_users(f))
        return self._lines[location] or outer_line


@functools.cache
def _is_users(file: str) -> bool:
    """Not a library's, nor the "-" of a module that was parsed from text."""
    return os.path.exists(file) and not any(folder in file for folder in _LIBRARY_FOLDERS)


def _attributes(op: Any) -> dict[str, str]:
    """Those with a dialect's prefix are annotations, which may hold the user's names."""
    if op.name.endswith(".constant") and type_of(op.result).dtype.startswith("complex"):
        # Fetching such an attribute aborts some releases of MLIR's bindings.
        text = op.get_asm(print_generic_op_form=True, use_local_scope=True)
        return {"value": re.findall(r"dense<.*?> : tensor<.*?>>", text)[0]}
    named = (op.attributes[index] for index in range(len(op.attributes)))
    return {n.name: str(n.attr) for n in named if "." not in n.name or "backend_config" in n.name}


def _define(values: Iterable[Any], scope: dict[Any, Value]) -> list[Value]:
    defined = {value: Value(type_of(value)) for value in values}
    scope.update(defined)
    return list(defined.values())


def _tensors(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if value.type.dtype)
