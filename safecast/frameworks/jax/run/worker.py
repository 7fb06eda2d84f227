"""Puts a case to the compiler, in a sandbox, and to the judge."""

from __future__ import annotations

import contextlib
import math
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safecast import _clock
from safecast._errors import Inconclusive
from safecast.frameworks.jax.run.judge import (
    LONG_LOOP,
    Bounded,
    Evaluator,
    Rounding,
    TooSlow,
    exact_quotients,
    is_known,
    narrowed,
    rejected,
    unconfirmed_count,
    without_flips,
)
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.program import Block, BlockCase, Op, Value, arguments_of, lone
from safecast.frameworks.jax.run.sharding import Split
from safecast.frameworks.jax.run.switches import ONE_OP_UNOPTIMISED
from safecast.frameworks.jax.vocabulary import tagged
from safecast.guard.settings import Settings
from safecast.host import TARGET_VARIABLE
from safecast.judge import RIGHT, Case, Mismatch, OutputKey, Verdict
from safecast.sandbox import CallFailed, Hung, Raised
from safecast.sandbox.session import Session

JUDGE_SECONDS = 300.0
_PATIENCE = 10.0
_MOST_INTERPRETED_ELEMENTS = 100_000
_COMPILER = "safecast.frameworks.jax.run.compiler"
DEVICE_FLAG = "--xla_force_host_platform_device_count"
_SELF_CONTAINED = tagged("alone")
_PURE_CALLS = ("lapack_", "mhlo.", "ducc_", "dynamic_ducc_", "blas_", "ApproxTopK")
_NO_ROOM_ON_GPU = re.compile(r"RESOURCE_EXHAUSTED|out of memory|initialize backend", re.IGNORECASE)
"""The user's process may hold most of the card, or all."""
_accepted: dict[tuple[str, Any], bool] = {}


@dataclass(frozen=True)
class Build:
    """All that decides what the compiler makes of a program."""

    text: str
    settings: Settings
    options: tuple[tuple[str, Any], ...]
    mesh: tuple[int, ...]
    splits: tuple[Split | None, ...]
    """Of the parameters."""


@dataclass(frozen=True)
class Judgement:
    expected: list[Bounded]
    kept: dict[Value, Array]
    unjudged: dict[Op, str]
    seconds: float
    work: Mapping[Op, int]
    foreign_work: Mapping[Op, int]

    def stored(self, program: Block) -> list[Array]:
        pairs = zip(self.expected, program.results, strict=True)
        return [bound.stored(value.type.dtype) for bound, value in pairs]

    @property
    def may_be_endless(self) -> bool:
        return any(op.name == "while" for op in self.unjudged)


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    outputs: list[Array] | None = None
    expected: Sequence[Bounded] = ()


def can_replay(op: Op) -> bool:
    """False for what needs the user's process or several devices, such as a callback."""
    if op.name == "custom_call":
        return op.word("call_target_name").startswith(_PURE_CALLS)
    is_plain = is_known(op) or op.name in _SELF_CONTAINED or op.dialect == "chlo"
    return is_plain and all(can_replay(inner) for region in op.regions for inner in region.ops)


def compare(expected: Sequence[Bounded], outputs: Sequence[Array]) -> Verdict:
    mismatches, details = [], []
    for position, (want, got) in enumerate(zip(expected, outputs, strict=True)):
        key = OutputKey("result", position)
        if got.shape != want.value.shape:
            mismatches.append(Mismatch(key, "type"))
            details.append(f"got the shape {got.shape} where {want.value.shape} is right")
        elif (places := rejected(want, got)).size:
            ours, right, slack = (x.flat[places[0]] for x in (got, want.value, want.slack))
            mismatches.append(Mismatch(key, "value", places.size, complex(ours), complex(right)))
            shown = f"{right:.9g} ± {slack:.2g}" if 0 < slack < 1e300 else right
            count = f"{places.size} of {got.size} elements"
            details.append(f"{count} differ: got {ours} where {shown} is right")
    return Verdict("wrong result", details[0], tuple(mismatches)) if mismatches else RIGHT


@dataclass(frozen=True)
class Worker:
    """Compiles as the user's process did: with its rules, flags and options."""

    session: Session
    settings: Settings
    flags: str = ""
    options: tuple[tuple[str, Any], ...] = ()
    loop_seconds: float = 1.5
    device: str = "cpu"

    @property
    def compile_seconds(self) -> float:
        return max(self.session.hang_after, _PATIENCE)

    def call(
        self, function: str, *args: Any, timeout: float = JUDGE_SECONDS, devices: int = 1
    ) -> Any:
        """By its name in `compiler`, or as "module:name": this process need not import jax."""
        flags = self.flags
        if devices > 1 and self.device != "cpu":
            raise Inconclusive("a program on several GPUs is not replayed")
        if devices > max(map(int, re.findall(rf"{DEVICE_FLAG}=(\d+)", flags)), default=1):
            flags += f" {DEVICE_FLAG}={max(devices, 4)}"
        target = function if ":" in function else f"{_COMPILER}:{function}"
        env = {"XLA_FLAGS": flags.strip(), TARGET_VARIABLE: self.device}
        return self.session.call(target, *args, timeout=timeout, env=env, preload=_COMPILER)

    def with_program(
        self, function: str, program: Block, *args: Any, timeout: float = JUDGE_SECONDS
    ) -> Any:
        """Calls one of those that take a `Build` first."""
        splits = tuple(param.split for param in program.params)
        build = Build(program.text(), self.settings, self.options, program.mesh, splits)
        return self.call(function, build, *args, timeout=timeout, devices=math.prod(program.mesh))

    def accepts(self, option: tuple[str, Any]) -> bool:
        if option not in _accepted:
            try:
                _accepted[option] = self.call("accepts", option)
            except CallFailed:
                return False
        return _accepted[option]

    def judge(
        self, case: BlockCase, keep: Collection[Value] = (), rounding: Rounding | None = None
    ) -> Judgement:
        """Raises Inconclusive."""
        started, seconds = _clock.now(), min(JUDGE_SECONDS, self.session.time_left())
        evaluator = Evaluator(self._run_alone, seconds, self.loop_seconds, rounding, self.device)
        try:
            expected = evaluator.run(case, keep)
        except TooSlow:
            self.session.time_left()
            raise Inconclusive(f"too large: not evaluated in {JUDGE_SECONDS:.0f} s") from None
        except MemoryError:
            raise Inconclusive("too large: out of memory") from None
        seconds, work = _clock.now() - started, (evaluator.work, evaluator.foreign_work)
        return Judgement(expected, evaluator.kept, evaluator.unjudged, seconds, *work)

    def narrowed(
        self, case: BlockCase, judgement: Judgement, outputs: list[Array]
    ) -> list[Bounded]:
        """The bounds, narrowed by experiment where that shows `outputs` to be wrong."""
        if LONG_LOOP in judgement.unjudged.values():
            return judgement.expected
        patient = replace(self, loop_seconds=min(self.loop_seconds, 0.1 + 4 * judgement.seconds))
        bounds = narrowed(
            judgement.expected, outputs, lambda r: patient.judge(case, (), r).expected
        )
        divides = any(op.name == "divide" for op in case.program.walk())
        if divides and judgement.seconds < 1 and any(map(unconfirmed_count, bounds, outputs)):
            strict = patient.judge(case, (), exact_quotients).expected
            return list(map(without_flips, bounds, strict, outputs))
        return bounds

    def values(self, case: BlockCase) -> dict[Value, Array]:
        """Of the inputs and of all that the top level computes."""
        keep = {result for op in case.program.ops for result in op.results}
        return {**arguments_of(case), **self.judge(case, keep).kept}

    def run(self, case: BlockCase, seconds: float = JUDGE_SECONDS) -> list[Array]:
        self.with_program("build", case.program, timeout=self.compile_seconds)
        return list(self.with_program("execute", case.program, case.inputs, timeout=seconds))

    def test(self, case: BlockCase, judgement: Judgement | None = None) -> Verdict:
        """Raises Inconclusive."""
        return self.trial(case, judgement).verdict

    def passes(self, case: BlockCase) -> bool:
        with contextlib.suppress(Inconclusive):
            return not self.test(case).is_wrong
        return False

    def trial(
        self, case: BlockCase, judgement: Judgement | None = None, narrow: bool = True
    ) -> Trial:
        patience = _PATIENCE
        try:
            self.with_program("build", case.program, timeout=self.compile_seconds)
            judgement = judgement or self.judge(case)
            if not judgement.may_be_endless:
                patience += 10 * judgement.seconds
            outputs = self.with_program("execute", case.program, case.inputs, timeout=patience)
        except CallFailed as failure:
            is_about_gpu = self.device != "cpu" and _NO_ROOM_ON_GPU.search(str(failure))
            if is_about_gpu or (isinstance(failure, Raised) and failure.is_refusal):
                raise Inconclusive(f"could not be replayed ({failure.verdict.detail})") from None
            if isinstance(failure, Hung) and judgement and judgement.may_be_endless:
                raise Inconclusive("a loop that may be endless") from None
            return Trial(failure.verdict)
        expected = judgement.expected
        if not (verdict := compare(expected, outputs)).is_wrong and narrow:
            expected = self.narrowed(case, judgement, outputs)
            verdict = compare(expected, outputs)
        return Trial(verdict, outputs, expected)

    def interpreted(self, case: BlockCase) -> list[Array] | None:
        """By the StableHLO reference interpreter, if it is quick enough and knows the ops."""
        ops = list(case.program.walk())
        work = sum(value.type.size for op in ops for value in (*op.operands, *op.results))
        if work <= _MOST_INTERPRETED_ELEMENTS:
            with contextlib.suppress(CallFailed):
                text = case.program.on_one_device().text()
                return list(self.call("interpret", text, case.inputs, timeout=_PATIENCE))
        return None

    def op_by_op(self, case: BlockCase) -> list[Array] | None:
        """By XLA, with one program for each op, and fusion and optimisation off."""
        case = replace(case, program=case.program.on_one_device())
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
            options = tuple(o for o in ONE_OP_UNOPTIMISED if self.accepts(o))
            with contextlib.suppress(CallFailed):
                case = Case(lone(op).on_one_device(), tuple(inputs))
                return replace(self, options=options).run(case, _PATIENCE)
        return None

    def passes_that_act(self, program: Block) -> list[str]:
        """XLA's passes that change the program, and the one after the last, which may have died."""
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.suppress(CallFailed):
                self.with_program("passes_that_act", program, folder, timeout=self.compile_seconds)
            dumps = sorted(Path(folder).glob("*.after_*.txt"))
            texts = [path.read_text(errors="replace") for path in dumps]
        # Some releases dump after every pass, whether or not it has changed anything.
        steps = zip(dumps, texts, ["", *texts], strict=False)
        changing = " ".join(path.name for path, after, before in steps if after != before)
        last = " ".join(path.name for path in dumps[-2:])
        passes = re.findall(r"\.after_([\w-]+)", changing) + re.findall(r"\.before_([\w-]+)", last)
        return [
            name
            for name in dict.fromkeys(passes)
            if not name.startswith(("pipeline-", "optimizations"))
        ]
