"""A case as the probe of a rule."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from safecast.frameworks.jax.run.literals import as_list
from safecast.frameworks.jax.run.program import Block, BlockCase, Value, constraint
from safecast.frameworks.jax.run.worker import Worker
from safecast.sandbox import CallFailed


def fits(worker: Worker, program: Block) -> bool:
    return bool(math.prod(program.mesh) <= worker.call("most_probe_devices"))


def unfinished(worker: Worker, case: BlockCase) -> dict[str, Any]:
    program = _with_constraints(case.program) if len(case.program.mesh) > 1 else case.program
    text = worker.call("pretty", program.text())
    return {"program": text, "inputs": list(map(as_list, case.inputs)), "expect": []}


def finished(cured: Worker, case: BlockCase, probe: Mapping[str, Any]) -> dict[str, Any]:
    """`cured` compiles the case right."""
    program, probe = case.program, {**probe, "expect": list(map(as_list, cured.run(case)))}
    if not program.mesh:
        return probe
    inputs = list(map(_split_axis, program.params))
    results = cured.with_program("split_results", program)
    if len(program.mesh) > 1:
        inputs, results = [-1] * len(inputs), [-1] * len(results)
    # A probe has to say how its results are split, and the program left that to the compiler.
    devices = math.prod(program.mesh)
    chosen, whole = (
        {"devices": devices, "split": [*inputs, *own], **probe}
        for own in (results, [-1] * len(results))
    )
    with contextlib.suppress(CallFailed):  # dying is one way to show the fault
        if not cured.call("shows_fault", chosen, devices=devices):
            return whole
    return chosen


def _split_axis(value: Value) -> int:
    axes = value.split.fitted(value.type.shape).axes if value.split else ()
    return next((dimension for dimension, own in enumerate(axes) if own), -1)


def _with_constraints(program: Block) -> Block:
    """A probe's own mesh has one axis, so a program with more has to split its inputs itself."""
    ops = {p: constraint(p, p.split.fitted(p.type.shape), None) for p in program.params if p.split}
    inner = program.mapped(lambda value: ops[value].results[0] if value in ops else value)
    return replace(inner, params=program.params, ops=(*ops.values(), *inner.ops))
