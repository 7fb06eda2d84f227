"""Replaces the user's numbers by made-up ones, and drops what the fault does not need."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from safecast._errors import Inconclusive
from safecast.diagnose.shrink import Shrinker
from safecast.frameworks.torch.diagnose.shrink_steps import without_gradients
from safecast.frameworks.torch.run.program import (
    Operand,
    Storage,
    TorchCase,
    dense_strides,
    literal,
    operands_of,
    with_inputs,
    with_program,
)
from safecast.frameworks.torch.run.worker import Worker
from safecast.judge import Case

SMALL = "torch.randint(-4, 5, {shape})"
DISTINCT = "torch.randperm({length}).view({shape})"
_LONGEST_AXIS, _VECTOR = 40, 16
_LONGEST_INDEX = 64
_SCATTERING = re.compile(r"setitem|(index_copy|index_put|put|scatter)_?")


def among(values: list[float]) -> str:
    wide = ", dtype=torch.float64" * any(type(x) is float for x in values)
    return f"torch.tensor({literal(values)}{wide})[torch.randint({len(values)}, {{shape}})]"


_FLOATS = (
    SMALL,
    f"({DISTINCT} + 1)",
    "torch.rand({shape})",
    among([math.nan, math.inf, -math.inf, 1.0]),
    among([1e-8, 1e-6]),
    among([89.0, 1e9, 1e30, 3e38]),
)
_INTEGERS = ("torch.randint(2, {shape})", SMALL, f"({DISTINCT} + 1)", "torch.zeros({shape})")


def _recipes(memory: Storage) -> tuple[str, ...]:
    return _FLOATS if "float" in memory.dtype or "complex" in memory.dtype else _INTEGERS


def _with_memories(case: TorchCase, new: Mapping[Storage, Storage]) -> TorchCase:
    operands = operands_of(case).items()
    return with_inputs(
        case, {n: replace(x, memory=new.get(x.memory, x.memory)) for n, x in operands}
    )


def _made_up(memory: Storage, recipe: str, is_private: bool = False) -> Storage:
    return Storage(memory.dtype, memory.length, recipe=recipe, is_private=is_private)


def _stored(case: TorchCase) -> list[Storage]:
    return list({x.memory: None for x in operands_of(case).values() if not x.memory.recipe})


def make_up_values(worker: Worker, shrinker: Shrinker) -> None:
    """The code is compiled by now, so each try is quick."""
    scatters = any(_SCATTERING.fullmatch(step.op) for step in shrinker.case.program.steps)

    def recipes(memory: Storage) -> tuple[str, ...]:
        """What a scatter gives is undefined if an index comes twice."""
        return (DISTINCT,) if scatters and memory.dtype == "int64" else _recipes(memory)

    everything = {m: _made_up(m, recipes(m)[0]) for m in _stored(shrinker.case)}
    shrinker.attempt(_with_memories(shrinker.case, everything))
    for memory in _stored(shrinker.case):
        for new in _stand_ins(worker, memory, recipes(memory)):
            if shrinker.attempt(_with_memories(shrinker.case, {memory: new})):
                break


def _stand_ins(worker: Worker, memory: Storage, recipes: Sequence[str]) -> Iterator[Storage]:
    yield from (_made_up(memory, recipe) for recipe in recipes)
    if memory.length > _LONGEST_INDEX and recipes == _recipes(memory):
        with contextlib.suppress(Exception):  # complex numbers have no order
            yield _made_up(memory, among(worker.call("run.tensors:extremes", memory)), True)


def holds_users_data(case: TorchCase) -> bool:
    """A few indices are part of the program, as its shapes are."""
    memories = [x.memory for x in operands_of(case).values() if x.memory.is_private]
    return any(_recipes(m) is _FLOATS or m.length > _LONGEST_INDEX for m in memories)


def simplify(shrinker: Shrinker) -> None:
    usual = {"is_dynamic": False, "autocast": None, "options": (), "memory_budget": 1.0}
    for key, value in {**usual, "threads": 1}.items():
        shrinker.attempt(with_program(shrinker.case, **{key: value}))
    for option in shrinker.case.program.options:
        others = tuple(x for x in shrinker.case.program.options if x != option)
        shrinker.attempt(with_program(shrinker.case, options=others))
    if not shrinker.attempt(without_gradients(shrinker.case)):
        # As a probe has it.
        floats = {n: x for n, x in operands_of(shrinker.case).items() if "float" in x.memory.dtype}
        if any(x.needs_gradient for x in floats.values()):
            leaves = {n: replace(x, needs_gradient=True, is_leaf=True) for n, x in floats.items()}
            shrinker.attempt(with_inputs(shrinker.case, leaves))
    free = {n: replace(x, static_axes=()) for n, x in operands_of(shrinker.case).items()}
    shrinker.attempt(with_inputs(shrinker.case, free))
    for name, x in operands_of(shrinker.case).items():
        if x.memory.recipe and not _owns_plainly(shrinker.case, x):
            for order in (None, _order(x)):
                if shrinker.attempt(with_inputs(shrinker.case, {name: _dense(x, x.shape, order)})):
                    break


def _owns_plainly(case: TorchCase, x: Operand) -> bool:
    return x.is_plain and sum(y.memory is x.memory for y in operands_of(case).values()) == 1


def _order(x: Operand) -> list[int]:
    return sorted(range(len(x.shape)), key=lambda axis: (x.stride[axis], -axis))


def _dense(x: Operand, shape: tuple[int, ...], order: list[int] | None) -> Operand:
    memory = replace(x.memory, length=math.prod(shape))
    return replace(x, memory=memory, shape=shape, stride=dense_strides(shape, order), offset=0)


def shorten_axes(worker: Worker, shrinker: Shrinker) -> None:
    """All axes of one length at a time, with the numbers in the code that equal it."""
    lengths = {n for x in operands_of(shrinker.case).values() for n in x.shape}
    for length in sorted((n for n in lengths if n > _LONGEST_AXIS), reverse=True):
        for new in (4, _VECTOR + length % _VECTOR):
            with contextlib.suppress(Inconclusive):
                case = _resized(shrinker.case, length, new)
                program = worker.call("annotated", case)
                if shrinker.attempt(Case(program, case.inputs)):
                    break


def _resized(case: TorchCase, old: int, new: int) -> TorchCase:
    changed = {}
    for name, x in operands_of(case).items():
        if old in x.shape:
            changed[name] = _dense(x, tuple(new if n == old else n for n in x.shape), _order(x))
            if not x.memory.recipe:
                raise Inconclusive("it needs its own data")
    steps = (
        replace(step, code=re.sub(rf"(?<![\w.]){old}(?![\w.])", str(new), step.code))
        for step in case.program.steps
    )
    return with_program(with_inputs(case, changed), steps=tuple(steps))
