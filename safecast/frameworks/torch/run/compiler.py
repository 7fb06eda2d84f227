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
from safecast._errors import Inconclusive, error_summary
from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.guard import probe
from safecast.frameworks.torch.run import kernels, tensors
from safecast.frameworks.torch.run.call_judge import CallJudge, is_compilers
from safecast.frameworks.torch.run.observing import observe
from safecast.frameworks.torch.run.program import Program, TorchCase, literal, operands_of
from safecast.frameworks.torch.run.snapshot import Snapshot, copies
from safecast.frameworks.torch.run.worker import RaisesUncompiled
from safecast.guard.settings import Settings
from safecast.judge import OutputKey, Verdict

_LONGEST_EXPECTATION, _SEED = 4096, 1729
_settings: Settings | None = None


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
    if devices.target() != devices.CPU:
        torch.backends.cuda.matmul.allow_tf32 = program.uses_tf32
    with (
        devices.on_target(),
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


def snapshot_of(case: TorchCase) -> Snapshot:
    autocast, device = case.program.autocast, devices.target()
    autocasts = {device.type: getattr(torch, autocast)} if autocast else {}
    # Not the generator's own state, from which a backward pass that draws again would draw alike.
    state = devices.generator_of(device).clone_state().manual_seed(_SEED).get_state()
    return Snapshot(tensors.unpacked(case), autocasts=autocasts, device=device, random_state=state)


def _judge(case: TorchCase, *, draws_as_inductor: bool = True) -> CallJudge:
    try:
        graph = graph_of(case.program)
        return CallJudge(graph, snapshot_of(case), "made up", draws_as_inductor=draws_as_inductor)
    except Exception as error:
        if type(error) is NotImplementedError or not is_compilers(error):
            raise Inconclusive(error_summary(error)) from None
        raise RaisesUncompiled(f"its replay raises uncompiled: {error_summary(error)}") from None


def test(case: TorchCase, backend: str = "inductor") -> Verdict:
    program = case.program
    with surroundings(program):
        if not program.is_compiled:
            ops = [step.op for step in program.steps]
            return kernels.judge(function_of(program), tensors.unpacked(case), ops)
        judge = _judge(case)
        verdict = judge.try_out(compiled(case, backend))
        if judge.is_random and verdict.kind not in ("right", "error"):
            # A replay of the draws in another order looks like a fault.
            torch.compiler.reset()
            judge = _judge(case, draws_as_inductor=False)
            verdict = judge.try_out(compiled(case, backend, fallback_random=True))
            if verdict.kind == "right":
                raise Inconclusive("its random draws cannot be repeated without the compiler")
    if verdict.kind == "undecided" or (judge.error and private.is_dynamos_refusal(judge.error)):
        raise Inconclusive(verdict.detail)
    if judge.error:
        text = error_summary(judge.error)
        # Inductor's own words are the same for all C++ that does not compile.
        cause = re.findall(r":\d+: error(: .{,100})", str(judge.error))
        return Verdict("error", (text.partition(": ")[2] or text) + "".join(cause[:1]))
    return verdict


def test_outputs(case: TorchCase, outputs: Sequence[Any]) -> Verdict:
    """Those that the user's own process got."""
    with surroundings(case.program):
        judge = _judge(case)
        if judge.is_random:
            return Verdict("unchecked", "its draws are not known")
        values = {
            OutputKey("result", n): tensors.elements(x.memory)
            .to(devices.target())
            .as_strided(x.shape, x.stride, x.offset)
            for n, x in enumerate(outputs)
            if x is not None
        }
        return judge.compare(values)


def expected(case: TorchCase) -> str:
    """The right results of an eager kernel, in words."""
    right = kernels.reference(function_of(case.program), tensors.unpacked(case))
    if sum(x.numel() for x in right) > _LONGEST_EXPECTATION:
        raise Inconclusive("its results are too many to write down")
    listed = ", ".join(f"torch.tensor({literal(x.tolist())})" for x in right)
    return listed if len(right) == 1 else f"[{listed}]"


def is_random(case: TorchCase) -> bool:
    with surroundings(case.program):
        return case.program.is_compiled and _judge(case).is_random


def values_of(case: TorchCase, wanted: Collection[str], start: int) -> dict[str, Any]:
    """Packed as they are before the step `start`, or else as soon as they are there."""
    program = case.program
    found: dict[str, Any] = {}
    with surroundings(program):
        snapshot, names = snapshot_of(case), tensors.namespace()
        exec(program.helpers, names)
        names.update(zip(program.params, copies(snapshot.arguments)[0], strict=True))
        with snapshot.modes(), snapshot.casting():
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
        function, snapshot = compiled(case), snapshot_of(case)
        if case.program.is_compiled:
            values = list(observe(function, snapshot, "made up").values.values())
        else:
            values = kernels.results_of(function, snapshot.arguments)
        return [tensors.packed([x.detach().contiguous().clone()])[0].memory.data for x in values]


def seconds(case: TorchCase) -> float:
    with surroundings(case.program):
        function, snapshot = compiled(case), snapshot_of(case)
        inputs = copies(snapshot.arguments)[0]
        with snapshot.casting():
            function(*inputs)
            return statistics.median(timeit.repeat(lambda: function(*inputs), repeat=9, number=1))


def bisected(case: TorchCase) -> tuple[str, str, str] | None:
    def is_right() -> bool:
        with contextlib.suppress(Inconclusive):
            return not test(case).is_wrong
        return False

    return private.bisect_compiler(is_right)
