"""How a user of `jax.numpy` would write an op. The caller checks that it means the same."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from safecast.frameworks.jax.ir.dtypes import is_float
from safecast.frameworks.jax.run.program import Op, Value

_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "or": "|", "xor": "^",
    "EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">=",
}  # fmt: skip
_FUNCTIONS = {
    "cosine": "cos", "exponential": "exp", "exponential_minus_one": "expm1",
    "log_plus_one": "log1p", "negate": "negative", "sine": "sin",
    **{n: n for n in ("abs", "ceil", "floor", "log", "maximum", "minimum", "sqrt", "tanh")},
}  # fmt: skip
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "prod"}


def written(op: Op, args: Sequence[str], producers: Mapping[Value, Op]) -> str | None:
    """None if it has no such form. `args` are the sources of its operands."""
    dtype, shape = op.results[0].type
    name = op.word("comparison_direction") or op.name
    if name in _OPERATORS and (name != "divide" or is_float(dtype)):
        return f" {_OPERATORS[name]} ".join(map(_atom, args))
    if name in _FUNCTIONS:
        return f"jnp.{_FUNCTIONS[name]}({', '.join(args)})"
    if name == "convert":
        return f'{_atom(args[0])}.astype("{dtype}")'
    if name == "reshape" or (name == "broadcast_in_dim" and _only_adds_axes(op)):
        return f"{_atom(args[0])}.reshape({shape})"
    if name == "slice" and shape:
        bounds = zip(*map(op.integers, ("start_indices", "limit_indices", "strides")), strict=True)
        spans = (f"{start}:{end}" + f":{step}" * (step > 1) for start, end, step in bounds)
        return f"{_atom(args[0])}[{', '.join(spans)}]"
    if name == "concatenate":
        return f"jnp.concatenate([{', '.join(args)}], {op.integers('dimension')[0]})"
    if name == "reduce" and len(args) == 2 and len(body := op.regions[0].ops) == 1:
        start = producers.get(op.operands[1])
        if start and start.name == "constant" and body[0].name in _REDUCTIONS:
            return f"jnp.{_REDUCTIONS[body[0].name]}({args[0]}, {tuple(op.integers('dimensions'))})"
    return None


def _only_adds_axes(op: Op) -> bool:
    kept = op.integers("broadcast_dimensions")
    return op.results[0].type.size == op.operands[0].type.size and kept == sorted(kept)


def _atom(source: str) -> str:
    is_infix = isinstance(ast.parse(source, mode="eval").body, ast.BinOp | ast.Compare)
    return f"({source})" if is_infix else source
