"""Writes a case as a probe, and as a script of ordinary torch."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from safecast.frameworks.torch.run.program import (
    IMPORTS,
    Program,
    TorchCase,
    operands_of,
    renamed,
    values_in,
)
from safecast.judge import Verdict

_HALF_TOLERANCES = {"bfloat16": 2**-5, "float16": 2**-8}


@dataclass(frozen=True)
class Reproducer:
    """A case with its inputs in words, and a comparison that shows its fault."""

    case: TorchCase
    inputs: tuple[str, ...]
    tolerance: float | None = None
    expected: str | None = None
    """For an eager kernel that is wrong in float64 too, the right results."""

    @property
    def differentiated(self) -> list[str]:
        return [name for name, x in operands_of(self.case).items() if x.needs_gradient]

    def probe(self) -> dict[str, Any]:
        program = self.case.program
        keys = {
            "inputs": ["\n".join(self.inputs)],
            "program": _as_text(program),
            "gradient": bool(self.differentiated),
            "dynamic": program.is_dynamic,
            "autocast": program.autocast,
            "options": dict(program.options),
            "tolerance": self.tolerance,
            "threads": program.threads > 1 and program.threads,
        }
        keys = {key: value for key, value in keys.items() if value}
        if program.memory_budget < 1:
            keys["memory_budget"] = program.memory_budget
        if not program.is_compiled:
            keys |= {"compiled": False, "expect": _as_text(self._reference())}
        return keys

    def _reference(self) -> Program:
        program = self.case.program
        if self.expected:
            return replace(program, steps=(), results=(self.expected,))
        floats = {n for n, x in operands_of(self.case).items() if "float" in x.memory.dtype}
        wide = {
            n: n + ".double()" * (n in floats) + ".contiguous()" for n in operands_of(self.case)
        }
        steps = tuple(replace(step, code=renamed(step.code, wide)) for step in program.steps)
        return replace(program, steps=steps)

    def script(self, failure: Verdict, symptom: str, is_random: bool, device: str) -> str:
        program = self.case.program
        functions = [program.helpers, program.function()]
        if not program.is_compiled:
            functions.append(self._reference().function("reference"))
        run = textwrap.indent("\n".join(self._run(failure, device)), "    ")
        check = "\n".join(self._check(failure, is_random))
        body = "\n".join([*filter(None, functions), f"def run(function):\n{run}\n", check])
        needed = [
            line for name, line in IMPORTS.items() if re.search(rf"(?<![\w.]){name}[.(]", body)
        ]
        numbers = {old: f"v{n}" for n, old in enumerate(values_in(body))}
        return "\n".join([f"# {symptom}", *needed, "", renamed(body, numbers), ""])

    def _run(self, failure: Verdict, device: str) -> Iterator[str]:
        program, leaves = self.case.program, self.differentiated
        operands = operands_of(self.case)
        if device != "cpu":
            yield f'torch.set_default_device("{device}")'
        if program.uses_tf32:
            yield "torch.backends.cuda.matmul.allow_tf32 = True"
        yield "torch.manual_seed(0)"
        for line in self.inputs:
            x = operands.get(line.partition(" ")[0])
            tracked = ".requires_grad_()" + ".clone()" * (not x.is_leaf) if x else ""
            yield line + tracked * bool(x and x.needs_gradient)
        for name, x in operands.items():
            if x.static_axes and program.is_dynamic:
                yield f"torch._dynamo.mark_static({name}, {list(x.static_axes)})"
        casting = f'torch.autocast("{device}", torch.{program.autocast})(function)'
        call = f"{casting if program.autocast else 'function'}({', '.join(program.params)})"
        changed = list(operands) if any(step.has_effect for step in program.steps) else []
        if any(mismatch.aspect == "aliasing" for mismatch in failure.mismatches):
            tensors = f"[{', '.join(operands)}] + {call}"
            yield f"memory = [x.untyped_storage().data_ptr() for x in {tensors}]"
            yield "return [memory.index(x) for x in memory]"
        elif leaves:
            yield f"out = [x for x in {call} if x.requires_grad]"
            seeds = "[torch.arange(x.numel()).view(x.shape).to(x.dtype) % 4 + 1 for x in out]"
            by = f"[{', '.join(leaves)}]"
            yield f"return out, torch.autograd.grad(out, {by}, {seeds}, allow_unused=True)"
        else:
            yield f"return {', '.join([call, *changed])}"

    def _check(self, failure: Verdict, is_random: bool) -> Iterator[str]:
        program = self.case.program
        yield f"torch.set_num_threads({program.threads})"  # some faults need exactly one
        if program.memory_budget < 1:
            yield "import torch._functorch.config"
            yield f"torch._functorch.config.activation_memory_budget = {program.memory_budget}"
        is_wrong = failure.kind == "wrong result"
        options = dict(program.options) | (
            {"fallback_random": True} if is_random and is_wrong else {}
        )
        given = ", dynamic=True" * program.is_dynamic + f", options={options}" * bool(options)
        got, want = ("f", "reference")
        if program.is_compiled:
            got, want = f"torch.compile(f{given})", "f"
        if failure.kind == "hang":
            yield "__import__('faulthandler').dump_traceback_later(60, exit=True)"
        if not is_wrong:
            yield f"run({got})"
            return
        dtypes = {dtype for step in program.steps for dtype in step.dtypes}
        usual = max([1e-4, *(t for dtype, t in _HALF_TOLERANCES.items() if dtype in dtypes)])
        bounds = f"rtol={self.tolerance or usual}, atol={0 if self.tolerance else usual}"
        bounds += ", equal_nan=True" + ", check_dtype=False" * (not program.is_compiled)
        yield f"torch.testing.assert_close(run({got}), run({want}), {bounds})"


def _as_text(program: Program) -> str:
    return "\n".join([*program.body, ", ".join(program.results) or "[]"])
