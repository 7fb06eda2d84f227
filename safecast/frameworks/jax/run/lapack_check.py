"""Checks a program's calls of LAPACK, which its plain run shares.

NumPy evaluates what leads to each call, and XLA then makes that call alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jax.interpreters import mlir
from jaxlib.mlir import ir

from safecast._errors import Inconclusive
from safecast.frameworks.jax import private
from safecast.frameworks.jax.run import reader
from safecast.frameworks.jax.run.comparison import Arrays
from safecast.frameworks.jax.run.judge import PlainEvaluator, TooSlow
from safecast.frameworks.jax.run.judge.lapack import routine_of
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.lowered import Lowered, bytecode_of
from safecast.frameworks.jax.run.program import Block, Op, lone
from safecast.frameworks.jax.run.variants import BY_NAME, Variant
from safecast.judge import OUTCOMES, Case, Verdict
from safecast.self_check.limits import Limits


class LapackCheck:
    def __init__(self, request: private.CompileRequest, lowered: Lowered, variant: Variant) -> None:
        program = reader.read(bytecode_of(variant.module(lowered)), None, has_lines=False)
        holding = (op for op in program.ops if any(map(routine_of, Block((), (op,), ()).walk())))
        results = tuple(result for op in holding for result in op.results)
        self._program = replace(program, results=results).pruned()
        self._request, self._options = request, lowered.options
        self._executables: dict[str, private.Executable] = {}

    def verdicts(self, inputs: Arrays, seconds: float, limits: Limits) -> dict[str, Verdict]:
        """The worst of each routine. One in a branch that is not taken has none."""
        evaluator = PlainEvaluator(self._run_alone, seconds, limits.need_bytes)
        try:
            evaluator.results_of(Case(self._program, tuple(inputs)))
            found = evaluator.routines
        except (Inconclusive, TooSlow, NotImplementedError) as reason:
            gap = Verdict("unchecked", str(reason) or "NumPy does not get that far in time")
            found = {op: gap for op in self._program.walk() if routine_of(op)} | evaluator.routines
        ranked = sorted(found.items(), key=lambda item: OUTCOMES.index(item[1].outcome))
        return {routine_of(op): verdict for op, verdict in ranked}

    def _run_alone(self, op: Op, inputs: Sequence[Array]) -> list[Array]:
        if not routine_of(op):
            raise Inconclusive(f"it follows {op.label}, which NumPy lacks")
        text = lone(op).on_one_device().text()
        if text not in self._executables:
            with mlir.make_ir_context():
                alone = Lowered(ir.Module.parse(f"module @lapack {{{text}}}"), self._options, "cpu")
                variant = replace(BY_NAME["one device"], is_optimised=False)
                self._executables[text] = variant.compile(self._request, alone)
        return private.run_alone(self._executables[text], inputs)
