"""Traces a function that asks for its inputs as it goes, and gives the case that JAX lowered."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.extend.core
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.program import Block, BlockCase, Value, case_of
from safecast.frameworks.jax.run.reader import read

Tracer = Any
Feed = Callable[[Array], Tracer]
"""Makes an array an input of the program, from within any loop, branch or gradient."""

_TARGET = "safecast_input_"


def _lower_input(context: Any, *, number: int, aval: Any) -> Any:
    tensor = ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
    return stablehlo.CustomCallOp([tensor], [], f"{_TARGET}{number}").results


_input = jax.extend.core.Primitive("safecast_input")
_input.def_abstract_eval(lambda *, number, aval: aval)
mlir.register_lowering(_input, _lower_input)


def trace(function: Callable[[Feed], Sequence[Tracer]]) -> tuple[BlockCase, dict[int, Value]]:
    """Also gives the parameters, by the number of the call of `feed` that made each."""
    arrays: list[Array] = []

    def feed(array: Array) -> Tracer:
        arrays.append(array)
        aval = jax.core.ShapedArray(array.shape, array.dtype)
        return _input.bind(number=len(arrays) - 1, aval=aval)

    bytecode = io.BytesIO()
    jax.jit(lambda: function(feed)).lower().compiler_ir().operation.write_bytecode(bytecode)
    params: dict[int, Value] = {}
    renamed: dict[Value, Value] = {}

    def without_inputs(block: Block) -> Block:
        ops = []
        for op in block.ops:
            if (target := op.word("call_target_name")).startswith(_TARGET):
                number = int(target.removeprefix(_TARGET))
                renamed[op.results[0]] = params.setdefault(number, op.results[0])
            else:
                ops.append(replace(op, line=None, regions=tuple(map(without_inputs, op.regions))))
        return replace(block, ops=tuple(ops))

    program = without_inputs(read(bytecode.getvalue(), None)).mapped(lambda v: renamed.get(v, v))
    if program.params:
        raise NotImplementedError("JAX has turned a large constant into a parameter")
    known = {param: arrays[number] for number, param in params.items()}
    return case_of(program.ops, program.results, known), params
