"""Puts a case to the compiler and to the judges."""

from __future__ import annotations

import contextlib
import functools
import re
import signal
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from safecast._errors import SafecastError
from safecast._settings import Settings
from safecast.conformance.workers import CallFailed, Died, Hung, Raised
from safecast.diagnose.journal import Compiled
from safecast.diagnose.judge import Bounded, Evaluator, TooSlow, is_known
from safecast.diagnose.literals import Array
from safecast.diagnose.program import Block, Case, Op, Value, lone
from safecast.diagnose.sandbox import Sandbox

JUDGE_SECONDS = 60.0
_PATIENCE = 10.0
_MOST_INTERPRETED_ELEMENTS = 100_000
_UNOPTIMISED = (
    ("xla_backend_optimization_level", 0),
    ("xla_cpu_experimental_ynn_fusion_type", ""),
    ("xla_disable_hlo_passes", "algsimp,fusion"),
)
_SELF_CONTAINED = ("cholesky", "map", "ragged_dot", "rng_bit_generator", "triangular_solve")
_PURE_CALLS = ("lapack_", "mhlo.", "ducc_", "dynamic_ducc_", "blas_", "ApproxTopK")


class OutOfTime(Exception):
    """The command's time budget is spent."""


class Inconclusive(Exception):
    """A case is neither right nor wrong. The message says why, for the user."""


class Budget:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        """Raises OutOfTime if nothing is."""
        if (seconds := self._end - time.monotonic()) <= 0:
            raise OutOfTime
        return seconds


@dataclass(frozen=True)
class Failure:
    kind: str
    """"wrong result", "crash", "hang" or "error"."""
    detail: str
    wrong: tuple[int, ...] = ()
    """The positions of the wrong results."""

    def resembles(self, other: Failure) -> bool:
        def gist(failure: Failure) -> list[str]:
            return re.findall(r"[A-Za-z_]+", failure.detail)[:3] if failure.kind == "error" else []

        return self.kind == other.kind and gist(self) == gist(other)


@dataclass(frozen=True)
class Fault:
    case: Case
    failure: Failure

    @property
    def outline(self) -> list[tuple[str, ...]]:
        """The ops with their dtypes, by which two shrunken faults are told apart."""
        ops = (op for op in self.case.program.walk() if op.name != "constant")
        return [(op.label, *(v.type.dtype for v in (*op.operands, *op.results))) for op in ops]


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


class Lab:
    """The sandboxes of one command: one for each XLA_FLAGS that the user's processes had."""

    def __init__(self, budget: Budget, hang_after: float) -> None:
        self.budget, self.hang_after = budget, hang_after
        self._sandboxes: dict[str, Sandbox] = {}
        self.accepts = functools.cache(self._accepts)

    def call(self, flags: str, function: str, *args: Any, timeout: float = JUDGE_SECONDS) -> Any:
        if flags not in self._sandboxes:
            self._sandboxes[flags] = Sandbox({"XLA_FLAGS": flags})
        try:
            return self._sandboxes[flags].call(
                function, *args, timeout=min(timeout, self.budget.left())
            )
        except Hung:
            self.budget.left()
            raise

    def _accepts(self, flags: str, option: tuple[str, Any]) -> bool:
        with contextlib.suppress(CallFailed):
            return bool(self.call(flags, "accepts", option))
        return False

    def close(self) -> None:
        for sandbox in self._sandboxes.values():
            sandbox.close()


@dataclass(frozen=True)
class Bench:
    """Compiles as the user's process did: with its rules, flags and options."""

    lab: Lab
    settings: Settings
    flags: str = ""
    options: tuple[tuple[str, Any], ...] = ()
    compile_seconds: float = JUDGE_SECONDS
    loop_seconds: float = 1.5

    @classmethod
    def like(cls, compiled: Compiled, lab: Lab, settings: Settings) -> Bench:
        options = tuple(compiled.options.items())
        return cls(lab, settings, compiled.xla_flags, options, max(lab.hang_after, _PATIENCE))

    def call(self, function: str, *args: Any, timeout: float = JUDGE_SECONDS) -> Any:
        return self.lab.call(self.flags, function, *args, timeout=timeout)

    def judge(self, case: Case, keep: Collection[Value] = ()) -> Judgement:
        """Raises Inconclusive."""
        started, seconds = time.monotonic(), min(JUDGE_SECONDS, self.lab.budget.left())
        evaluator = Evaluator(self._run_alone, seconds, self.loop_seconds)
        try:
            expected = evaluator.run(case, keep)
        except TooSlow:
            self.lab.budget.left()
            raise Inconclusive(f"too large: not evaluated in {JUDGE_SECONDS:.0f} s") from None
        except MemoryError:
            raise Inconclusive("too large: out of memory") from None
        return Judgement(expected, evaluator.kept, evaluator.unjudged, time.monotonic() - started)

    def values(self, case: Case) -> dict[Value, Array]:
        """Of the inputs and of all that the top level computes."""
        keep = {result for op in case.program.ops for result in op.results}
        return {**case.arguments, **self.judge(case, keep).kept}

    def run(self, case: Case, seconds: float = JUDGE_SECONDS) -> list[Array]:
        build = (case.program.text(), self.settings, self.options)
        self.call("build", *build, timeout=self.compile_seconds)
        outputs: list[Array] = self.call("execute", *build, case.inputs, timeout=seconds)
        return outputs

    def test(self, case: Case, judgement: Judgement | None = None) -> Failure | None:
        """How the compiler fails on the case, or None if it is right. Raises Inconclusive."""
        build, patience = (case.program.text(), self.settings, self.options), _PATIENCE
        try:
            self.call("build", *build, timeout=self.compile_seconds)
            judgement = judgement or self.judge(case)
            if not judgement.may_be_endless:
                patience += 10 * judgement.seconds
            outputs = self.call("execute", *build, case.inputs, timeout=patience)
        except Raised as error:
            message = str(error).partition(": ")[2].strip().partition("\n")[0][:300]
            if error.type_name == SafecastError.__name__:
                raise Inconclusive(f"could not be replayed ({message})") from None
            return Failure("error", message)
        except Died as death:
            return Failure("crash", describe_death(death.returncode, death.output))
        except Hung as hang:
            if judgement and judgement.may_be_endless:
                raise Inconclusive("a loop that may be endless") from None
            return Failure("hang", str(hang))
        return compare(judgement.expected, outputs)

    def passes(self, case: Case) -> bool:
        with contextlib.suppress(Inconclusive):
            return self.test(case) is None
        return False

    def interpreted(self, case: Case) -> list[Array] | None:
        """By the StableHLO reference interpreter, if it is quick enough and knows the ops."""
        ops = list(case.program.walk())
        work = sum(value.type.size for op in ops for value in (*op.operands, *op.results))
        if work <= _MOST_INTERPRETED_ELEMENTS:
            with contextlib.suppress(CallFailed):
                return list(
                    self.call("interpret", case.program.text(), case.inputs, timeout=_PATIENCE)
                )
        return None

    def op_by_op(self, case: Case) -> list[Array] | None:
        """By XLA, with one program for each op, and fusion and optimisation off."""
        known = case.arguments
        for op in case.program.ops:
            inputs = [known[value] for value in dict.fromkeys(op.inputs())]
            results = self._run_alone(op, inputs) if op.literal is None else [op.literal]
            if results is None:
                return None
            known.update(zip(op.results, results, strict=True))
        return [known[result] for result in case.program.results]

    def _run_alone(self, op: Op, inputs: Sequence[Array]) -> list[Array] | None:
        if can_replay(op):
            options = tuple(o for o in _UNOPTIMISED if self.lab.accepts(self.flags, o))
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


def describe_death(returncode: int, output: str) -> str:
    how = signal.strsignal(-returncode) if returncode < 0 else f"exit status {returncode}"
    said = re.search(r"(LLVM ERROR|Check failed|Fatal).*", output)
    return f"the process died ({how})" + (f": {said[0][:200]}" if said else "")
