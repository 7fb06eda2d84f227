"""Checks a program's calls of LAPACK, which its plain run shares.

NumPy evaluates what leads to each call, and XLA then makes that call alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jax.interpreters import mlir
from jaxlib.mlir import ir

from safecast._errors import Inconclusive
from safecast.frameworks.jax import private
from safecast.frameworks.jax.run import reader
from safecast.frameworks.jax.run.comparison import Arrays
from safecast.frameworks.jax.run.judge import PlainEvaluator, TooSlow, is_known
from safecast.frameworks.jax.run.judge.lapack import routine_of
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.lowered import Lowered, bytecode_of
from safecast.frameworks.jax.run.program import Block, Op, lone
from safecast.frameworks.jax.run.variants import BY_NAME, Variant
from safecast.judge import OUTCOMES, Case, Verdict
from safecast.self_check.limits import Limits


class LapackRun(NamedTuple):
    verdicts: dict[str, Verdict]
    """The worst of each routine. One in a branch that is not taken has none."""
    outputs: list[Array] | None = None
    """The program's, if NumPy got to its end."""

    @property
    def fault(self) -> Verdict | None:
        return next((verdict for verdict in self.verdicts.values() if verdict.is_wrong), None)


class LapackCheck:
    def __init__(self, request: private.CompileRequest, lowered: Lowered, variant: Variant) -> None:
        program = reader.read(bytecode_of(variant.module(lowered)), None, has_lines=False)
        self._is_whole = all(is_known(op) or routine_of(op) for op in program.walk(bodies=True))
        holding = (op for op in program.ops if any(map(routine_of, Block((), (op,), ()).walk())))
        results = tuple(result for op in holding for result in op.results)
        self._program = program if self._is_whole else replace(program, results=results).pruned()
        self._request, self._options = request, lowered.options
        self._executables: dict[str, private.Executable] = {}
        self._calls = [op for op in self._program.walk() if routine_of(op)]
        for op in self._calls:  # before any deadline runs
            self._executable(op)

    def run(self, inputs: Arrays, seconds: float, limits: Limits) -> LapackRun:
        evaluator, outputs = PlainEvaluator(self._run_alone, seconds, limits.need_bytes), None
        gap = Verdict("unchecked", "NumPy does not get that far in time")
        try:
            results = evaluator.results_of(Case(self._program, tuple(inputs)))
            is_over = not any(op.name == "while" for op in evaluator.unjudged)
            outputs = results if is_over and self._is_whole else None
        except (Inconclusive, TooSlow, NotImplementedError) as reason:
            gap, is_over = replace(gap, detail=str(reason) or gap.detail), False
        found = dict.fromkeys(() if is_over else self._calls, gap) | evaluator.routines
        ranked = sorted(found.items(), key=lambda item: OUTCOMES.index(item[1].outcome))
        return LapackRun({routine_of(op): verdict for op, verdict in ranked}, outputs)

    def _run_alone(self, op: Op, inputs: Sequence[Array]) -> list[Array]:
        if not routine_of(op):
            raise Inconclusive(f"it follows {op.label}, which NumPy lacks")
        return private.run_alone(self._executable(op), inputs)

    def _executable(self, op: Op) -> private.Executable:
        text = lone(op).on_one_device().text()
        if text not in self._executables:
            with mlir.make_ir_context():
                alone = Lowered(ir.Module.parse(f"module @lapack {{{text}}}"), self._options, "cpu")
                variant = replace(BY_NAME["one device"], is_optimised=False)
                self._executables[text] = variant.compile(self._request, alone)
        return self._executables[text]
