"""All that touches the real compiler. Runs in a sandbox, since any of it may abort or hang."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safecast._errors import SafecastError
from safecast.frameworks.jax.diagnose.literals import Array, format_dense, parse_dense
from safecast.frameworks.jax.diagnose.reader import read
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import body_ops
from safecast.frameworks.jax.probe import as_function, signature
from safecast.guard.settings import Settings
from safecast.probing import guard_with
from safecast.table import Rule
from safecast.table.match import Matcher

__all__ = [
    "accepts",
    "build",
    "execute",
    "interpret",
    "matching",
    "passes_that_act",
    "pretty",
    "read",
]

Options = tuple[tuple[str, Any], ...]

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_platforms", "cpu")


_guard_with = functools.lru_cache(maxsize=1)(guard_with)


@functools.lru_cache(maxsize=16)
def _compiled(text: str, settings: Settings, options: Options) -> Any:
    _guard_with(settings)
    shapes = [jax.ShapeDtypeStruct(t.shape, jax.numpy.dtype(t.dtype)) for t in signature(text)[0]]
    if "lapack_" in text:  # JAX loads LAPACK when it lowers a call of its own
        jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(2))
    return jax.jit(as_function(text)).lower(*shapes).compile(dict(options) or None)


def build(text: str, settings: Settings, options: Options) -> None:
    """Raises SafecastError if the text is no valid program."""
    _compiled(text, settings, options)


def execute(
    text: str, settings: Settings, options: Options, inputs: Sequence[Array]
) -> list[Array]:
    return [np.array(result) for result in _compiled(text, settings, options)(*inputs)]


def accepts(option: tuple[str, Any]) -> bool:
    try:
        jax.jit(lambda x: -x).lower(1.0).compile(dict([option]))
    except Exception:
        return False
    return True


def interpret(text: str, inputs: Sequence[Array]) -> list[Array]:
    """By the StableHLO reference interpreter."""
    with mlir.make_ir_context():
        arguments = [ir.Attribute.parse(format_dense(array)) for array in inputs]
        results = stablehlo.eval_module(ir.Module.parse(text), arguments)
        return [parse_dense(str(result)) for result in results]


def pretty(text: str) -> str:
    """Raises SafecastError if the text is no valid program."""
    with mlir.make_ir_context():
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            raise SafecastError(str(error)) from None
        return "\n".join(str(op).strip() for op in body_ops(module.operation.regions[0]))


def matching(text: str, rules: Sequence[Rule]) -> list[str]:
    with mlir.make_ir_context():
        found = Matcher(rules).find(Graph(ir.Module.parse(text)))
        return list(dict.fromkeys(rule.id for _, rule in found))


def passes_that_act(text: str, settings: Settings, options: Options, folder: str) -> None:
    """Leaves a file in `folder` for each pass that changes the program, even if one then aborts."""
    _compiled(text, settings, (*options, ("xla_dump_to", folder), ("xla_dump_hlo_pass_re", ".+")))
