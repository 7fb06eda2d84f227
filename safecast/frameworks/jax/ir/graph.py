"""A module as a data-flow graph, without the boundaries that XLA may remove."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.dtypes import is_float, is_integer, type_of
from safecast.frameworks.jax.ir.ops import (
    all_ops,
    attribute,
    body_ops,
    cured_by,
    name_of,
    producer,
    source_line,
    splat_value,
)
from safecast.frameworks.jax.ir.removable import rearranged_by, remainder_of
from safecast.frameworks.jax.ir.traits import trait
from safecast.frameworks.jax.vocabulary import CLASSIFIED, ELEMENTWISE, MOVEMENT, NAMEABLE, tagged
from safecast.table import Rule, TensorType
from safecast.table.graph import UNKNOWN, Attribute
from safecast.table.match import Matcher, reaches

if TYPE_CHECKING:
    from safecast.frameworks.jax.ir.bounds import Estimator
    from safecast.frameworks.jax.ir.consequence import Consequences
    from safecast.frameworks.jax.ir.inlined import Inlined

CALLEE_ATTRS = {"call": "callee", "composite": "decomposition"}
_BRANCHING = ("case", "if", "manual_computation", "named_computation")
_ANNOTATIONS = frozenset(tagged("annotation"))
_ANNOTATION_TARGETS = (
    '"LayoutConstraint"',
    '"Sharding"',
    '"SPMDFullToShardShape"',
    '"SPMDShardToFullShape"',
    '"annotate_device_placement"',
)
_KEEPING_A_SPLAT = ("broadcast_in_dim", "convert", "reshape", "reverse", "slice", "transpose")
_FOLDING = frozenset((*ELEMENTWISE, *MOVEMENT))
_MOST_FOLDED_VALUES = 64
_DIVISIONS = ("div", "divide", "true_divide")
_MEANS = ("average", "mean", "nanmean")
_UNDERSTOOD = CLASSIFIED - set(tagged("opaque"))


class Counter(NamedTuple):
    """A loop value that steps by a constant and is compared with one.

    NaN stands for a constant that is computed, or differs from one call to another.
    """

    start: float | None
    step: float
    bound: float


def uncured_matches(graph: Graph, matcher: Matcher) -> list[tuple[Any, Rule]]:
    found = matcher.find(graph)
    return [(op, rule) for op, rule in found if rule.id not in cured_by(op)]


@functools.cache
def _short_name(full_name: str) -> str:
    dialect, _, name = full_name.partition(".")
    if dialect == "sdy" and name in NAMEABLE and name not in ("constant", "return"):
        return "reshard"  # Shardy's collectives leave the value as it is
    return name if name in _UNDERSTOOD else UNKNOWN


def is_annotation(op: ir.Operation) -> bool:
    if (name := _short_name(op.name)) == "custom_call":
        return str(op.attributes["call_target_name"]) in _ANNOTATION_TARGETS
    return name in _ANNOTATIONS


class Graph:
    """A `GraphView`. Valid until the module changes, and unusable once `erase` has run."""

    def __init__(self, module: ir.Module) -> None:
        self.ops = all_ops(module)
        self._module = module
        self._types: dict[Any, TensorType] = {}
        self._returned: dict[Any, list[list[Any]]] = {}
        self._counters: dict[Any, Counter | None] = {}
        self._aliases: dict[Any, list[Any] | None] = {}
        self._remainders: dict[Any, list[Any]] = {}
        self._may_be: dict[float | None, dict[Any, bool]] = defaultdict(dict)
        self._enclosing: dict[Any, frozenset[str]] = {}

    producer = staticmethod(producer)
    line = staticmethod(source_line)
    is_annotation = staticmethod(is_annotation)

    def erase(self, ops: Iterable[Any]) -> None:
        """The one place that erases ops, each after those that use it or lie within it.

        MLIR's bindings do not notice a read of an erased op, so the graph forgets all that it
        holds, and any later use of it raises AttributeError.
        """
        vars(self).clear()
        for op in ops:
            op.erase()

    def name(self, op: ir.Operation) -> str:
        return _short_name(op.name)

    def operands(self, op: ir.Operation) -> Sequence[Any]:
        return list(op.operands)

    def results(self, op: ir.Operation) -> Sequence[Any]:
        return op.results  # type: ignore[no-any-return]

    def attribute(self, op: ir.Operation, name: str) -> Attribute:
        return trait(self, op, name)

    def type_of(self, value: ir.Value) -> TensorType:
        key = value.type
        if (known := self._types.get(key)) is None:
            known = self._types[key] = type_of(value)
        return known

    def aliases(self, value: ir.Value) -> list[Any] | None:
        if value not in self._aliases:
            found = self.copies(value)
            if found is None and (op := producer(value)) is not None:
                found = self.remainder(op) or rearranged_by(self, op, self.name(op))
            self._aliases[value] = found or None
        return self._aliases[value]

    def stood_for(self, value: ir.Value) -> list[Any]:
        """The value, its aliases, and theirs in turn."""
        found = [value]
        for each in found:
            found += [source for source in self.aliases(each) or () if source not in found]
        return found

    def remainder(self, op: ir.Operation) -> list[Any]:
        if op not in self._remainders:
            self._remainders[op] = remainder_of(self, op, self.name(op))
        return self._remainders[op]

    def copies(self, value: ir.Value) -> list[Any] | None:
        """The values that `value` may be a mere copy of, or None if it is computed or an input.

        XLA inlines calls, folds branches, sinks invariants into loops and unrolls a loop that runs
        once before its faulty passes run. So a chain of ops counts even if it crosses those.
        """
        op = producer(value)
        if op is None:
            return self._passed_to(value.owner.owner.operation, ir.BlockArgument(value).arg_number)
        name = self.name(op)
        if name not in (*CALLEE_ATTRS, *_BRANCHING, "while"):
            return [op.operands[0]] if is_annotation(op) else None
        position = ir.OpResult(value).result_number
        if name != "while":
            return [values[position] for values in self._returned_by(self.callee(op) or op)]
        if self.is_invariant(op, position) or self.may_run_once(op):
            return [self._returned_by(op)[1][position]]
        return None

    def constant(self, value: ir.Value) -> float | None:
        """The number that every element is. NaN if it depends on the caller, None if it is none."""
        while len(sources := self._splat_sources(value)) == 1:
            (value,) = sources
        if sources:
            return math.nan if self.may_be(value, None) else None
        return None if (op := producer(value)) is None else splat_value(op)

    def may_be(self, value: ir.Value, number: float | None) -> bool:
        """True if every element is that number, or any constant one, for some caller."""

        def step(value: ir.Value) -> list[Any] | None:
            if (op := producer(value)) is None or self.name(op) != "constant":
                return self._splat_sources(value)
            found = splat_value(op)
            return None if found is not None and number in (None, found) else []

        return reaches(value, step, self._may_be[number])

    def _splat_sources(self, value: ir.Value) -> list[Any]:
        op = producer(value)
        if op is not None and self.name(op) in _KEEPING_A_SPLAT:
            return [op.operands[0]]
        return self.copies(value) or []

    @functools.cached_property
    def inlined(self) -> Inlined:
        from safecast.frameworks.jax.ir.inlined import Inlined

        return Inlined(self)

    @functools.cached_property
    def estimator(self) -> Estimator:
        from safecast.frameworks.jax.ir.bounds import Estimator

        return Estimator()

    @functools.cached_property
    def consequences(self) -> Consequences:
        from safecast.frameworks.jax.ir.consequence import Consequences

        # Outside `jit`, each function of jax.numpy is a program, and the next may test its result.
        name = str(attribute(self._module.operation, "sym_name")).strip('"').removeprefix("jit_")
        inputs = (node.type.dtype for node in self.inlined.inputs)
        is_share = name.lstrip("_") in _MEANS and not any(map(is_float, inputs))
        return Consequences(self.inlined, self.estimator, escapes=is_share or name in _DIVISIONS)

    @functools.cached_property
    def overwriting_updates(self) -> set[Any]:
        from safecast.frameworks.jax.ir.overlap import overwriting_updates

        return overwriting_updates(self.inlined)

    @functools.cached_property
    def is_partitioned(self) -> bool:
        count = attribute(self._module.operation, "mhlo.num_partitions")
        return count is not None and ir.IntegerAttr(count).value > 1

    @functools.cached_property
    def mesh(self) -> str:
        """The name of Shardy's mesh, if there is one. An empty one may stand beside it."""
        meshes = [op.attributes for op in self.ops if name_of(op) == "mesh"]
        return str(max(meshes, key=lambda x: len(str(x["mesh"])))["sym_name"]) if meshes else ""

    def entry_points(self) -> list[Any]:
        return [function for function in self._functions.values() if not self._calls[function]]

    def counter(self, loop: ir.Operation) -> Counter | None:
        if loop not in self._counters:
            self._counters[loop] = None  # looking for constants leads back here
            self._counters[loop] = self._find_counter(loop)
        return self._counters[loop]

    def may_count(self, loop: ir.Operation) -> bool:
        """True if it tests an integer that starts as a constant and follows from itself alone.

        However that is written, XLA may simplify it to a counter.
        """
        (verdict,), carried = self._returned_by(loop)
        tested, stepped = (region.blocks[0].arguments for region in loop.regions)
        return any(
            is_integer(self.type_of(start).dtype)
            and self._folded(start) is not None
            and self._follows_from(verdict, before)
            and self._follows_from(after, within)
            for start, before, within, after in zip(
                loop.operands, tested, stepped, carried, strict=True
            )
        )

    def callee(self, op: ir.Operation) -> Any:
        """The function that `op` calls, or None."""
        key = CALLEE_ATTRS.get(name_of(op))
        return key and self._functions[ir.FlatSymbolRefAttr(op.attributes[key]).value]

    def enclosing(self, op: ir.Operation) -> frozenset[str]:
        """The names of the ops whose regions hold `op`, or a call that leads to it."""
        if op not in self._enclosing:
            outers = self._calls[op] if name_of(op) == "func" else [op.parent.operation]
            names = ({name_of(outer), *self.enclosing(outer)} for outer in outers)
            # Without Shardy, only its name tells the body of a `shard_map`.
            is_manual = name_of(op) == "func" and "shmap_body" in str(op.attributes["sym_name"])
            self._enclosing[op] = frozenset(["manual_computation"] * is_manual).union(*names)
        return self._enclosing[op]

    def held(self, op: ir.Operation) -> Iterator[Any]:
        """The ops in `op`'s regions, and in the functions that those call."""
        bodies = [op]
        for body in bodies:
            for inner in all_ops(body)[1:]:
                yield inner
                if (callee := self.callee(inner)) and callee not in bodies:
                    bodies.append(callee)

    def _find_counter(self, loop: ir.Operation) -> Counter | None:
        (verdict,), carried = self._returned_by(loop)
        tested, stepped = (list(region.blocks[0].arguments) for region in loop.regions)
        for left, right in self._compared_for(verdict, tested):
            for value, limit in ((left, right), (right, left)):
                origins = [x for x in self._origins(value, tested) if x in tested]
                if origins and (bound := self._folded(limit)) is not None:
                    position = tested.index(origins[0])
                    if step := self._offset(carried[position], stepped[position]):
                        return Counter(self._folded(loop.operands[position]), step, bound)
        return None

    def _compared_for(self, verdict: Any, arguments: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """The operands of each comparison that XLA may reduce a loop's condition to."""
        for op in filter(None, map(producer, self._origins(verdict, arguments))):
            if name_of(op) == "compare":
                yield list(op.operands)
            elif name_of(op) == "not":
                yield from self._compared_for(op.operands[0], arguments)

    def _folded(self, value: ir.Value) -> float | None:
        """As `constant`, and NaN for what is computed from constants alone."""
        if (number := self.constant(value)) is not None:
            return number
        return math.nan if self._follows_from(value) else None

    def _follows_from(self, value: ir.Value, *given: Any) -> bool:
        """True if it is computed from nothing but constants and the given values."""
        found = [value]
        for each in found:
            op = producer(each)
            if (name := op and self.name(op)) in ("constant", "iota") or each in given:
                continue
            sources = op.operands if name in _FOLDING else self.aliases(each)
            if not sources or len(found) > _MOST_FOLDED_VALUES:
                return False
            found += [source for source in sources if source not in found]
        return True

    def _origins(self, value: ir.Value, arguments: Sequence[Any]) -> Iterator[Any]:
        """What `value` may stand for, followed no further back than `arguments`."""
        found = [value]
        for each in found:
            if each not in arguments and (sources := self.aliases(each)):
                found += [source for source in sources if source not in found]
            else:
                yield each

    def _offset(self, value: ir.Value, origin: Any) -> float | None:
        """The constant `value - origin`."""
        total = 0.0
        while value != origin:
            copies, op = self.copies(value), producer(value)
            if copies:
                if len(copies) > 1:
                    return math.nan
                (value,) = copies
                continue
            if op is None:
                return None
            if name_of(op) not in ("add", "subtract"):
                if len(sources := self.aliases(value) or []) != 1:
                    rests = (self._offset(source, origin) for source in sources)
                    return next((total + rest for rest in rests if rest is not None), None)
                (value,) = sources
                continue
            value, term = op.operands
            if name_of(op) == "add" and self._folded(term) is None:
                value, term = term, value
            if (amount := self._folded(term)) is None:
                return None
            total += amount if name_of(op) == "add" else -amount
        return total

    def may_run_once(self, loop: ir.Operation) -> bool:
        counter = self.counter(loop)
        if counter is None or counter.start is None:
            return False
        return not abs(counter.bound - counter.start) > abs(counter.step)

    def is_invariant(self, loop: ir.Operation, position: int) -> bool:
        argument = loop.regions[1].blocks[0].arguments[position]
        return bool(self._returned_by(loop)[1][position] == argument)

    def _returned_by(self, op: ir.Operation) -> list[list[Any]]:
        if op not in self._returned:
            self._returned[op] = [list(body_ops(region)[-1].operands) for region in op.regions]
        return self._returned[op]

    def _passed_to(self, op: ir.Operation, position: int) -> list[Any] | None:
        name = name_of(op)
        if name == "func":
            return [call.operands[position] for call in self._calls[op]] or None
        if name in _BRANCHING or (
            name == "while" and (self.is_invariant(op, position) or self.may_run_once(op))
        ):
            return [op.operands[position]]
        return None

    @functools.cached_property
    def _functions(self) -> dict[str, Any]:
        functions = (op for op in self._module.body.operations if name_of(op) == "func")
        return {ir.StringAttr(op.attributes["sym_name"]).value: op.operation for op in functions}

    @functools.cached_property
    def _calls(self) -> dict[Any, list[Any]]:
        calls = defaultdict(list)
        for op in self.ops:
            if op.name in ("func.call", "stablehlo.composite"):
                calls[self.callee(op)].append(op)
        return calls
