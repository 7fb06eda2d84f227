"""The `Backend`, put together from the modules beside it."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from safecast._errors import Inconclusive
from safecast.adapter import adapters
from safecast.diagnose.backend import Backend, Cause, Description, Draft, OpSummary, Tracker
from safecast.diagnose.recorder import Recorder
from safecast.diagnose.recording import RecordedProgram
from safecast.diagnose.shrink import Pass
from safecast.frameworks.torch.diagnose import causes, drafts, shrink_inputs, shrink_steps
from safecast.frameworks.torch.diagnose.reproducer import Reproducer
from safecast.frameworks.torch.run.program import (
    ATTENTION,
    Program,
    TorchCase,
    input_lines,
    operands_of,
    with_program,
)
from safecast.frameworks.torch.run.worker import RaisesUncompiled, Worker
from safecast.judge import Assessment, Verdict
from safecast.sandbox import CallFailed, Raised
from safecast.table import Rule

_LONGEST_LITERAL = 2**16
_TOLERANCES = (None, 1e-4, 1e-12)


class TorchBackend(Backend[Program]):
    framework = "torch"
    compiler = "PyTorch on {device}"
    tracker = Tracker(
        "https://github.com/pytorch/pytorch/issues", "🐛 Describe the bug", "Versions"
    )

    @property
    def worker(self) -> Worker:
        return Worker(self.session, self.settings, self.device)

    @staticmethod
    def record(recorder: Recorder) -> None:
        from safecast.frameworks.torch.diagnose.record import attach

        attach(recorder)

    def load(self, recorded: RecordedProgram) -> Program:
        if not recorded.content:
            raise Inconclusive("its graph could not be written down")
        program: Program = pickle.loads(recorded.content)
        return program

    def case(self, program: Program, inputs: Sequence[Any] | None) -> TorchCase:
        """A call is recorded whole, as the calls of one kernel differ in their plain arguments."""
        if not inputs:
            raise Inconclusive("its inputs were not recorded")
        case: TorchCase = inputs[0]
        return case

    def work(self, program: Program) -> float:
        return sum(math.prod(step.shape) for step in program.steps)

    def test(self, case: TorchCase) -> Verdict:
        return self.worker.test(case)

    def replay(self, case: TorchCase) -> Assessment:
        try:
            return super().replay(case)
        except RaisesUncompiled as reason:
            return Assessment(Verdict("unchecked", str(reason)), case)

    def assess(self, case: TorchCase, outputs: list[Any] | None) -> Assessment:
        work, seen_in = self.work(case.program), "replay"
        try:
            if not (verdict := self.test(case)).is_wrong and outputs:
                verdict, seen_in = self.worker.call("test_outputs", case, outputs[0]), "run"
        except Inconclusive as reason:
            return Assessment(Verdict("unchecked"), case, seen_in, work, 0, [str(reason)])
        return Assessment(verdict, case, seen_in, work, work)

    def op_passes(self) -> Sequence[Pass]:
        return [functools.partial(shrink_steps.shrink_steps, self.worker)]

    def data_passes(self) -> Sequence[Pass]:
        made_up = functools.partial(shrink_inputs.make_up_values, self.worker)
        shorter = functools.partial(shrink_inputs.shorten_axes, self.worker)
        return made_up, shrink_inputs.simplify, shorter, *self.op_passes(), made_up

    def cure_changes_result(self, case: TorchCase, rule_id: str) -> bool | None:
        cured = self.worker.call("bits", case)
        try:
            return bool(cured != self.without(rule_id).worker.call("bits", case))
        except Inconclusive:
            return True

    def outline(self, program: Program) -> list[OpSummary]:
        return [OpSummary(step.op, step.dtypes, step.line) for step in program.steps]

    def fingerprint(self, case: TorchCase) -> Hashable:
        lines = input_lines(case, lambda memory: str(hash(memory.data)))
        flags = ((x.needs_gradient, x.is_leaf, x.static_axes) for x in operands_of(case).values())
        return hash((case.program, *lines, *flags))

    def matching(self, case: TorchCase, rules: Sequence[Rule]) -> list[str]:
        try:
            return list(self.worker.call("diagnose.patterns:matching", case, rules, guarded=False))
        except Inconclusive:
            return [rule.id for rule in rules]

    def drafts(self, case: TorchCase) -> Iterator[Sequence[Draft]]:
        reproducer, shows = self._reproducer(case)
        if shows:
            seen = self.worker.call("diagnose.patterns:candidates", case, guarded=False)
            yield from drafts.drafts(seen, reproducer.probe(), case.program.is_compiled)

    def _reproducer(self, case: TorchCase) -> tuple[Reproducer, bool]:
        """The case in words, and whether the probe made of them shows the fault."""
        if any(len(x.memory.data) > _LONGEST_LITERAL for x in operands_of(case).values()):
            lines = input_lines(case, lambda m: f"torch.zeros({m.length})  # too large to print\n")
            return Reproducer(case, tuple(line.partition("\n")[0] for line in lines)), False
        plain = Reproducer(case, tuple(self.worker.call("run.tensors:inputs_in_words", case)))
        for reproducer in self._comparisons(plain):
            try:
                if self.worker.call("guard.probe:run_probe", reproducer.probe()):
                    return reproducer, True
            except Raised:
                break
            except CallFailed:
                return reproducer, True
        return plain, False

    def _comparisons(self, plain: Reproducer) -> Iterator[Reproducer]:
        if plain.case.program.is_compiled:
            if self.worker.call("is_random", plain.case):  # so that both draw alike
                options = (*plain.case.program.options, ("fallback_random", True))
                yield replace(plain, case=with_program(plain.case, options=options))
            yield from (replace(plain, tolerance=tolerance) for tolerance in _TOLERANCES)
            return
        yield plain
        case = plain.case
        if case.program.steps[-1].op == ATTENTION:
            case = with_program(case, results=(f"{case.program.results[0]}[0]",))
        with contextlib.suppress(Inconclusive):
            yield replace(plain, case=case, expected=self.worker.call("expected", case))

    def describe(self, case: TorchCase, failure: Verdict, symptom: str) -> Description:
        reproducer, program = self._reproducer(case)[0], case.program
        is_random = self.worker.call("is_random", case)
        operands = operands_of(case).items()
        types = [f"# {name}: {x.memory.dtype}{list(x.shape)}" for name, x in operands]
        return Description(
            listing="\n".join([*reproducer.inputs, *program.body]),
            reproducer=reproducer.script(failure, symptom, is_random, self.device),
            environment={"torch": adapters()["torch"].installed_version()},
            types="\n".join([*types, *program.body]),
            is_private=shrink_inputs.holds_users_data(case),
        )

    def causes(self, case: TorchCase) -> Iterator[Cause]:
        return causes.causes(self.worker, case)

    def fires_on_healthy(self, rule: Rule) -> Mapping[str, bool]:
        return dict(self.worker.call("diagnose.corpus:fires_on_healthy", rule, guarded=False))

    def seconds(self, case: TorchCase) -> float | None:
        return float(self.worker.call("seconds", case))

    def requirements(self, release: str) -> Sequence[str]:
        return [f"torch=={release}", "numpy", "setuptools"]
