"""Judges a recorded call in NumPy: at first plainly, and where that differs, with bounds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from safecast._errors import Inconclusive
from safecast.compare.distance import of_arrays
from safecast.compare.referee import Finding, RecordedCall
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import all_ops, body_ops
from safecast.frameworks.jax.recording import forms
from safecast.frameworks.jax.run import comparison
from safecast.frameworks.jax.run.judge import Evaluator, PlainEvaluator, exact_quotients, narrowed
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.lowered import main_of
from safecast.frameworks.jax.run.plain_run import PlainRun
from safecast.frameworks.jax.run.program import Block, Op
from safecast.frameworks.jax.run.roundings import Rounding
from safecast.frameworks.jax.run.worker import compare
from safecast.frameworks.jax.vocabulary import RESHAPING
from safecast.judge import RIGHT, Case, Verdict
from safecast.record.format import OUTSIDE, Program, Value, dtype_of
from safecast.record.reader import Recording
from safecast.table import Rule, TensorType
from safecast.table.match import Matcher

_SECONDS = 40.0


def judge(call: RecordedCall) -> Finding:
    whole = _block(call.program, call.recording)
    positions = [n for n, x in enumerate(call.outputs) if x is not None]
    program = replace(whole, results=tuple(whole.results[n] for n in positions)).pruned()
    outputs, inputs = [call.outputs[n] for n in positions], [x for _, x in call.inputs]
    roundings = [Rounding(*call.program.form["roundings"][n]) for n in positions]
    plain = PlainRun(functools.partial(_plainly, program), inputs, lambda: roundings, True)
    verdict = plain.judge(outputs)
    distances = [of_arrays(*pair).relative for pair in zip(outputs, plain.outputs, strict=True)]
    if verdict is not None:
        settled = [x for n, x in enumerate(distances) if n not in plain.open]
        return Finding(RIGHT, max(settled or distances))
    disputed = replace(program, results=tuple(program.results[n] for n in plain.open)).pruned()
    verdict = _by_bounds(Case(disputed, tuple(inputs)), [outputs[n] for n in plain.open])
    if not verdict.is_wrong:
        if (lost := plain.lost_number(outputs)) is None:
            gross = (comparison.is_gross(outputs[n], plain.outputs[n]) for n in plain.open)
            is_open = Verdict("unchecked", "NumPy differs, but within the bounds on rounding")
            return Finding(is_open if any(gross) else RIGHT, max(distances))
        verdict, worst = lost, lost.wrong_results[0]
    else:
        worst = plain.open[verdict.wrong_results[0]]
    op = _source(program, worst)
    marks = tuple(
        x._replace(output=x.output._replace(number=positions[worst]))
        for x in verdict.mismatches[:1]
    )
    found = Finding(replace(verdict, mismatches=marks), distances[worst])
    return replace(found, op=op.name, line=op.line) if op else found


def explain(
    call: RecordedCall, found: Finding, rules: Sequence[Rule]
) -> tuple[str, Finding] | None:
    """The last match on the way to that output."""
    program = _block(call.program, call.recording)
    wrong = program.results[found.verdict.wrong_results[0]]
    needed = set(replace(program, results=(wrong,)).pruned().ops)
    with mlir.make_ir_context():
        module = ir.Module.parse(program.text())
        parsed = body_ops(main_of(module).regions[0])[:-1]
        owners = {
            inner: op for own, op in zip(parsed, program.ops, strict=True) for inner in all_ops(own)
        }
        matches = [
            (owners[x], rule) for x, rule in Matcher(rules).find(Graph(module)) if x in owners
        ]
    for op, rule in reversed(matches):
        if op in needed:
            return rule.id, replace(found, op=op.name, line=op.line or found.line)
    return None


def _plainly(program: Block, inputs: Sequence[Array]) -> list[Array]:
    evaluator = PlainEvaluator(_refuse, _SECONDS, lambda _: None)
    results = evaluator.results_of(Case(program, tuple(inputs)))
    if evaluator.unjudged:
        raise Inconclusive(next(iter(evaluator.unjudged.values())))
    return results


def _by_bounds(case: Case[Block], outputs: list[Array]) -> Verdict:
    def evaluate(rounding: Any) -> Any:
        return Evaluator(_refuse, _SECONDS, _SECONDS, rounding).run(case)

    expected = evaluate(exact_quotients)
    verdict = compare(expected, outputs)
    return verdict if verdict.is_wrong else compare(narrowed(expected, outputs, evaluate), outputs)


def _refuse(op: Op, _: object) -> None:
    raise Inconclusive(f"the judge lacks {op.label}")


def _source(program: Block, position: int) -> Op | None:
    producers = program.producers()
    op = producers.get(program.results[position])
    while op and op.name in RESHAPING and op.operands[0] in producers:
        op = producers[op.operands[0]]
    return op


@functools.lru_cache(maxsize=64)
def _block(program: Program, recording: Recording) -> Block:
    def array_of(literal: Any, tensor: TensorType) -> Any:
        if isinstance(literal, dict):
            return recording.array(Value(literal["digest"], *tensor, (), OUTSIDE, ""))
        flat = np.frombuffer(bytes.fromhex(literal), dtype_of(tensor.dtype))
        return (
            np.broadcast_to(flat[0], tensor.shape) if flat.size == 1 else flat.reshape(tensor.shape)
        )

    if program.form is None:
        raise Inconclusive("its program could not be written down")
    return forms.read(program.form["block"], iter(program.lines), array_of)
