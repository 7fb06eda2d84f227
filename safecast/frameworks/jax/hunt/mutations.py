"""Small variations of a rule's probe, which is where a pattern proves too narrow."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from safecast.frameworks.jax.guard.probe import as_function, signature
from safecast.frameworks.jax.hunt import arithmetic, graphs, indexing
from safecast.frameworks.jax.hunt.draw import MOST_ELEMENTS, Draw
from safecast.frameworks.jax.hunt.tracing import Feed, Tracer, trace
from safecast.frameworks.jax.run.literals import Array, numpy_dtype, repeated_to
from safecast.frameworks.jax.run.program import BlockCase, Op, Value, arguments_of, case_of
from safecast.table import TensorType

_FLOAT_KIN = (("f32", "f64", "bf16", "f16"), ("f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f4E2M1FN"))
_INTEGER_KIN = (("i8", "ui8", "i16"), ("i4", "ui4", "i2", "ui2"), ("i32", "i64", "ui32"))
_OP_KIN = (
    ("stablehlo.add", "stablehlo.subtract", "stablehlo.multiply"),
    ("stablehlo.maximum", "stablehlo.minimum"),
    ("stablehlo.abs", "stablehlo.negate", "stablehlo.sign"),
)
_BETWEEN = (
    *[arithmetic.disguise] * 4,
    arithmetic.idle_fold,
    arithmetic.unary,
    arithmetic.binary,
    arithmetic.convert,
    indexing.rearrange,
)


def mutant(seed: str, probe: Mapping[str, Any]) -> BlockCase:
    """Raises if an edit of the text has made it invalid."""
    chance, text = random.Random(f"edits {seed}"), probe["program"]
    if chance.random() < 0.35 and "stablehlo.while" not in text:  # else it might never end
        text = _with_kin(chance, text)
    if chance.random() < 0.3 and "stablehlo.fft" not in text:  # no verifier checks its length
        text = _resized(chance, text)
    types = signature(text)[0]
    if any(tensor.size > 4 * MOST_ELEMENTS for tensor in types):
        raise ValueError("too large")
    with np.errstate(all="ignore"):
        arrays = [
            repeated_to(np.array(list(map(_number, own))).astype(numpy_dtype(t.dtype)), t.shape)
            for own, t in zip(probe.get("inputs", []), types, strict=True)
        ]
    function, may_vary = as_function(text), "stablehlo.while" not in text
    reads = chance.random() < 0.4 and "dynamic_update_slice" in text
    arrays = [_varied(array) for array in arrays] if reads else arrays
    case, _ = trace(lambda feed: _in_context(Draw(seed, feed, graphs.MOVES), function, arrays))
    if reads:
        case = _with_reads(chance, case)
    for number in range(chance.choice((0, 1, 1, 2))):
        case = _with_insertion(f"{seed} {number}", case, may_vary)
    return case


def _number(given: Any) -> Any:
    return complex(given) if isinstance(given, str) else given


def _varied(array: Array) -> Array:
    """A read from the wrong place does not show where all elements are alike."""
    if array.size < 2 or (array != array.flat[0]).any():
        return array
    return (np.arange(array.size) % 7 + 1).reshape(array.shape).astype(array.dtype)


def _with_kin(chance: random.Random, text: str) -> str:
    """One type or op gives way to a like one, but no reducer loses its identity."""

    def word(name: str) -> str:
        return rf"(?<![a-wyz]){re.escape(name)}\b(?!:)"

    families: tuple[tuple[str, ...], ...] = _FLOAT_KIN
    if not re.search(r"stablehlo\.(reduce|select_and)", text):
        families += _INTEGER_KIN + _OP_KIN
    elif not re.search(r"stablehlo\.(maximum|minimum)", text):
        families += _INTEGER_KIN
    found = [(name, kin) for kin in families for name in kin if re.search(word(name), text)]
    name, kin = chance.choice(found or [("f32", ("f32",))])
    return re.sub(word(name), chance.choice(kin), text)


def _resized(chance: random.Random, text: str) -> str:
    """One length changes, wherever it stands."""
    length = int(chance.choice(re.findall(r"(?<=[<x])\d+(?=x)", text) or ["1"]))
    new = chance.choice((length + 1, length + 3, 2 * length, max(length - 1, 1), 67))
    return re.sub(rf"(?<=[<x]){length}(?=x)", str(new), text)


def _in_context(draw: Draw, function: Callable[..., Any], arrays: list[Array]) -> list[Tracer]:
    inputs = [draw.given(array, 0.1 if array.size < 1000 else 0) for array in arrays]
    kind = draw.choice(("plain", "plain", "plain", "call", "branch", "loop"))
    if kind == "plain":
        results = function(*inputs)
    elif kind == "call":
        results = jax.jit(function)(*inputs)
    else:
        zeros = [lax.full(r.shape, 0, r.dtype) for r in jax.eval_shape(function, *inputs)]
        count = draw.indices(draw.randint(1, 2), "int32")
        if kind == "branch":
            results = lax.cond(count > 0, lambda: function(*inputs), lambda: zeros)
        else:
            results = lax.fori_loop(0, count, lambda _, __: function(*inputs), zeros)
    return [*graphs.grown(draw, results[0], draw.choice((0, 0, 1, 2))), *results[1:]]


def _with_reads(chance: random.Random, case: BlockCase) -> BlockCase:
    """First reads from where each update writes: the two ops find their place alike."""

    def read(update: Op) -> Op:
        whole, _, *starts = update.operands
        halves = chance.random() < 0.7  # which devices can divide
        shape = tuple((n + 1) // 2 if halves else chance.randint(1, n) for n in whole.type.shape)
        sizes = {"slice_sizes": f"array<i64: {', '.join(map(str, shape))}>"}
        window = Value(TensorType(whole.type.dtype, shape))
        return Op("dynamic_slice", (whole, *starts), (window,), sizes)

    updates = [op for op in case.program.ops if op.name == "dynamic_update_slice"]
    reads = [read(op) for op in updates if op.results[0].type.shape]
    results = (*(op.results[0] for op in reads), *case.program.results)
    return case_of((*case.program.ops, *reads), results, arguments_of(case))


def _with_insertion(seed: str, case: BlockCase, may_vary: bool) -> BlockCase:
    """With a move between one op and one of its operands, or all its uses of that operand."""
    chance, program = random.Random(f"place {seed}"), case.program
    op = chance.choice([op for op in program.walk() if op.operands])
    position = chance.randrange(len(op.operands))
    source = op.operands[position]
    # A reduction's first value must stay its identity, and a loop must end.
    may_vary &= bool(source.type.shape)

    def between(feed: Feed) -> list[Tracer]:
        draw = Draw(seed, feed, graphs.MOVES)
        x = feed(np.zeros(source.type.shape, numpy_dtype(source.type.dtype)))
        if may_vary and chance.random() < 0.15:
            fresh = draw.fresh(source.type.dtype, source.type.shape, known=0)
            return [draw.step(fresh, [arithmetic.late_constant], keep_type=True)]
        return [draw.step(x, _BETWEEN if may_vary else [arithmetic.disguise], keep_type=True)]

    extra, params = trace(between)
    inserted = extra.program.mapped(lambda value: source if value is params.get(0) else value)
    is_shared = chance.random() < 0.5
    operands = tuple(
        inserted.results[0] if n == position or (is_shared and value is source) else value
        for n, value in enumerate(op.operands)
    )
    program = program.spliced(op, [*inserted.ops, replace(op, operands=operands)], op.results)
    return case_of(program.ops, program.results, {**arguments_of(extra), **arguments_of(case)})
