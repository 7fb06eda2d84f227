"""A shrunken program as a stand-alone script, and in the words of a report."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np

from safecast._errors import Inconclusive
from safecast.diagnose.backend import Description
from safecast.diagnose.run_reproducer import run_script
from safecast.diagnose.shrink import FEW_OPS
from safecast.frameworks.jax.diagnose.python_writer import (
    STYLES,
    FunctionWriter,
    array_source,
    numbers_source,
    split_source,
)
from safecast.frameworks.jax.ir.dtypes import mlir_text
from safecast.frameworks.jax.run.judge import Bounded, rejected
from safecast.frameworks.jax.run.literals import Array, type_of_array
from safecast.frameworks.jax.run.program import Block, BlockCase
from safecast.frameworks.jax.run.sharding import AXIS_NAMES
from safecast.frameworks.jax.run.worker import DEVICE_FLAG, Worker, compare
from safecast.judge import Verdict

_IMPORTS = {
    "jnp.": "import jax.numpy as jnp",
    "np.": "import numpy as np",
    "lax.": "from jax import lax",
}
_WIDE = {"int64", "uint64", "float64", "complex128"}
_MOST_SHOWN, _HANG_SECONDS = 8, 30
_PASTED = """\
import jax.extend.core
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

PROGRAM = {program}

def lower(context, *operands):  # no lax call gives just these ops
    module = ir.Module.parse(PROGRAM.replace("@main", "private @faulty"))
    for op in module.body.operations:
        op.operation.clone(ir.InsertionPoint(context.module_context.module.body))
    return func.CallOp(ir.SymbolTable(module.operation)["faulty"].type.results, "faulty", list(operands)).results

program = jax.extend.core.Primitive("program")
program.multiple_results = True
program.def_abstract_eval(lambda *_: [jax.core.ShapedArray(s, np.dtype(t)) for t, s in {types}])
mlir.register_lowering(program, lower)
f = lambda *xs: program.bind(*xs){unpack}"""  # noqa: E501

Function = tuple[list[str], list[str]]
"""The lines that define `f`, and the names of its arguments."""


def describe(worker: Worker, case: BlockCase, failure: Verdict, symptom: str) -> Description:
    text = worker.call("pretty", case.program.text())
    # Paths are the user's own.
    kept = (f for f in worker.flags.split() if os.sep not in f and "dump" not in f)
    flags = " ".join(flag for flag in kept if not flag.startswith(DEVICE_FLAG))
    options = {n: v for n, v in worker.options if os.sep not in str(v) and "dump" not in n}
    check = _check(worker, case) if failure.kind == "wrong result" else None

    def script(function: Function, own_flags: str) -> str:
        lines = _script(case, function, failure, check, own_flags, options, worker.device)
        return "\n".join([f'"""{symptom}"""', *lines, ""])

    clean = {"XLA_FLAGS": ""}
    plain = (script(f, own) for f in _in_python(worker, case) for own in dict.fromkeys(("", flags)))
    failing = (s for s in plain if run_script(worker.session, s, clean).shows(failure))
    reproducer = next(failing, None) or script(_pasted(case.program, text), flags)
    types = (
        f"{op.name}({', '.join(mlir_text(v.type) for v in op.operands)})"
        f" -> {mlir_text(op.results[0].type)}"
        for op in case.program.walk()
    )
    environment = {
        **{name: metadata.version(name) for name in ("jax", "jaxlib", "numpy")},
        "devices": f"{math.prod(case.program.mesh)} cpu",
        "XLA_FLAGS": flags,
        "compile options": options,
    }
    return Description(text, reproducer, environment, "\n".join(types), variables=clean)


def _in_python(worker: Worker, case: BlockCase) -> Iterator[Function]:
    """Only functions that, lowered again, the judge finds to mean the same."""
    if case.program.op_count() > FEW_OPS or worker.session.stopped_by:
        return
    seen = []
    for style in STYLES:
        with contextlib.suppress(NotImplementedError, Inconclusive):
            if (function := FunctionWriter(style).function(case.program)) not in seen:
                seen.append(function)
                lines, _ = FunctionWriter(style).function(case.program.on_one_device())
                types = list(map(type_of_array, case.inputs))
                again = worker.call("read_source", "\n".join([*_imports(lines), *lines]), types)
                if [v.type for v in again.results] == [v.type for v in case.program.results]:
                    values = worker.judge(replace(case, program=again)).stored(again)
                    if not compare(worker.judge(case).expected, values).is_wrong:
                        yield function


def _imports(lines: Sequence[str]) -> list[str]:
    used = {"np.", *re.findall(r"\b(?:jnp|lax)\.", "\n".join(lines))}
    return ["import jax", *(line for name, line in _IMPORTS.items() if name in used)]


def _pasted(program: Block, text: str) -> Function:
    lines = _PASTED.format(
        program=repr(text) if '"""' in text or "\\" in text else f'"""\n{text}\n"""',
        types=[tuple(value.type) for value in program.results],
        unpack="[0]" * (len(program.results) == 1),
    )
    return [lines], [f"x{n}" for n in range(len(program.params))]


def _check(worker: Worker, case: BlockCase) -> tuple[str, str, str] | None:
    """What to take of `f`'s value, what that should be, and the comparison."""
    trial = worker.trial(case)
    if not (trial.verdict.is_wrong and trial.outputs):
        return None
    position = trial.verdict.wrong_results[0]
    bound, got = trial.expected[position], trial.outputs[position]
    result = f"{{}}[{position}]" if len(trial.outputs) > 1 else "{}"
    if got.shape != bound.value.shape:
        return f"np.asarray({result}).shape", str(bound.value.shape), "got == want"
    wide = {"c": "complex", "f": "float", "b": "bool"}.get(bound.value.dtype.kind, "object")
    taken = f"np.asarray({result}).astype({wide})"
    places = rejected(bound, got)
    slack, shown = float(bound.slack.max()), got
    if got.size > _MOST_SHOWN or not Bounded(bound.value, np.asarray(slack)).rejects(got).any():
        index = tuple(map(int, np.unravel_index(places[0], got.shape)))
        bound, shown = bound.moved(lambda a: a[index]), got[index]
        taken, slack = f"{taken}[{', '.join(map(str, index)) or '()'}]", float(bound.slack)
    if wide in ("bool", "object"):
        return taken, str(bound.value.tolist()), "np.array_equal(got, want)"
    # Rounded up to two digits, unless that would let the wrong value pass.
    short = float(f"{min(slack * 1.05, 1e300):.2g}")
    is_hidden = np.allclose(np.asarray(shown).astype(wide), bound.value, 0, short, equal_nan=True)
    comparison = (
        f"np.allclose(got, want, rtol=0, atol={slack if is_hidden else short}, equal_nan=True)"
    )
    return taken, _floats(bound.value), comparison


def _floats(values: Array) -> str:
    if values.ndim:
        return f"[{', '.join(map(_floats, values))}]"
    return numbers_source(str(complex(values)) if values.dtype.kind == "c" else float(values))


def _script(
    case: BlockCase,
    function: Function,
    failure: Verdict,
    check: Sequence[str] | None,
    flags: str,
    options: Mapping[str, Any],
    device: str,
) -> Iterator[str]:
    (definition, names), program = function, case.program
    if flags:
        yield "import os"
        yield f'os.environ["XLA_FLAGS"] = {flags + " "!r} + os.environ.get("XLA_FLAGS", "")'
    if failure.kind == "hang":
        yield f"import faulthandler; faulthandler.dump_traceback_later({_HANG_SECONDS}, exit=True)"
    yield from (*_imports(definition), "", f'jax.config.update("jax_platforms", "{device}")')
    values = (*program.params, *(value for op in program.walk(True) for value in op.results))
    if any(value.type.dtype in _WIDE for value in values):
        yield 'jax.config.update("jax_enable_x64", True)'
    arguments, placing = ", ".join(names), ""
    if mesh := program.mesh:
        axes = list(AXIS_NAMES[: len(mesh)])
        yield f'jax.config.update("jax_num_cpu_devices", {math.prod(mesh)})'
        yield f"mesh = jax.sharding.Mesh(np.reshape(jax.devices(), {mesh}), {axes})"
        yield "on = lambda *axes: jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))"
        splits = (p.split and p.split.fitted(p.type.shape) for p in program.params)
        placing = f", in_shardings=[{', '.join(map(split_source, splits))}]"
    yield from ("", *definition, "")
    if names:
        inputs = list(map(array_source, case.inputs))
        together = f"{arguments} = {', '.join(inputs)}"
        yield from [together] if len(together) <= 100 else map("{} = {}".format, names, inputs)
    compiled = f"jax.jit(f{placing})" + f".lower({arguments}).compile({options})" * bool(options)
    if check:
        taken, want, comparison = check
        yield f"got, want = {taken.format(f'{compiled}({arguments})')}, {want}"
        yield f'assert {comparison}, f"wrong: got {{got}} where {{want}} is right"'
    else:
        yield f"jax.block_until_ready({compiled}({arguments}))"
    yield 'print("right")'
