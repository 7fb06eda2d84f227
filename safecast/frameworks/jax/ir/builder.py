"""Lets a remedy write StableHLO as array expressions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.dtypes import bits, is_complex, is_float, mlir_text, type_of
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import CURED_BY, cured_by, name_of
from safecast.table import TensorType

Operand: TypeAlias = "Tensor | float"


def mlir_type(tensor: TensorType) -> Any:
    return ir.Type.parse(mlir_text(tensor))


def integer_array(numbers: Iterable[int]) -> Any:
    return ir.DenseI64ArrayAttr.get(list(numbers))


class Site:
    """A matched op, and the place where its remedy builds: before it, unless told otherwise."""

    def __init__(self, graph: Graph, op: ir.Operation, rule_id: str) -> None:
        self.graph, self.op, self._rule_id = graph, op, rule_id
        self.name = name_of(op)
        self._mark = ir.StringAttr.get(" ".join([*cured_by(op), rule_id]))
        self._before = op
        self._after: Any = None
        self.is_replaced = False

    @property
    def operands(self) -> list[Tensor]:
        return [Tensor(self, value) for value in self.op.operands]

    @property
    def result_type(self) -> TensorType:
        return type_of(self.op.results[0])

    def at(self, op: ir.Operation) -> Site:
        """Another op that the same rule changes."""
        return Site(self.graph, op, self._rule_id)

    def build_before(self, op: ir.Operation) -> None:
        self._before, self._after = op, None

    def build_after(self, op: ir.Operation) -> None:
        self._before = self._after = op

    @contextlib.contextmanager
    def building_in(self, block: Any) -> Iterator[None]:
        place = self._before, self._after
        self._before, self._after = block, None
        yield
        self._before, self._after = place

    def create_op(
        self,
        name: str,
        results: Sequence[Any],
        operands: Sequence[Any],
        regions: int = 0,
        **attrs: Any,
    ) -> Any:
        op = ir.Operation.create(
            name if "." in name else f"stablehlo.{name}",
            results=list(results),
            operands=list(operands),
            attributes={**attrs, CURED_BY: self._mark},
            regions=regions,
            loc=self.op.location,
            ip=ir.InsertionPoint(self._before),
        ).operation
        if self._after is not None:
            op.move_after(self._after)
            self._after = op
        return op

    def create(self, name: str, result: TensorType, *operands: Tensor, **attrs: Any) -> Tensor:
        op = self.create_op(name, [mlir_type(result)], [t.value for t in operands], **attrs)
        return Tensor(self, op.results[0])

    def full(self, tensor: TensorType, number: float) -> Tensor:
        if is_complex(tensor.dtype):  # old MLIR bindings cannot hold a complex attribute
            return self.full(TensorType("float32", tensor.shape), number).convert(tensor.dtype)
        scalar = TensorType(tensor.dtype, ())
        element = mlir_type(scalar).element_type
        if is_float(tensor.dtype):
            value = ir.DenseElementsAttr.get_splat(
                mlir_type(scalar), ir.FloatAttr.get(element, number)
            )
        else:
            value = ir.Attribute.parse(f"dense<{int(number)}> : {mlir_text(scalar)}")
        return self.create("constant", scalar, value=value).broadcast(tensor.shape, ())

    def iota(self, tensor: TensorType, dimension: int) -> Tensor:
        number = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), dimension)
        return self.create("iota", tensor, iota_dimension=number)

    def fill_reducer(self, result: Tensor, reducer: str) -> None:
        """Gives a new reduction a body of one op."""
        scalar = mlir_type(TensorType(result.dtype, ()))
        block = ir.Block.create_at_start(result.value.owner.regions[0], [scalar, scalar])
        with self.building_in(block):
            left, right = (Tensor(self, argument) for argument in block.arguments)
            self.create_op("return", [], [left.apply(reducer, right).value])

    def set_operand(self, position: int, tensor: Tensor) -> None:
        self.op.operands[position] = tensor.value

    def replace(self, *tensors: Tensor) -> None:
        for result, tensor in zip(self.op.results, tensors, strict=True):
            result.replace_all_uses_with(tensor.value)
        self.is_replaced = True

    def pass_through(self, value: ir.Value, change: Callable[[Tensor], Tensor]) -> None:
        """Makes all that uses `value` use `change(value)`, built at the current place."""
        uses = [(use.owner.operation, use.operand_number) for use in value.uses]
        if not uses:  # its op may be about to be erased
            return
        changed = change(Tensor(self, value))
        for user, position in uses:
            user.operands[position] = changed.value

    def map_results(self, change: Callable[[int, Tensor], Tensor]) -> None:
        self.build_after(self.op)
        for position, result in enumerate(self.op.results):
            self.pass_through(result, lambda tensor: change(position, tensor))  # noqa: B023
        self.build_before(self.op)

    def mark(self) -> None:
        self.op.attributes[CURED_BY] = self._mark


def finish(graph: Graph, sites: Sequence[Site]) -> None:
    """Marks the ops that stay and erases the others, which ends the graph. `sites` are in the order
    of the module."""
    for site in sites:
        if not site.is_replaced:
            site.mark()
    graph.erase([site.op for site in reversed(sites) if site.is_replaced])


def _binary(name: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda left, right: left.apply(name, right)


class Tensor:
    """A value. Numbers in expressions take the other operand's type."""

    def __init__(self, site: Site, value: ir.Value) -> None:
        self.site = site
        self.value = value
        self.type = type_of(value)
        self.dtype, self.shape = self.type

    def like(self, other: Operand) -> Tensor:
        return other if isinstance(other, Tensor) else self.site.full(self.type, other)

    def apply(self, name: str, *others: Operand) -> Tensor:
        return self.site.create(name, self.type, self, *map(self.like, others))

    __add__ = _binary("add")
    __sub__ = _binary("subtract")
    __mul__ = _binary("multiply")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shift_left")
    __rshift__ = _binary("shift_right_logical")

    def __invert__(self) -> Tensor:
        return self.apply("not")

    def compare(self, direction: str, other: Operand) -> Tensor:
        attr = ir.Attribute.parse(f"#stablehlo<comparison_direction {direction}>")
        result = TensorType("bool", self.shape)
        return self.site.create(
            "compare", result, self, self.like(other), comparison_direction=attr
        )

    def clamp(self, least: float, most: float) -> Tensor:
        return self.site.create("clamp", self.type, self.like(least), self, self.like(most))

    def is_nan(self) -> Tensor:
        return self.compare("NE", self)

    def unless(self, condition: Tensor, other: Operand) -> Tensor:
        """`other` where `condition` holds, and this elsewhere."""
        return self.site.create("select", self.type, condition, self.like(other), self)

    def convert(self, dtype: str) -> Tensor:
        return self._as("convert", dtype)

    def bitcast(self, dtype: str) -> Tensor:
        return self._as("bitcast_convert", dtype)

    def as_bits(self) -> Tensor:
        return self.bitcast(f"uint{bits(self.dtype)}")

    def _as(self, name: str, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        return self.site.create(name, TensorType(dtype, self.shape), self)

    def broadcast(self, shape: tuple[int, ...], dimensions: Iterable[int]) -> Tensor:
        if shape == self.shape:
            return self
        result, mapping = TensorType(self.dtype, shape), integer_array(dimensions)
        return self.site.create("broadcast_in_dim", result, self, broadcast_dimensions=mapping)

    def reshape(self, shape: tuple[int, ...]) -> Tensor:
        if shape == self.shape:
            return self
        return self.site.create("reshape", TensorType(self.dtype, shape), self)

    def transpose(self, order: Sequence[int]) -> Tensor:
        result = TensorType(self.dtype, tuple(self.shape[axis] for axis in order))
        return self.site.create("transpose", result, self, permutation=integer_array(order))

    def reduce(self, reducer: str, start: float) -> Tensor:
        """Over all axes."""
        if not self.shape:
            return self
        site, scalar = self.site, TensorType(self.dtype, ())
        axes = integer_array(range(len(self.shape)))
        total = site.create(
            "reduce", scalar, self, site.full(scalar, start), regions=1, dimensions=axes
        )
        site.fill_reducer(total, reducer)
        return total

    def barrier(self) -> Tensor:
        op = self.site.create_op("optimization_barrier", [self.value.type], [self.value])
        return Tensor(self.site, op.results[0])
