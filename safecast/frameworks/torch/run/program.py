"""A torch program as lines of Python. The same text is run, and becomes probe and reproducer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from safecast.judge import Case

IMPORTS = {
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "aten": "aten = torch.ops.aten",
    "resolve_name": "from pkgutil import resolve_name",
}
"""Each name that a program may use, and what brings it in."""
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
"""Its reference is written out, and has the kernel's first result but not its second."""
_VALUE = re.compile(r"\bv\d+\b")


def values_in(code: str) -> list[str]:
    return list(dict.fromkeys(_VALUE.findall(code)))


def renamed(code: str, names: Mapping[str, str]) -> str:
    return _VALUE.sub(lambda found: names.get(found[0], found[0]), code)


def literal(value: Any) -> str:
    """Of a number, or of nested lists of numbers."""
    return re.sub(r"\b(nan|inf)\b", r"torch.\1", repr(value))


@dataclass(frozen=True)
class Statement:
    op: str
    code: str
    name: str = ""
    """What the result is assigned to. Without one, `code` is a statement."""
    kind: str = "tensor"
    """Of the result: "tensor", "number" or "other"."""
    dtypes: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    has_effect: bool = False
    line: str | None = field(default=None, compare=False)

    @property
    def text(self) -> str:
        return f"{self.name} = {self.code}" if self.name else self.code

    @property
    def uses(self) -> list[str]:
        return values_in(self.code)


@dataclass(frozen=True)
class Program:
    params: tuple[str, ...]
    steps: tuple[Statement, ...]
    results: tuple[str, ...]
    """Expressions."""
    helpers: str = ""
    """The functions that its branches, loops and checkpoints call."""
    is_compiled: bool = True
    is_dynamic: bool = False
    autocast: str | None = None
    options: tuple[tuple[str, Any], ...] = ()
    """Inductor's."""
    memory_budget: float = 1.0
    threads: int = 1
    uses_tf32: bool = False

    @property
    def body(self) -> list[str]:
        return [step.text for step in self.steps]

    @property
    def returned(self) -> str:
        return f"[{', '.join(self.results)}]"

    def function(self, name: str = "f") -> str:
        lines = "".join(f"    {line}\n" for line in (*self.body, f"return {self.returned}"))
        return f"def {name}({', '.join(self.params)}):\n{lines}"


@dataclass(frozen=True, eq=False)
class Storage:
    """Operands that overlap have the same one."""

    dtype: str
    length: int
    data: bytes = b""
    recipe: str = ""
    """In place of data, an expression that makes it up, with {shape} and {length}."""
    is_private: bool = True


@dataclass(frozen=True)
class Operand:
    """A tensor among a program's inputs. The other inputs are plain numbers."""

    memory: Storage
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0
    needs_gradient: bool = False
    is_leaf: bool = True
    static_axes: tuple[int, ...] = ()
    """Those that a dynamic program does not take for dynamic."""

    @property
    def is_plain(self) -> bool:
        """It is all of its memory, in order."""
        is_whole = math.prod(self.shape) == self.memory.length
        return is_whole and (self.offset, self.stride) == (0, dense_strides(self.shape))


TorchCase = Case[Program]


def dense_strides(shape: Sequence[int], order: Iterable[int] | None = None) -> tuple[int, ...]:
    """`order` has the axes, the fastest first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def operands_of(case: TorchCase) -> dict[str, Operand]:
    pairs = zip(case.program.params, case.inputs, strict=True)
    return {name: x for name, x in pairs if isinstance(x, Operand)}


def with_inputs(case: TorchCase, changed: Mapping[str, Any]) -> TorchCase:
    pairs = zip(case.program.params, case.inputs, strict=True)
    return Case(case.program, tuple(changed.get(name, x) for name, x in pairs))


def with_program(case: TorchCase, **changes: Any) -> TorchCase:
    return Case(replace(case.program, **changes), case.inputs)


def input_lines(case: TorchCase, stored: Callable[[Storage], str]) -> Iterator[str]:
    """Assignments that make the inputs. `stored` gives an expression for a memory's data."""
    memories = [operand.memory for operand in operands_of(case).values()]
    shared: dict[Storage, str] = {}

    def made(memory: Storage, shape: tuple[int, ...]) -> str:
        if memory.recipe:
            text = memory.recipe.format(shape=shape, length=memory.length)
            return f"{text}.to(torch.{memory.dtype})"
        return stored(memory) + f".view({shape})" * (len(shape) != 1)

    for name, x in zip(case.program.params, case.inputs, strict=True):
        if not isinstance(x, Operand):
            yield f"{name} = {literal(x)}"
            continue
        if memories.count(x.memory) > 1 and x.memory not in shared:
            shared[x.memory] = f"base{len(shared)}"
            yield f"{shared[x.memory]} = {made(x.memory, (x.memory.length,))}"
        if x.is_plain and x.memory not in shared:
            yield f"{name} = {made(x.memory, x.shape)}"
        else:
            base = shared.get(x.memory) or made(x.memory, (x.memory.length,))
            yield f"{name} = {base}.as_strided({x.shape}, {x.stride}, {x.offset})"


def pruned(case: TorchCase) -> TorchCase:
    """Without the steps and inputs that nothing needs."""
    program, kept = case.program, []
    needed = set(values_in(program.returned))
    for step in reversed(program.steps):
        if step.has_effect or step.name in needed:
            kept.append(step)
            needed.update(step.uses)
    inputs = {n: x for n, x in zip(program.params, case.inputs, strict=True) if n in needed}
    steps = tuple(reversed(kept))
    helpers = program.helpers if any("part_" in step.code for step in steps) else ""
    program = replace(program, params=tuple(inputs), steps=steps, helpers=helpers)
    return Case(program, tuple(inputs.values()))
