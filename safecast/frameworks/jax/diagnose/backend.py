"""The `Backend`, put together from the modules beside it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from safecast.diagnose.backend import Backend
from safecast.diagnose.model import (
    Assessment,
    Case,
    Description,
    Draft,
    Failure,
    Finding,
    Inconclusive,
    OpSummary,
    Suspect,
    Tracker,
)
from safecast.frameworks.jax.diagnose import (
    drafts,
    examiner,
    pieces,
    probes,
    reproducer,
    shrink_data,
    shrink_mesh,
    shrink_ops,
    switches,
)
from safecast.frameworks.jax.diagnose import opinions as judges
from safecast.frameworks.jax.diagnose.bench import JUDGE_SECONDS, Bench
from safecast.frameworks.jax.diagnose.judge import work_of
from safecast.frameworks.jax.diagnose.literals import (
    Array,
    numpy_dtype,
    same_bits,
    type_of_array,
)
from safecast.frameworks.jax.diagnose.program import Block, BlockCase
from safecast.guard.decide import load_table
from safecast.sandbox import CallFailed
from safecast.table import Rule

if TYPE_CHECKING:
    from safecast.diagnose.recorder import Recorder
    from safecast.diagnose.recording import Compiled

# The judge holds a few tensors at once, each with 16 bytes an element.
MAX_TENSOR_ELEMENTS = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 128
_LARGEST_CONSTANT = 2**18


def _is_large(literal: Array) -> bool:
    return literal.size > _LARGEST_CONSTANT and any(literal.strides)


class JaxBackend(Backend[Block]):
    framework = "jax"
    compiler = "XLA:CPU"
    tracker = Tracker(
        "https://github.com/jax-ml/jax/issues",
        environment="System info (python version, jaxlib version, accelerator, etc.)",
    )
    shrink_passes = (shrink_mesh.leave_the_mesh, shrink_ops.shrink_ops)
    data_passes = (
        shrink_data.make_up_values,
        shrink_mesh.shrink_mesh,
        shrink_data.shrink_shapes,
        shrink_ops.shrink_ops,
        shrink_data.make_up_values,
    )

    @functools.cached_property
    def bench(self) -> Bench:
        return Bench.of(self)

    @staticmethod
    def record(recorder: Recorder) -> None:
        from safecast.frameworks.jax.diagnose.record import Tap

        Tap(recorder).attach()

    def load(self, compiled: Compiled) -> Block:
        try:
            program: Block = self.bench.call("read", compiled.content, compiled.line)
        except CallFailed as failure:
            raise Inconclusive(f"could not be read ({str(failure).splitlines()[0][:80]})") from None
        return program

    def case(self, program: Block, inputs: Sequence[Any] | None) -> BlockCase:
        if any(r.type.size > MAX_TENSOR_ELEMENTS for op in program.walk() for r in op.results):
            raise Inconclusive(f"too large: a tensor of over {MAX_TENSOR_ELEMENTS:,} elements")
        types = [param.type for param in program.params]
        if inputs is None:
            inputs = [np.ones(shape, numpy_dtype(dtype)) for dtype, shape in types]
        if list(map(type_of_array, inputs)) != types:
            raise Inconclusive("its inputs do not fit its parameters, as under pmap")
        # Weights that the function closed over would be printed and parsed at every compile.
        weights = {
            op: op.literal for op in program.ops if op.literal is not None and _is_large(op.literal)
        }
        params = (*program.params, *(op.results[0] for op in weights))
        ops = tuple(op for op in program.ops if op not in weights)
        return Case(Block(params, ops, program.results), (*inputs, *weights.values()))

    def work(self, program: Block) -> float:
        return sum(map(work_of, program.walk()))

    def test(self, case: BlockCase) -> Failure | None:
        return self.bench.test(case)

    def replay(self, case: BlockCase) -> Finding | None:
        return examiner.replay(self, case)

    def assess(self, case: BlockCase, outputs: list[Any] | None) -> Assessment:
        return examiner.Examiner(self).assess(case, outputs)

    def cure_changes_result(self, case: BlockCase, rule_id: str) -> bool | None:
        case = pieces.replayable(self.bench, case)
        try:
            cured = self.bench.run(case)
        except CallFailed:
            return None
        if rule_id not in self.matching(case, [load_table(self.settings).rules[rule_id]]):
            return None  # it fired on what a replay lacks
        try:
            return not same_bits(cured, Bench.of(self.without(rule_id)).run(case))
        except CallFailed:
            return True

    def test_of_variants(self, finding: Finding) -> Callable[[BlockCase], Failure | None]:
        return shrink_ops.ImpatientTest(self.bench, finding)

    def outline(self, program: Block) -> list[OpSummary]:
        return [
            OpSummary(op.label, tuple(v.type.dtype for v in (*op.operands, *op.results)), op.line)
            for op in program.walk()
            if op.name != "constant"
        ]

    def fingerprint(self, case: BlockCase) -> Hashable:
        splits = (param.split for param in case.program.params)
        return hash((case.program.text(), *splits, *(hash(x.tobytes()) for x in case.inputs)))

    def second_opinions(self, case: BlockCase) -> dict[str, str]:
        return judges.second_opinions(self.bench, case)

    def is_disputed(self, opinions: Mapping[str, str]) -> bool:
        return judges.is_disputed(opinions)

    def matching(self, case: BlockCase, rules: Sequence[Rule]) -> list[str]:
        return list(self.bench.with_program("matching", case.program, rules, timeout=JUDGE_SECONDS))

    def drafts(self, case: BlockCase) -> Iterator[Sequence[Draft]]:
        if probes.fits(self.bench, case.program):
            yield from drafts.ladders(self.bench, case.program, probes.unfinished(self.bench, case))

    def finished_probe(self, draft: Draft, case: BlockCase) -> Mapping[str, Any]:
        return probes.finished(self.bench, case, draft.probe)

    def suspects(self, case: BlockCase, failure: Failure) -> Iterator[Suspect]:
        return switches.suspects(self.bench, case)

    def fires_on_healthy(self, rule: Rule) -> Mapping[str, bool]:
        try:
            return dict(self.bench.call("fires_on_healthy", rule))
        except CallFailed as failure:
            raise Inconclusive(str(failure)) from None

    def seconds(self, case: BlockCase) -> float | None:
        case = pieces.replayable(self.bench, case)
        try:
            return float(
                self.bench.with_program("seconds", case.program, case.inputs, timeout=JUDGE_SECONDS)
            )
        except CallFailed:
            return None

    def requirements(self, release: str) -> Sequence[str]:
        return [f"jax=={release}", f"jaxlib=={release}"]

    def describe(self, case: BlockCase, failure: Failure, symptom: str) -> Description:
        description = reproducer.describe(self.bench, case, failure, symptom)
        return replace(description, is_private=shrink_data.holds_users_data(case))
