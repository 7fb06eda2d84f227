"""The `Backend`, put together from the modules beside it."""

from __future__ import annotations

import functools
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
)
from safecast.frameworks.jax.diagnose import drafts, examiner, reproducer, shrink_data, shrink_ops
from safecast.frameworks.jax.diagnose.bench import Bench
from safecast.frameworks.jax.diagnose.literals import as_list, numpy_dtype, type_of_array
from safecast.frameworks.jax.diagnose.program import Block, BlockCase
from safecast.sandbox import CallFailed
from safecast.table import Rule

if TYPE_CHECKING:
    from safecast.diagnose.recorder import Recorder
    from safecast.diagnose.recording import Compiled

MAX_TENSOR_ELEMENTS = 2**25


class JaxBackend(Backend[Block]):
    framework = "jax"
    compiler = "XLA:CPU"
    shrink_passes = (shrink_ops.shrink_ops,)
    data_passes = (
        shrink_data.make_up_values,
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
        if any(r.type.size > MAX_TENSOR_ELEMENTS for op in program.walk() for r in op.results):
            raise Inconclusive(f"too large: a tensor of over {MAX_TENSOR_ELEMENTS:,} elements")
        return program

    def case(self, program: Block, inputs: Sequence[Any] | None) -> BlockCase:
        types = [param.type for param in program.params]
        if inputs is None:
            inputs = [np.ones(shape, numpy_dtype(dtype)) for dtype, shape in types]
        if list(map(type_of_array, inputs)) != types:
            raise Inconclusive("its inputs do not fit its parameters, as under pmap")
        return Case(program, tuple(inputs))

    def test(self, case: BlockCase) -> Failure | None:
        return self.bench.test(case)

    def replay(self, case: BlockCase) -> Finding | None:
        return examiner.replay(self, case)

    def assess(self, case: BlockCase, outputs: list[Any] | None) -> Assessment:
        gaps: list[str] = []
        finding = examiner.Examiner(self, gaps.append).examine(case, outputs)
        work = self.work(case.program)
        return Assessment(finding, work, 0 if gaps else work, gaps)

    def test_of_variants(self, finding: Finding) -> Callable[[BlockCase], Failure | None]:
        return shrink_ops.ImpatientTest(self.bench, finding)

    def outline(self, program: Block) -> list[OpSummary]:
        return [
            OpSummary(op.label, tuple(v.type.dtype for v in (*op.operands, *op.results)), op.line)
            for op in program.walk()
            if op.name != "constant"
        ]

    def fingerprint(self, case: BlockCase) -> Hashable:
        return hash((case.program.text(), *(hash(array.tobytes()) for array in case.inputs)))

    def second_opinions(self, case: BlockCase) -> dict[str, str]:
        return examiner.second_opinions(self.bench, case)

    def is_disputed(self, opinions: Mapping[str, str]) -> bool:
        return examiner.is_disputed(opinions)

    def matching(self, case: BlockCase, rules: Sequence[Rule]) -> list[str]:
        return list(self.bench.call("matching", case.program.text(), rules))

    def drafts(self, case: BlockCase) -> Iterator[Sequence[Draft]]:
        text = self.bench.call("pretty", case.program.text())
        probe = {"program": text, "inputs": list(map(as_list, case.inputs)), "expect": []}
        return drafts.ladders(self.bench, case.program, probe)

    def finished_probe(self, draft: Draft, case: BlockCase) -> Mapping[str, Any]:
        return {**draft.probe, "expect": list(map(as_list, self.bench.run(case)))}

    def describe(self, case: BlockCase, failure: Failure, symptom: str) -> Description:
        description = reproducer.describe(self.bench, case, failure, symptom)
        return replace(description, is_private=shrink_data.holds_users_data(case))
