"""A shrunken program as a stand-alone script, and in the words of a report."""

from __future__ import annotations

import os
from importlib import metadata
from string import Template

from safecast.diagnose.model import Description, Failure
from safecast.frameworks.jax.diagnose.bench import Bench
from safecast.frameworks.jax.diagnose.literals import as_list
from safecast.frameworks.jax.diagnose.program import BlockCase
from safecast.frameworks.jax.ir.dtypes import mlir_text

_REPRODUCER = Template('''\
"""$symptom

Seen on jaxlib $release. Needs only jax and numpy. Exits with 0 if the compiler is right.
"""

import faulthandler
import os
from math import inf, nan  # noqa: F401

os.environ.setdefault("XLA_FLAGS", $flags)

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

PROGRAM = $program
OPTIONS = $options
# Each list is repeated until it fills its tensor.
INPUTS = [  # dtype, shape, values
$inputs]
RESULTS = [  # dtype, shape, the right values, how far rounding may move them
$results]


def lower(context, *operands):
    module = ir.Module.parse(PROGRAM.replace("@main", "private @faulty"))
    for function in module.body.operations:
        function.operation.clone(ir.InsertionPoint(context.module_context.module.body))
    results = module.body.operations[0].type.results
    return func.CallOp(results, "faulty", list(operands)).results


jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
program = jax.extend.core.Primitive("program")
program.multiple_results = True
program.def_abstract_eval(lambda *_: [jax.core.ShapedArray(r[1], jnp.dtype(r[0])) for r in RESULTS])
mlir.register_lowering(program, lower)

inputs = [np.resize(np.array(values, jnp.dtype(dtype)), shape) for dtype, shape, values in INPUTS]
faulthandler.dump_traceback_later($patience, exit=True)
compiled = jax.jit(lambda *xs: program.bind(*xs)).lower(*inputs).compile(OPTIONS or None)
for got, (dtype, shape, values, allowed) in zip(compiled(*inputs), RESULTS):
    wide = complex if "complex" in dtype else float if "float" in dtype else jnp.dtype(dtype)
    got, want = np.asarray(got).astype(wide), np.resize(np.array(values, wide), shape)
    allowed = np.resize(allowed, shape)
    right = (got == want) | ((got != got) & (want != want)) | (allowed == inf)
    if wide in (complex, float):
        with np.errstate(invalid="ignore"):
            right |= abs(got - want) <= allowed
    if not right.all():
        raise SystemExit(f"wrong: got {got[~right][:8]} where {want[~right][:8]} is right")
print("right")
''')


def describe(bench: Bench, case: BlockCase, failure: Failure, symptom: str) -> Description:
    text = bench.call("pretty", case.program.text())
    # Paths are the user's own.
    flags = " ".join(f for f in bench.flags.split() if os.sep not in f and "dump" not in f)
    options = {n: v for n, v in bench.options if os.sep not in str(v) and "dump" not in n}
    inputs = [(x.dtype.name, x.shape, as_list(x)) for x in case.inputs]
    results = [
        (*result.type, as_list(bound.value), as_list(bound.slack))
        for result, bound in zip(case.program.results, bench.judge(case).expected, strict=True)
    ]
    script = _REPRODUCER.substitute(
        symptom=symptom,
        release=metadata.version("jaxlib"),
        flags=repr(flags),
        options=repr(options),
        program=repr(text) if '"""' in text or "\\" in text else f'"""\n{text}\n"""',
        inputs="".join(f"    {row!r},\n" for row in inputs),
        results="".join(f"    {row!r},\n" for row in results),
        patience=30 if failure.kind == "hang" else 600,
    )
    types = (
        f"{op.name}({', '.join(mlir_text(v.type) for v in op.operands)})"
        f" -> {mlir_text(op.results[0].type)}"
        for op in case.program.walk()
    )
    versions = {name: metadata.version(name) for name in ("jax", "jaxlib", "numpy")}
    environment = {**versions, "XLA_FLAGS": flags, "compile options": options}
    return Description(text, script, environment, "\n".join(types))
