"""The `Backend`, put together from the modules beside it."""

from __future__ import annotations

import contextlib
import math
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from safecast.diagnose.backend import Backend
from safecast.diagnose.model import (
    Assessment,
    Description,
    Draft,
    Failure,
    Finding,
    Inconclusive,
    OpSummary,
    Suspect,
    Tracker,
)
from safecast.frameworks import all_frameworks
from safecast.frameworks.torch.diagnose import drafts, shrink_inputs, shrink_steps, switches
from safecast.frameworks.torch.diagnose.bench import RaisesUncompiled, Workshop
from safecast.frameworks.torch.diagnose.program import (
    ATTENTION,
    Program,
    TorchCase,
    input_lines,
    operands_of,
    with_program,
)
from safecast.frameworks.torch.diagnose.reproducer import Exhibit
from safecast.sandbox import CallFailed, Raised
from safecast.table import Rule

if TYPE_CHECKING:
    from safecast.diagnose.recorder import Recorder
    from safecast.diagnose.recording import Compiled

_LONGEST_LITERAL = 2**16
_TOLERANCES = (None, 1e-4, 1e-12)


class TorchBackend(Backend[Program]):
    framework = "torch"
    compiler = "PyTorch on CPU"
    tracker = Tracker(
        "https://github.com/pytorch/pytorch/issues", "🐛 Describe the bug", "Versions"
    )
    shrink_passes = (shrink_steps.shrink_steps,)
    data_passes = (
        shrink_inputs.make_up_values,
        shrink_inputs.simplify,
        shrink_inputs.shorten_axes,
        shrink_steps.shrink_steps,
        shrink_inputs.make_up_values,
    )

    @property
    def workshop(self) -> Workshop:
        return Workshop(self)

    @staticmethod
    def record(recorder: Recorder) -> None:
        from safecast.frameworks.torch.diagnose.record import attach

        attach(recorder)

    def load(self, compiled: Compiled) -> Program:
        if not compiled.content:
            raise Inconclusive("its graph could not be written down")
        program: Program = pickle.loads(compiled.content)
        return program

    def case(self, program: Program, inputs: Sequence[Any] | None) -> TorchCase:
        """A call is recorded whole, as the calls of one kernel differ in their plain arguments."""
        if not inputs:
            raise Inconclusive("its inputs were not recorded")
        case: TorchCase = inputs[0]
        return case

    def work(self, program: Program) -> float:
        return sum(math.prod(step.shape) for step in program.steps)

    def test(self, case: TorchCase) -> Failure | None:
        return self.workshop.test(case)

    def replay(self, case: TorchCase) -> Finding | None:
        with contextlib.suppress(RaisesUncompiled):
            return super().replay(case)
        return None

    def assess(self, case: TorchCase, outputs: list[Any] | None) -> Assessment:
        work = self.work(case.program)
        try:
            if failure := self.test(case):
                return Assessment(Finding(self, case, failure), work, work)
            if outputs and (failure := self.workshop.ask("runner:test_outputs", case, outputs[0])):
                return Assessment(Finding(self, case, failure, seen_in="run"), work, work)
        except Inconclusive as reason:
            return Assessment(None, work, 0, [str(reason)])
        return Assessment(None, work, work)

    def cure_changes_result(self, case: TorchCase, rule_id: str) -> bool | None:
        cured = self.workshop.ask("runner:bits", case)
        try:
            return bool(cured != Workshop(self.without(rule_id)).ask("runner:bits", case))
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
            return list(self.workshop.ask("patterns:matching", case, rules, guarded=False))
        except Inconclusive:
            return [rule.id for rule in rules]

    def drafts(self, case: TorchCase) -> Iterator[Sequence[Draft]]:
        exhibit, shows = self._exhibit(case)
        if shows:
            seen = self.workshop.ask("patterns:ladders", case, guarded=False)
            yield from drafts.ladders(seen, exhibit.probe(), case.program.is_compiled)

    def _exhibit(self, case: TorchCase) -> tuple[Exhibit, bool]:
        """And whether its probe shows the fault."""
        if any(len(x.memory.data) > _LONGEST_LITERAL for x in operands_of(case).values()):
            lines = input_lines(case, lambda m: f"torch.zeros({m.length})  # too large to print\n")
            return Exhibit(case, tuple(line.partition("\n")[0] for line in lines)), False
        plain = Exhibit(case, tuple(self.workshop.ask("tensors:inputs_in_words", case)))
        for exhibit in self._comparisons(plain):
            try:
                if self.workshop.run("runner:run_probe", exhibit.probe()):
                    return exhibit, True
            except Raised:
                break
            except CallFailed:
                return exhibit, True
        return plain, False

    def _comparisons(self, plain: Exhibit) -> Iterator[Exhibit]:
        if plain.case.program.is_compiled:
            if self.workshop.ask("runner:is_random", plain.case):  # so that both draw alike
                options = (*plain.case.program.options, ("fallback_random", True))
                yield replace(plain, case=with_program(plain.case, options=options))
            yield from (replace(plain, tolerance=tolerance) for tolerance in _TOLERANCES)
            return
        yield plain
        case = plain.case
        if case.program.steps[-1].op == ATTENTION:
            case = with_program(case, results=(f"{case.program.results[0]}[0]",))
        with contextlib.suppress(Inconclusive):
            yield replace(plain, case=case, expected=self.workshop.ask("runner:expected", case))

    def describe(self, case: TorchCase, failure: Failure, symptom: str) -> Description:
        exhibit, program = self._exhibit(case)[0], case.program
        is_random = self.workshop.ask("runner:is_random", case)
        operands = operands_of(case).items()
        types = [f"# {name}: {x.memory.dtype}{list(x.shape)}" for name, x in operands]
        return Description(
            listing="\n".join([*exhibit.inputs, *program.body]),
            reproducer=exhibit.script(failure, symptom, is_random),
            environment={"torch": all_frameworks()["torch"].installed_version()},
            types="\n".join([*types, *program.body]),
            is_private=shrink_inputs.holds_users_data(case),
        )

    def suspects(self, case: TorchCase, failure: Failure) -> Iterator[Suspect]:
        return switches.suspects(self.workshop, case)

    def fires_on_healthy(self, rule: Rule) -> Mapping[str, bool]:
        try:
            return dict(self.workshop.run("corpus:fires_on_healthy", rule, guarded=False))
        except CallFailed as failure:
            raise Inconclusive(str(failure)) from None

    def seconds(self, case: TorchCase) -> float | None:
        return float(self.workshop.ask("runner:seconds", case))

    def requirements(self, release: str) -> Sequence[str]:
        return [f"torch=={release}", "numpy", "setuptools"]
