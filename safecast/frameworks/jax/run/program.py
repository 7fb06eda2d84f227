"""A StableHLO program as plain values, with its calls inlined. Needs no jax to edit or print."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from safecast.frameworks.jax.ir.dtypes import is_float, mlir_text
from safecast.frameworks.jax.run.literals import Array, format_dense, parse_dense
from safecast.frameworks.jax.run.sharding import Split, mesh_text
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW
from safecast.judge import Case
from safecast.table import TensorType

CONSTRAINT = "sharding_constraint"
# Of their dimension numbers, in the order that lax takes them.
GATHER_FIELDS = (
    "offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims",
    "start_indices_batching_dims",
)  # fmt: skip
SCATTER_FIELDS = (
    "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims",
    "input_batching_dims", "scatter_indices_batching_dims",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Value:
    type: TensorType
    split: Split | None = None
    """Binding for a parameter and for a sharding constraint's result. Of others it is a guess."""


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attrs: Mapping[str, str] = field(default_factory=dict)
    """As MLIR prints them."""
    regions: tuple[Block, ...] = ()
    dialect: str = "stablehlo"
    line: str | None = None
    """In the user's source."""
    literal: Array | None = None
    """A constant's value."""
    is_inlined: bool = False
    """The user's program had it in a function of its own."""
    is_called: bool = False
    """It is printed in a function of its own, since some faults need a call."""

    def integers(self, name: str, default: Iterable[int] = ()) -> list[int]:
        """An attribute's integers, flattened. "a.b" is the field b of the attribute a."""
        attribute, _, part = name.partition(".")
        numbers = _integers(self.attrs.get(attribute, ""), part)
        return list(default if numbers is None else numbers)

    def word(self, name: str) -> str:
        """The last word of an attribute, such as an enum's value or a custom call's target."""
        return str(["", *re.findall(r"[\w.]+", self.attrs.get(name, ""))][-1])

    @property
    def label(self) -> str:
        return f"{self.name} {self.word('call_target_name')}".strip()

    def inputs(self) -> list[Value]:
        """The operands, and what the regions take from outside."""
        return [*self.operands, *(value for region in self.regions for value in region.captured())]

    def with_inputs(self, change: Callable[[Value], Value]) -> Op:
        regions = tuple(region.mapped(change) for region in self.regions)
        return replace(self, operands=tuple(map(change, self.operands)), regions=regions)


@functools.lru_cache(maxsize=4096)
def _integers(text: str, part: str) -> tuple[int, ...] | None:
    if part:
        found = re.search(rf"\b{part} = (\[.*?\]|\d+)", text)
        text = found[1] if found else ""
    if not text:
        return None
    if text.startswith("dense"):
        return tuple(int(number) for number in parse_dense(text).flat)
    words = re.findall(r"(?<!\w)-?\d+|true|false", text)
    return tuple(int({"true": "1", "false": "0"}.get(word, word)) for word in words)


@dataclass(frozen=True, eq=False)
class Block:
    params: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]

    def captured(self) -> list[Value]:
        return list(self._captured)

    @functools.cached_property
    def _captured(self) -> list[Value]:
        own = {*self.params, *(result for op in self.ops for result in op.results)}
        used = [*(value for op in self.ops for value in op.inputs()), *self.results]
        return [value for value in dict.fromkeys(used) if value not in own]

    @functools.cached_property
    def last_uses(self) -> dict[Op, list[Value]]:
        """For each op, the values that nothing needs after it."""
        last = {value: op for op in self.ops for value in (*op.inputs(), *op.results)}
        finished: dict[Op, list[Value]] = {op: [] for op in self.ops}
        for value in last.keys() - set(self.results):
            finished[last[value]].append(value)
        return finished

    @functools.cached_property
    def rounding_errors(self) -> dict[Op, tuple[int, str]]:
        """Each difference of a float and its round trip through another float type, with the
        latter's position and that type."""
        sources = {op.results[0]: op.operands[0] for op in self.ops if op.name == "convert"}
        return {
            op: (position, narrow.type.dtype)
            for op in self.ops
            if op.name == "subtract" and is_float(op.results[0].type.dtype)
            for position, trip in enumerate(op.operands)
            if (narrow := sources.get(trip)) and is_float(narrow.type.dtype)
            if sources.get(narrow) is op.operands[1 - position]
        }

    @functools.cached_property
    def mesh(self) -> tuple[int, ...]:
        """Empty for a program on one device."""
        bound = (*self.params, *(op.results[0] for op in self.walk() if op.name == CONSTRAINT))
        return next((value.split.mesh for value in bound if value.split), ())

    def walk(self, bodies: bool = False) -> Iterator[Op]:
        """Every op, in loops and branches too. With `bodies`, those in scalar bodies as well."""
        for op in self.ops:
            if bodies or op.name in CONTROL_FLOW:
                for region in op.regions:
                    yield from region.walk(bodies)
            yield op

    def producers(self) -> dict[Value, Op]:
        return {result: op for op in self.walk() for result in op.results}

    def op_count(self) -> int:
        return sum(op.name != "constant" for op in self.walk())

    def pruned(self, deep: bool = False) -> Block:
        """Without the ops that no result needs. Dead code in a loop may be a fault's cause."""
        needed, kept = set(self.results), []
        for op in reversed(self.ops):
            if needed.intersection(op.results):
                if deep and op.regions:
                    op = replace(op, regions=tuple(region.pruned(deep) for region in op.regions))
                kept.append(op)
                needed.update(op.inputs())
        return replace(self, ops=tuple(reversed(kept)))

    def mapped(
        self, change: Callable[[Value], Value], edit: Callable[[Op], Op] | None = None
    ) -> Block:
        """With `change` applied to each mention of a value, and `edit` to each op, at any depth."""

        def map_op(op: Op) -> Op:
            op = replace(
                op,
                operands=tuple(map(change, op.operands)),
                results=tuple(map(change, op.results)),
                regions=tuple(region.mapped(change, edit) for region in op.regions),
            )
            return edit(op) if edit else op

        ops = tuple(map(map_op, self.ops))
        return Block(tuple(map(change, self.params)), ops, tuple(map(change, self.results)))

    def spliced(self, old: Op, new: Sequence[Op], results: Sequence[Value]) -> Block:
        """With the ops `new` in the place of `old`, at any depth, and `results` for its results."""

        def splice(block: Block) -> Block:
            ops: list[Op] = []
            for op in block.ops:
                if op is old:
                    ops.extend(new)
                else:
                    ops.append(replace(op, regions=tuple(map(splice, op.regions))))
            return replace(block, ops=tuple(ops))

        renamed = dict(zip(old.results, results, strict=True))
        return splice(self).mapped(lambda value: renamed.get(value, value))

    def called_with(self, arguments: Sequence[Value]) -> Block:
        """A copy with values of its own, which uses `arguments` for the parameters."""
        renamed = {value: value for value in self.captured()}
        renamed.update(zip(self.params, arguments, strict=True))
        return self.mapped(lambda value: renamed.setdefault(value, replace(value)))

    def with_calls(self) -> Block:
        """With a call for each op that was inlined."""

        def called(op: Op) -> Op:
            return replace(op, is_called=op.is_inlined and op.name not in ("constant", CONSTRAINT))

        return self.mapped(lambda value: value, called)

    def with_splits(self, change: Callable[[Split], Split | None]) -> Block:
        """A constraint that is left without a split is dropped."""
        sources = {
            op.results[0]: op.operands[0]
            for op in self.walk()
            if op.name == CONSTRAINT and (split := op.results[0].split) and not change(split)
        }

        @functools.cache
        def changed(value: Value) -> Value:
            if value in sources:
                return changed(sources[value])
            return Value(value.type, value.split and change(value.split))

        def tidied(block: Block) -> Block:
            kept = (op for op in block.ops if op.results[0] not in sources)
            ops = (replace(op, regions=tuple(map(tidied, op.regions))) for op in kept)
            return replace(block, ops=tuple(ops))

        return tidied(self).mapped(changed)

    def on_one_device(self) -> Block:
        return self.with_splits(lambda split: None) if self.mesh else self

    def text(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        needs_mesh = any(op.name == CONSTRAINT for op in self.walk())
        return "\n".join([*[mesh_text(self.mesh)] * needs_mesh, *_Printer("main").functions(self)])


BlockCase: TypeAlias = Case[Block]


def case_of(ops: Iterable[Op], results: Iterable[Value], known: Mapping[Value, Array]) -> BlockCase:
    """What `results` need of `ops`. All else that they need becomes an input, from `known`."""
    body = Block((), tuple(ops), tuple(dict.fromkeys(results))).pruned()
    params = tuple(body.captured())
    return Case(replace(body, params=params), tuple(known[param] for param in params))


def arguments_of(case: BlockCase) -> dict[Value, Array]:
    return dict(zip(case.program.params, case.inputs, strict=True))


def constant(result: Value, literal: Array, line: str | None = None) -> Op:
    return Op("constant", (), (result,), line=line, literal=literal)


def constraint(operand: Value, split: Split, line: str | None) -> Op:
    return Op(CONSTRAINT, (operand,), (Value(operand.type, split),), dialect="sdy", line=line)


def lone(op: Op) -> Block:
    """A program of this op alone."""
    return Block(tuple(dict.fromkeys(op.inputs())), (op,), op.results)


class _Printer:
    """Writes MLIR's generic form, which is the same for every op and release."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._names: dict[Value, str] = {}
        self._numbers = itertools.count()
        self._callees: list[str] = []

    def functions(self, block: Block) -> list[str]:
        """The block's own, then those that it calls."""
        symbol = "@main" if self._name == "main" else f"private @{self._name}"
        header = f"func.func {symbol}({self._params(block)}) -> ({_types(block.results)})"
        return [f"{header} {{\n{self._body(block, 'func')}}}", *self._callees]

    def _call_of(self, op: Op) -> Op:
        name = f"{self._name.replace('main', 'callee')}_{len(self._callees)}"
        callee = lone(replace(op, is_called=False))
        self._callees += _Printer(name).functions(callee)
        return Op("call", callee.params, op.results, {"callee": f"@{name}"}, dialect="func")

    def _define(self, value: Value) -> str:
        name = self._names[value] = f"%v{next(self._numbers)}"
        return name

    def _use(self, values: Iterable[Value]) -> str:
        return ", ".join(self._names[value] for value in values)

    def _params(self, block: Block) -> str:
        return ", ".join(
            f"{self._define(param)}: {mlir_text(param.type)}" for param in block.params
        )

    def _body(self, block: Block, dialect: str) -> str:
        ops = "".join(map(self._op, block.ops))
        results = f"({self._use(block.results)}) : ({_types(block.results)})"
        return f'{ops}"{dialect}.return"{results} -> ()\n'

    def _op(self, op: Op) -> str:
        op = self._call_of(op) if op.is_called else op
        regions = ", ".join(
            f"{{\n^bb0({self._params(r)}):\n{self._body(r, 'stablehlo')}}}" for r in op.regions
        )
        attrs = op.attrs if op.literal is None else {"value": format_dense(op.literal)}
        if op.name == CONSTRAINT and (split := op.results[0].split):
            attrs = {"sharding": split.attribute()}
        return (
            f'{", ".join(map(self._define, op.results))} = "{op.dialect}.{op.name}"'
            f"({self._use(op.operands)}) {regions and f'({regions}) '}"
            f"{{{', '.join(f'{name} = {text}' for name, text in attrs.items())}}}"
            f" : ({_types(op.operands)}) -> ({_types(op.results)})\n"
        )


def _types(values: Iterable[Value]) -> str:
    return ", ".join(mlir_text(value.type) for value in values)
