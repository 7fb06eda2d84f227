"""Runs in a sandbox: compiles a case, runs it and judges it."""

from __future__ import annotations

import contextlib
import pkgutil
import re
import statistics
import timeit
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from safecast import probing
from safecast.diagnose.model import Failure, Inconclusive
from safecast.frameworks.torch import private, probe
from safecast.frameworks.torch.diagnose import kernels, tensors
from safecast.frameworks.torch.diagnose.program import Program, TorchCase, literal, operands_of
from safecast.frameworks.torch.self_check.judge import Appraisal, Arbiter, is_compilers, summary
from safecast.frameworks.torch.self_check.moment import Moment, copies
from safecast.frameworks.torch.self_check.observing import Spot, observe
from safecast.guard.settings import Settings

_LONGEST_EXPECTATION = 4096
_settings: Settings | None = None


class Invalid(Exception):
    """The program raises without the compiler."""


def under(settings: Settings, name: str, *arguments: Any) -> Any:
    """Calls a function, "module:name", under a guard of those settings."""
    global _settings
    if settings != _settings:
        _settings = None
        probing.guard_with(settings)
        _settings = settings
    return pkgutil.resolve_name(name)(*arguments)


@contextlib.contextmanager
def surroundings(program: Program) -> Iterator[None]:
    torch.compiler.reset()
    torch.set_num_threads(program.threads)
    with (
        warnings.catch_warnings(),
        private.inductor_settings({"compile_threads": 1}),
        private.autograd_settings(activation_memory_budget=program.memory_budget),
        private.no_autograd_cache(),  # it would serve code for overlapping inputs to separate ones
        torch.enable_grad(),
        probe.nan_in_new_memory() if not program.is_compiled else contextlib.nullcontext(),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "safecast is NOT guarding")  # half a cure is none
        yield


def function_of(program: Program) -> Callable[..., Any]:
    names = tensors.namespace()
    exec(f"{program.helpers}\n{program.function()}", names)
    function: Callable[..., Any] = names["f"]
    return function


def graph_of(program: Program) -> Any:
    """For the judge, which tells ops by their names: each step is a function of its own."""
    names, graph = tensors.namespace(), torch.fx.Graph()
    exec(program.helpers, names)
    values = {name: graph.placeholder(name) for name in program.params}

    def add(op: str, uses: Sequence[str], body: str) -> Any:
        exec(f"def step({', '.join(uses)}):\n    {body}", names)
        names["step"].__name__ = op
        return graph.call_function(names["step"], tuple(values[name] for name in uses))

    for step in program.steps:
        values[step.name] = add(
            step.op, step.uses, f"return {step.code}" if step.name else step.code
        )
    graph.output(add("results", list(filter(None, values)), f"return {program.returned}"))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def compiled(case: TorchCase, backend: str = "inductor", **options: Any) -> Callable[..., Any]:
    program = case.program
    function = function_of(program)
    if not program.is_compiled:
        return function
    options = private.known_options({**dict(program.options), **options})
    given = {"options": options} if options and backend == "inductor" else {}
    function = torch.compile(function, backend=backend, dynamic=program.is_dynamic, **given)
    axes = {program.params.index(name): x.static_axes for name, x in operands_of(case).items()}

    def call(*inputs: Any) -> Any:
        for position, static in axes.items() if program.is_dynamic else ():
            for axis in static:
                private.mark_static(inputs[position], axis)
        return function(*inputs)

    return call


def moment_of(case: TorchCase) -> Moment:
    autocast = case.program.autocast
    return Moment(tensors.unpacked(case), autocast=autocast and getattr(torch, autocast))


def _arbiter(case: TorchCase, *, draws_as_inductor: bool = True) -> Arbiter:
    try:
        graph = graph_of(case.program)
        return Arbiter(graph, moment_of(case), "made up", draws_as_inductor=draws_as_inductor)
    except Exception as error:
        if type(error) is NotImplementedError or not is_compilers(error):
            raise Inconclusive(summary(error)) from None
        raise Invalid(summary(error)) from None


def test(case: TorchCase, backend: str = "inductor") -> Failure | None:
    program = case.program
    with surroundings(program):
        if not program.is_compiled:
            return _test_kernels(case)
        arbiter = _arbiter(case)
        ruling = arbiter.try_out(compiled(case, backend))
        if arbiter.is_random and ruling.verdict != "right" and not ruling.error:
            # A replay of the draws in another order looks like a fault.
            torch.compiler.reset()
            twin = compiled(case, backend, fallback_random=True)
            ruling = _arbiter(case, draws_as_inductor=False).try_out(twin)
            if ruling.verdict == "right":
                raise Inconclusive("its random draws cannot be repeated without the compiler")
        return _failure(ruling)


def _test_kernels(case: TorchCase) -> Failure | None:
    inputs, ops = tensors.unpacked(case), [step.op for step in case.program.steps]
    try:
        return kernels.judge(function_of(case.program), inputs, ops)
    except ValueError as error:
        raise Invalid(str(error)) from None


def _failure(ruling: Appraisal) -> Failure | None:
    if ruling.verdict == "undecided" or (ruling.error and private.is_dynamos_refusal(ruling.error)):
        raise Inconclusive(ruling.detail)
    if ruling.error:
        text = summary(ruling.error)
        # Inductor's own words are the same for all C++ that does not compile.
        cause = re.findall(r":\d+: error(: .{,100})", str(ruling.error))
        return Failure("error", (text.partition(": ")[2] or text) + "".join(cause[:1]))
    if ruling.verdict == "right":
        return None
    is_result = ruling.spot and ruling.spot.kind == "result"
    wrong = (ruling.spot.number,) if ruling.spot and is_result else ()
    return Failure("wrong result", ruling.detail, wrong)


def test_outputs(case: TorchCase, outputs: Sequence[Any]) -> Failure | None:
    """Those that the user's own process got."""
    with surroundings(case.program):
        arbiter = _arbiter(case)
        if arbiter.is_random:
            return None
        values = {
            Spot("result", n): tensors.elements(x.memory).as_strided(x.shape, x.stride, x.offset)
            for n, x in enumerate(outputs)
            if x is not None
        }
        ruling = arbiter.compare(values)
        return _failure(ruling) if ruling.verdict == "wrong" else None


def expected(case: TorchCase) -> str:
    """The right results of an eager kernel, in words."""
    right = kernels.reference(function_of(case.program), tensors.unpacked(case))
    if sum(x.numel() for x in right) > _LONGEST_EXPECTATION:
        raise Inconclusive("its results are too many to write down")
    listed = ", ".join(f"torch.tensor({literal(x.tolist())})" for x in right)
    return listed if len(right) == 1 else f"[{listed}]"


def is_random(case: TorchCase) -> bool:
    with surroundings(case.program):
        return case.program.is_compiled and _arbiter(case).is_random


def values_of(case: TorchCase, wanted: Collection[str], start: int) -> dict[str, Any]:
    """Packed as they are before the step `start`, or else as soon as they are there."""
    program = case.program
    found: dict[str, Any] = {}
    with surroundings(program):
        moment, names = moment_of(case), tensors.namespace()
        exec(program.helpers, names)
        names.update(zip(program.params, copies(moment.arguments)[0], strict=True))
        with moment.modes(), moment.casting():
            for n, step in enumerate((*program.steps, None)):
                due = [x for x in wanted if n >= start and x in names and x not in found]
                with torch.enable_grad():
                    found.update(zip(due, tensors.packed([names[x] for x in due]), strict=True))
                if step is None or len(found) == len(wanted):
                    break
                exec(step.text, names)
    return found


def annotated(case: TorchCase) -> Program:
    """Its program, with what each step gives on these inputs."""
    program = case.program
    with surroundings(program):
        names, steps = tensors.namespace(), []
        names.update(zip(program.params, copies(tensors.unpacked(case))[0], strict=True))
        for step in program.steps:
            exec(step.text, names)
            operands = [names[name] for name in step.uses]
            steps.append(replace(step, **tensors.annotation(names.get(step.name), operands)))
    return replace(program, steps=tuple(steps))


def bits(case: TorchCase) -> list[bytes]:
    """Of all that one call gives and changes."""
    with surroundings(case.program):
        function, moment = compiled(case), moment_of(case)
        if case.program.is_compiled:
            values = list(observe(function, moment, "made up").values.values())
        else:
            values = kernels.results_of(function, moment.arguments)
        return [tensors.packed([x.detach().contiguous().clone()])[0].memory.data for x in values]


def seconds(case: TorchCase) -> float:
    with surroundings(case.program):
        function, moment = compiled(case), moment_of(case)
        inputs = copies(moment.arguments)[0]
        with moment.casting():
            function(*inputs)
            return statistics.median(timeit.repeat(lambda: function(*inputs), repeat=9, number=1))


def bisected(case: TorchCase) -> tuple[str, str, str] | None:
    def is_right() -> bool:
        with contextlib.suppress(Inconclusive, Invalid):
            return test(case) is None
        return False

    return private.bisect_compiler(is_right)


def run_probe(text: dict[str, Any]) -> str | None:
    return probe.run_probe(text)
