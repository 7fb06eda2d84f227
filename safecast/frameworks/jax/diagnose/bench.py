"""Puts a case to the compiler and to the judges."""

from __future__ import annotations

import contextlib
import re
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from safecast._errors import SafecastError
from safecast.diagnose.backend import Backend
from safecast.diagnose.model import Case, Failure, Inconclusive
from safecast.diagnose.session import Session
from safecast.frameworks.jax.diagnose.judge import Bounded, Evaluator, TooSlow, is_known
from safecast.frameworks.jax.diagnose.literals import Array
from safecast.frameworks.jax.diagnose.program import (
    Block,
    BlockCase,
    Op,
    Value,
    arguments_of,
    lone,
)
from safecast.frameworks.jax.vocabulary import tagged
from safecast.guard.settings import Settings
from safecast.sandbox import CallFailed, Died, Hung, Raised

JUDGE_SECONDS = 60.0
_PATIENCE = 10.0
_MOST_INTERPRETED_ELEMENTS = 100_000
_UNOPTIMISED = (
    ("xla_backend_optimization_level", 0),
    ("xla_cpu_experimental_ynn_fusion_type", ""),
    ("xla_disable_hlo_passes", "algsimp,fusion"),
)
_COMPILER = "safecast.frameworks.jax.diagnose.compiler"
_SELF_CONTAINED = tagged("alone")
_PURE_CALLS = ("lapack_", "mhlo.", "ducc_", "dynamic_ducc_", "blas_", "ApproxTopK")
_accepted: dict[tuple[str, Any], bool] = {}


@dataclass(frozen=True)
class Judgement:
    expected: list[Bounded]
    kept: dict[Value, Array]
    unjudged: dict[Op, str]
    seconds: float

    @property
    def may_be_endless(self) -> bool:
        return any(op.name == "while" for op in self.unjudged)


def can_replay(op: Op) -> bool:
    """False for what needs the user's process or several devices, such as a callback."""
    if op.name == "custom_call":
        return op.word("call_target_name").startswith(_PURE_CALLS)
    is_plain = is_known(op) or op.name in _SELF_CONTAINED or op.dialect == "chlo"
    return is_plain and all(can_replay(inner) for region in op.regions for inner in region.ops)


def compare(expected: Sequence[Bounded], outputs: Sequence[Array]) -> Failure | None:
    wrong, detail = [], ""
    for position, (want, got) in enumerate(zip(expected, outputs, strict=True)):
        if (places := np.flatnonzero(want.rejects(got))).size:
            wrong.append(position)
            first = places[0]
            right, slack = want.value.flat[first], want.slack.flat[first]
            shown = f"{right:.9g} ± {slack:.2g}" if slack else right
            detail = detail or (
                f"{places.size} of {got.size} elements differ: "
                f"got {got.flat[first]} where {shown} is right"
            )
    return Failure("wrong result", detail, tuple(wrong)) if wrong else None


@dataclass(frozen=True)
class Bench:
    """Compiles as the user's process did: with its rules, flags and options."""

    session: Session
    settings: Settings
    flags: str = ""
    options: tuple[tuple[str, Any], ...] = ()
    loop_seconds: float = 1.5

    @classmethod
    def of(cls, backend: Backend[Block]) -> Bench:
        options = tuple(backend.setup.get("options", {}).items())
        return cls(backend.session, backend.settings, backend.setup.get("flags", ""), options)

    @property
    def compile_seconds(self) -> float:
        return max(self.session.hang_after, _PATIENCE)

    def call(self, function: str, *args: Any, timeout: float = JUDGE_SECONDS) -> Any:
        """Calls a function of `compiler` by name, as this process does not import jax."""
        target, env = f"{_COMPILER}:{function}", {"XLA_FLAGS": self.flags}
        return self.session.call(target, *args, timeout=timeout, env=env, preload=_COMPILER)

    def accepts(self, option: tuple[str, Any]) -> bool:
        if option not in _accepted:
            try:
                _accepted[option] = self.call("accepts", option)
            except CallFailed:
                return False
        return _accepted[option]

    def judge(self, case: BlockCase, keep: Collection[Value] = ()) -> Judgement:
        """Raises Inconclusive."""
        started, seconds = time.monotonic(), min(JUDGE_SECONDS, self.session.time_left())
        evaluator = Evaluator(self._run_alone, seconds, self.loop_seconds)
        try:
            expected = evaluator.run(case, keep)
        except TooSlow:
            self.session.time_left()
            raise Inconclusive(f"too large: not evaluated in {JUDGE_SECONDS:.0f} s") from None
        except MemoryError:
            raise Inconclusive("too large: out of memory") from None
        return Judgement(expected, evaluator.kept, evaluator.unjudged, time.monotonic() - started)

    def values(self, case: BlockCase) -> dict[Value, Array]:
        """Of the inputs and of all that the top level computes."""
        keep = {result for op in case.program.ops for result in op.results}
        return {**arguments_of(case), **self.judge(case, keep).kept}

    def run(self, case: BlockCase, seconds: float = JUDGE_SECONDS) -> list[Array]:
        build = (case.program.text(), self.settings, self.options)
        self.call("build", *build, timeout=self.compile_seconds)
        outputs: list[Array] = self.call("execute", *build, case.inputs, timeout=seconds)
        return outputs

    def test(self, case: BlockCase, judgement: Judgement | None = None) -> Failure | None:
        """How the compiler fails on the case, or None if it is right. Raises Inconclusive."""
        build, patience = (case.program.text(), self.settings, self.options), _PATIENCE
        try:
            self.call("build", *build, timeout=self.compile_seconds)
            judgement = judgement or self.judge(case)
            if not judgement.may_be_endless:
                patience += 10 * judgement.seconds
            outputs = self.call("execute", *build, case.inputs, timeout=patience)
        except Raised as error:
            message = error.message.strip().partition("\n")[0][:300]
            if error.type_name == SafecastError.__name__:
                raise Inconclusive(f"could not be replayed ({message})") from None
            return Failure("error", message)
        except Died as death:
            return Failure("crash", str(death))
        except Hung as hang:
            if judgement and judgement.may_be_endless:
                raise Inconclusive("a loop that may be endless") from None
            return Failure("hang", str(hang))
        return compare(judgement.expected, outputs)

    def interpreted(self, case: BlockCase) -> list[Array] | None:
        """By the StableHLO reference interpreter, if it is quick enough and knows the ops."""
        ops = list(case.program.walk())
        work = sum(value.type.size for op in ops for value in (*op.operands, *op.results))
        if work <= _MOST_INTERPRETED_ELEMENTS:
            with contextlib.suppress(CallFailed):
                return list(
                    self.call("interpret", case.program.text(), case.inputs, timeout=_PATIENCE)
                )
        return None

    def op_by_op(self, case: BlockCase) -> list[Array] | None:
        """By XLA, with one program for each op, and fusion and optimisation off."""
        known = arguments_of(case)
        for op in case.program.ops:
            inputs = [known[value] for value in dict.fromkeys(op.inputs())]
            results = self._run_alone(op, inputs) if op.literal is None else [op.literal]
            if results is None:
                return None
            known.update(zip(op.results, results, strict=True))
        return [known[result] for result in case.program.results]

    def _run_alone(self, op: Op, inputs: Sequence[Array]) -> list[Array] | None:
        if can_replay(op):
            options = tuple(o for o in _UNOPTIMISED if self.accepts(o))
            with contextlib.suppress(CallFailed):
                return replace(self, options=options).run(Case(lone(op), tuple(inputs)), _PATIENCE)
        return None

    def passes_that_act(self, program: Block) -> list[str]:
        """XLA's passes that change the program, and the one after the last, which may have died."""
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.suppress(CallFailed):
                arguments = (program.text(), self.settings, self.options, folder)
                self.call("passes_that_act", *arguments, timeout=self.compile_seconds)
            names = " ".join(sorted(path.name for path in Path(folder).iterdir()))
        passes = (
            re.findall(r"\.after_([\w-]+)", names)
            + re.findall(r"\.before_([\w-]+)\.txt", names)[-2:]
        )
        return [
            name
            for name in dict.fromkeys(passes)
            if not name.startswith(("pipeline-", "optimizations"))
        ]
