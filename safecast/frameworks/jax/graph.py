"""A module as a data-flow graph, without the boundaries that XLA may remove."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from safecast.frameworks.jax.dtypes import TensorType, type_of
from safecast.frameworks.jax.ops import all_ops, body_ops, name_of, producer, splat_value

_CALLEE_ATTRS = {"call": "callee", "composite": "decomposition"}
_BRANCHING = ("case", "if", "manual_computation", "named_computation")
_ANNOTATIONS = ("sharding_constraint", "reshard")
_ANNOTATION_TARGETS = (
    '"Sharding"',
    '"SPMDFullToShardShape"',
    '"SPMDShardToFullShape"',
    '"annotate_device_placement"',
)
_KEEPING_A_SPLAT = ("broadcast_in_dim", "convert", "reshape")
_NEARBY = 64


class Counter(NamedTuple):
    """A loop value that steps by a constant and is compared with one."""

    start: float | None
    step: float
    bound: float


class Graph:
    """Valid until the module changes."""

    def __init__(self, module: Any) -> None:
        self.ops = all_ops(module)
        self._module = module
        self._types: dict[Any, TensorType] = {}
        self._returned: dict[Any, list[list[Any]]] = {}
        self._counters: dict[Any, Counter | None] = {}

    def type_of(self, value: Any) -> TensorType:
        key = value.type
        if (known := self._types.get(key)) is None:
            known = self._types[key] = type_of(value)
        return known

    def aliases(self, value: Any) -> list[Any] | None:
        """The values that `value` may be a mere copy of, or None if it is computed or an input.

        XLA inlines calls, folds branches, sinks invariants into loops and unrolls a loop that runs
        once before its faulty passes run. So a chain of ops counts even if it crosses those.
        """
        op = producer(value)
        if op is None:
            return self._passed_to(value.owner.owner.operation, ir.BlockArgument(value).arg_number)
        name = name_of(op)
        if name in _ANNOTATIONS or (
            name == "custom_call" and str(op.attributes["call_target_name"]) in _ANNOTATION_TARGETS
        ):
            return [op.operands[0]]
        if name not in (*_CALLEE_ATTRS, *_BRANCHING, "while"):
            return None
        position = ir.OpResult(value).result_number
        if name != "while":
            return [values[position] for values in self._returned_by(self.callee(op) or op)]
        if self._is_invariant(op, position) or self._runs_once(op):
            return [self._returned_by(op)[1][position]]
        return None

    def upstream(self, starts: Iterable[Any], passes: Callable[[Any], bool]) -> Iterator[Any]:
        """The values near `starts`, through aliases and the ops that `passes`, nearest first."""
        found = list(starts)
        seen = set(found)
        for value in found:
            yield value
            sources = self.aliases(value)
            if sources is None and (op := producer(value)) is not None and passes(op):
                sources = op.operands
            for source in sources or ():
                if source not in seen and len(found) < 4 * _NEARBY:
                    seen.add(source)
                    found.append(source)

    def constant(self, value: Any) -> float | None:
        """The number that every element of `value` is, if that is plain to see."""
        for _ in range(_NEARBY):
            aliases, op = self.aliases(value), producer(value)
            if aliases and len(aliases) == 1:
                value = aliases[0]
            elif op is not None and name_of(op) in _KEEPING_A_SPLAT:
                value = op.operands[0]
            else:
                return None if op is None else splat_value(op)
        return None

    def counter(self, loop: Any) -> Counter | None:
        if loop not in self._counters:
            self._counters[loop] = None  # looking for constants leads back here
            self._counters[loop] = self._find_counter(loop)
        return self._counters[loop]

    def callee(self, op: Any) -> Any:
        """The function that `op` calls, or None."""
        key = _CALLEE_ATTRS.get(name_of(op))
        return key and self._functions[ir.FlatSymbolRefAttr(op.attributes[key]).value]

    def enclosing(self, op: Any) -> list[Any]:
        """The ops whose regions hold `op`, or a call that leads to it."""
        found = {op: None}
        pending = [op]
        while pending:
            inner = pending.pop()
            outer = self._calls[inner] if name_of(inner) == "func" else [inner.parent.operation]
            pending += [each for each in outer if each not in found]
            found.update(dict.fromkeys(outer))
        return list(found)[1:]

    def held(self, op: Any) -> Iterator[Any]:
        """The ops in `op`'s regions, and in the functions that those call."""
        bodies = [op]
        for body in bodies:
            for inner in all_ops(body)[1:]:
                yield inner
                if (callee := self.callee(inner)) and callee not in bodies:
                    bodies.append(callee)

    def _find_counter(self, loop: Any) -> Counter | None:
        (verdict,), carried = self._returned_by(loop)
        test = producer(verdict)
        if test is None or name_of(test) != "compare":
            return None
        tested, stepped = (list(region.blocks[0].arguments) for region in loop.regions)
        left, right = test.operands
        for value, limit in ((left, right), (right, left)):
            if value in tested and (bound := self.constant(limit)) is not None:
                position = tested.index(value)
                if step := self._offset(carried[position], stepped[position]):
                    return Counter(self.constant(loop.operands[position]), step, bound)
        return None

    def _offset(self, value: Any, origin: Any) -> float | None:
        """The constant `value - origin`."""
        total = 0.0
        for _ in range(_NEARBY):
            if value == origin:
                return total
            aliases, op = self.aliases(value), producer(value)
            if aliases and len(aliases) == 1:
                value = aliases[0]
                continue
            if op is None or name_of(op) not in ("add", "subtract"):
                return None
            value, term = op.operands
            if name_of(op) == "add" and self.constant(term) is None:
                value, term = term, value
            if (amount := self.constant(term)) is None:
                return None
            total += amount if name_of(op) == "add" else -amount
        return None

    def _runs_once(self, loop: Any) -> bool:
        counter = self.counter(loop)
        if counter is None or counter.start is None:
            return False
        return abs(counter.bound - counter.start) <= abs(counter.step)

    def _is_invariant(self, loop: Any, position: int) -> bool:
        argument = loop.regions[1].blocks[0].arguments[position]
        return bool(self._returned_by(loop)[1][position] == argument)

    def _returned_by(self, op: Any) -> list[list[Any]]:
        if op not in self._returned:
            self._returned[op] = [list(body_ops(region)[-1].operands) for region in op.regions]
        return self._returned[op]

    def _passed_to(self, op: Any, position: int) -> list[Any] | None:
        name = name_of(op)
        if name == "func":
            return [call.operands[position] for call in self._calls[op]] or None
        if name in _BRANCHING or (
            name == "while" and (self._is_invariant(op, position) or self._runs_once(op))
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
