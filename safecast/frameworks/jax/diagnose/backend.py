"""The `Backend`, put together from the modules beside it and in `run`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from safecast.diagnose.backend import Backend, Cause, Description, Draft, OpSummary, Tracker
from safecast.diagnose.recorder import Recorder
from safecast.diagnose.recording import RecordedProgram
from safecast.diagnose.shrink import Pass
from safecast.frameworks.jax.diagnose import (
    causes,
    drafts,
    probes,
    reproducer,
    shrink_data,
    shrink_mesh,
    shrink_ops,
)
from safecast.frameworks.jax.run import cross_check, pieces, piecewise
from safecast.frameworks.jax.run.judge import work_of
from safecast.frameworks.jax.run.literals import same_bits
from safecast.frameworks.jax.run.program import Block, BlockCase
from safecast.frameworks.jax.run.worker import Worker
from safecast.guard.activation import load_table
from safecast.judge import Assessment, Opinion, Verdict
from safecast.sandbox import CallFailed
from safecast.table import Rule


class JaxBackend(Backend[Block]):
    framework = "jax"
    compiler = "XLA:{device}"
    tracker = Tracker(
        "https://github.com/jax-ml/jax/issues",
        environment="System info (python version, jaxlib version, accelerator, etc.)",
    )

    @property
    def worker(self) -> Worker:
        options = tuple(self.setup.get("options", {}).items())
        return Worker(
            self.session, self.settings, self.setup.get("flags", ""), options, device=self.device
        )

    @staticmethod
    def record(recorder: Recorder) -> None:
        from safecast.frameworks.jax.diagnose.record import attach

        attach(recorder)

    def load(self, recorded: RecordedProgram) -> Block:
        program: Block = self.worker.call("read", recorded.content, recorded.line)
        return program

    def case(self, program: Block, inputs: Sequence[Any] | None) -> BlockCase:
        return pieces.case_of_call(program, inputs)

    def work(self, program: Block) -> float:
        return sum(map(work_of, program.walk()))

    def test(self, case: BlockCase) -> Verdict:
        return self.worker.test(case)

    def replay(self, case: BlockCase) -> Assessment:
        return piecewise.replay(self.worker, case)

    def assess(self, case: BlockCase, outputs: list[Any] | None) -> Assessment:
        return piecewise.PiecewiseJudge(self.worker).assess(case, outputs)

    def cure_changes_result(self, case: BlockCase, rule_id: str) -> bool | None:
        case = pieces.replayable(self.worker, case)
        cured = self.worker.run(case)
        if rule_id not in self.matching(case, [load_table(self.settings).rules[rule_id]]):
            return None  # it fired on what a replay lacks
        try:
            return not same_bits(cured, self.without(rule_id).worker.run(case))
        except CallFailed:
            return True

    def op_passes(self) -> Sequence[Pass]:
        return shrink_mesh.leave_the_mesh, functools.partial(shrink_ops.shrink_ops, self.worker)

    def data_passes(self) -> Sequence[Pass]:
        made_up, smaller = shrink_data.make_up_values, shrink_data.shrink_shapes
        return made_up, shrink_mesh.shrink_mesh, smaller, self.op_passes()[-1], made_up

    def test_of_edits(self, case: BlockCase, failure: Verdict) -> Callable[[BlockCase], Verdict]:
        return shrink_ops.ImpatientTest(self.worker, case, failure)

    def outline(self, program: Block) -> list[OpSummary]:
        return [
            OpSummary(op.label, tuple(v.type.dtype for v in (*op.operands, *op.results)), op.line)
            for op in program.walk()
            if op.name != "constant"
        ]

    def fingerprint(self, case: BlockCase) -> Hashable:
        splits = (param.split for param in case.program.params)
        return hash((case.program.text(), *splits, *(hash(x.tobytes()) for x in case.inputs)))

    def second_opinions(self, case: BlockCase) -> dict[str, Opinion]:
        return cross_check.second_opinions(self.worker, case)

    def is_disputed(self, opinions: Mapping[str, Opinion]) -> bool:
        return cross_check.is_disputed(opinions)

    def matching(self, case: BlockCase, rules: Sequence[Rule]) -> list[str]:
        return list(self.worker.with_program("matching", case.program, rules))

    def drafts(self, case: BlockCase) -> Iterator[Sequence[Draft]]:
        if probes.fits(self.worker, case.program):
            yield from drafts.drafts(
                self.worker, case.program, probes.unfinished(self.worker, case)
            )

    def finished_probe(self, draft: Draft, case: BlockCase) -> Mapping[str, Any]:
        return probes.finished(self.worker, case, draft.probe)

    def causes(self, case: BlockCase) -> Iterator[Cause]:
        return causes.causes(self.worker, case)

    def fires_on_healthy(self, rule: Rule) -> Mapping[str, bool]:
        return dict(self.worker.call(f"{__package__}.corpus:fires_on_healthy", rule))

    def seconds(self, case: BlockCase) -> float | None:
        case = pieces.replayable(self.worker, case)
        return float(self.worker.with_program("seconds", case.program, case.inputs))

    def requirements(self, release: str) -> Sequence[str]:
        return [f"jax=={release}", f"jaxlib=={release}"]

    def describe(self, case: BlockCase, failure: Verdict, symptom: str) -> Description:
        description = reproducer.describe(self.worker, case, failure, symptom)
        return replace(description, is_private=shrink_data.holds_users_data(case))
