"""The stand-alone reproducer, and the report for the upstream tracker."""

from __future__ import annotations

import platform
import textwrap
from importlib import metadata
from string import Template

from safecast import host
from safecast.diagnose.cures import Cure
from safecast.diagnose.exhibit import Exhibit, as_list
from safecast.diagnose.rule_file import condition, evidence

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


def reproducer(exhibit: Exhibit) -> str:
    case, text = exhibit.fault.case, exhibit.text
    inputs = [(x.dtype.name, x.shape, as_list(x)) for x in case.inputs]
    results = [
        (*result.type, as_list(bound.value), as_list(bound.slack))
        for result, bound in zip(case.program.results, exhibit.expected, strict=True)
    ]
    return _REPRODUCER.substitute(
        symptom=exhibit.symptom,
        release=metadata.version("jaxlib"),
        flags=repr(exhibit.flags),
        options=repr(exhibit.options),
        program=repr(text) if '"""' in text or "\\" in text else f'"""\n{text}\n"""',
        inputs="".join(f"    {row!r},\n" for row in inputs),
        results="".join(f"    {row!r},\n" for row in results),
        patience=30 if exhibit.fault.failure.kind == "hang" else 600,
    )


def report(exhibit: Exhibit, cure: Cure | None, with_values: bool) -> str:
    """Without values, it holds the ops and their types only."""
    failure = exhibit.fault.failure
    sections = [f"# XLA:CPU: {exhibit.symptom.removesuffix('.')}", "## What happens"]
    if with_values:
        sections += [_code(exhibit.detail), "The program, as StableHLO:", _code(exhibit.text)]
    else:
        ops = [
            f"{op.name}({', '.join(str(v.type) for v in op.operands)}) -> {op.results[0].type}"
            for op in exhibit.fault.case.program.walk()
        ]
        sections += [
            f"A {failure.kind}, on values that are left out. The ops:",
            _code("\n".join(ops)),
        ]
    if exhibit.opinions:
        sections.append(
            "\n".join(
                f"- {judge[0].upper()}{judge[1:]}: {opinion}."
                for judge, opinion in exhibit.opinions.items()
            )
        )
    sections += ["## Workaround", _code(str(cure)) if cure else "None was found.", "## Environment"]
    sections.append(
        _code(
            "\n".join(f"{name}: {value}" for name, value in _environment(exhibit).items() if value)
        )
    )
    if with_values:
        sections += ["## Reproducer", f"````python\n{reproducer(exhibit)}````"]
    return "\n\n".join(sections) + "\n"


def _environment(exhibit: Exhibit) -> dict[str, object]:
    target = condition()
    return {
        **{name: metadata.version(name) for name in ("jax", "jaxlib", "numpy")},
        "python": platform.python_version(),
        "system": f"{target['os']} on {target['arch']} ({evidence()})",
        "CPU": host.detect().cpu_id,
        "features": " ".join(target.get("features", [])),
        "XLA_FLAGS": exhibit.flags,
        "compile options": exhibit.options,
    }


def _code(text: str) -> str:
    """Indented, so that nothing in it can end the block."""
    return textwrap.indent(text, "    ")
