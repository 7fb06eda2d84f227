"""Removes steps. A compile takes seconds, so the large cuts come first."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace

from safecast._errors import Inconclusive
from safecast.diagnose.shrink import Shrinker
from safecast.frameworks.torch.run.program import (
    Program,
    TorchCase,
    operands_of,
    pruned,
    renamed,
    values_in,
    with_inputs,
    with_program,
)
from safecast.frameworks.torch.run.worker import Worker
from safecast.judge import Case

_FEW = 12


def shrink_steps(worker: Worker, shrinker: Shrinker) -> None:
    if not shrinker.case.program.is_compiled and len(shrinker.case.program.steps) < 2:
        return
    first = shrinker.failure.mismatches[:1]
    if not any(m.output.kind == "gradient" or m.aspect == "differentiability" for m in first):
        shrinker.attempt(without_gradients(shrinker.case))
    _keep_the_wrong_result(shrinker)
    with contextlib.suppress(Inconclusive):
        _try_the_first_wrong_step(worker, shrinker)
    size = len(shrinker.case.program.steps) // 2
    while size > 1:
        _remove_runs(worker, shrinker, size)
        size = min(size, len(shrinker.case.program.steps)) // 2
    before = None
    while before is not shrinker.case:
        before = shrinker.case
        shrinker.repeat(_fewer_results)
        _remove_runs(worker, shrinker, 1)
        shrinker.repeat(_bypasses)


def without_gradients(case: TorchCase) -> TorchCase:
    plain = {
        n: replace(x, needs_gradient=False, is_leaf=True) for n, x in operands_of(case).items()
    }
    return with_inputs(case, plain)


def _keep_the_wrong_result(shrinker: Shrinker) -> None:
    case, wrong = shrinker.case, shrinker.failure.wrong_results
    results = case.program.results
    if wrong and len(results) > 1 and wrong[0] < len(results):
        shrinker.attempt(pruned(with_program(case, results=(results[wrong[0]],))))


def _try_the_first_wrong_step(worker: Worker, shrinker: Shrinker) -> None:
    """Two compiles find a fault that lies in one op, and not in what is fused with it."""
    case, steps = shrinker.case, shrinker.case.program.steps
    if not shrinker.failure.wrong_results or len(steps) < 4:
        return
    places = [n for n, step in enumerate(steps) if step.kind == "tensor"]
    exposed = with_program(case, results=tuple(steps[n].name for n in places))
    if wrong := worker.test(exposed).wrong_results:
        first = places[wrong[0]]
        only = with_program(case, results=(steps[first].name,))
        others = [n for n in range(len(steps)) if n != first]
        shrinker.attempt(_without(worker, only, others))


def _remove_runs(worker: Worker, shrinker: Shrinker, size: int) -> None:
    """From the end, so that the places of the earlier steps hold."""
    end = len(shrinker.case.program.steps)
    while end > 0:
        start = max(end - size, 0) if end - size >= size / 2 else 0
        if start or end < len(shrinker.case.program.steps):
            with contextlib.suppress(Inconclusive):
                shorter = _without(worker, shrinker.case, range(start, end))
                if shrinker.attempt(shorter):
                    _keep_the_wrong_result(shrinker)
        end = min(start, len(shrinker.case.program.steps))


def _without(worker: Worker, case: TorchCase, places: Collection[int]) -> TorchCase:
    """What the steps gave becomes inputs, and what they read becomes results."""
    program = case.program
    needed: set[str] = set()
    kept: list[int] = []
    for n, step in reversed(list(enumerate(program.steps))):
        is_no_input = step.kind == "other" and step.name in needed
        if n not in places or is_no_input:
            kept.insert(0, n)
            needed.update(step.uses)
    steps = tuple(program.steps[n] for n in kept)
    gone = [step for n, step in enumerate(program.steps) if n not in kept]
    if not (steps and gone):
        raise Inconclusive("nothing to remove")
    lost, read = {s.name for s in gone}, {name for s in gone for name in s.uses}
    results = [x for x in program.results if lost.isdisjoint(values_in(x))]
    results += [s.name for s in steps if s.kind == "tensor" and s.name in read - {*results}]
    inputs = dict(zip(program.params, case.inputs, strict=True))
    wanted = needed & lost
    if wanted or any(step.has_effect for step in gone):
        # Together, since a view must keep its place in the memory of what it views.
        is_shared = any(step.has_effect for step in program.steps)
        wanted |= needed & inputs.keys() if is_shared else set()
        inputs |= worker.call("values_of", case, sorted(wanted), kept[0])
    program = replace(program, params=tuple(inputs), steps=steps, results=tuple(results))
    return pruned(Case(program, tuple(inputs.values())))


def _fewer_results(case: TorchCase) -> Iterator[TorchCase]:
    results = case.program.results
    half = len(results) // 2
    choices = [results[half:], results[:half]] if half else []
    if 2 < len(results) <= _FEW:
        choices += [results[:n] + results[n + 1 :] for n in range(len(results))]
    return (pruned(with_program(case, results=choice)) for choice in choices)


def _bypasses(case: TorchCase) -> Iterator[TorchCase]:
    """An op between two that matter gives way to an operand of its own type."""
    program = case.program
    types = {n: (x.memory.dtype, x.shape) for n, x in operands_of(case).items()}
    types |= {s.name: (s.dtypes[-1], s.shape) for s in program.steps if s.dtypes}
    for step in program.steps if len(program.steps) <= 2 * _FEW else ():
        alike = [name for name in step.uses if types.get(name) == types.get(step.name, ())]
        if alike and step.kind == "tensor" and len(program.steps) > 1:
            yield pruned(Case(_substituted(program, step.name, alike[0]), case.inputs))


def _substituted(program: Program, old: str, new: str) -> Program:
    steps = (replace(s, code=renamed(s.code, {old: new})) for s in program.steps if s.name != old)
    results = (renamed(result, {old: new}) for result in program.results)
    return replace(program, steps=tuple(steps), results=tuple(results))
