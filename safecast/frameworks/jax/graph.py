"""A module as a data-flow graph, with the boundaries that XLA may remove taken out."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from typing import Any

from jaxlib.mlir import ir

from safecast._source import user_line
from safecast.frameworks.jax.dtypes import TensorType, type_of

_CALLEE_ATTRS = {"call": "callee", "composite": "decomposition"}
_BRANCHING = ("case", "if", "manual_computation", "named_computation")
_ANNOTATIONS = ("sharding_constraint", "reshard")
_ANNOTATION_TARGETS = (
    '"Sharding"',
    '"SPMDFullToShardShape"',
    '"SPMDShardToFullShape"',
    '"annotate_device_placement"',
)


def name_of(op: Any) -> str:
    return str(op.operation.name).partition(".")[2]


def attribute(op: Any, name: str) -> Any:
    attributes = op.attributes
    return attributes[name] if name in attributes else None  # noqa: SIM401 (no .get in old MLIR)


def body_ops(region: Any) -> list[Any]:
    return [op.operation for op in region.blocks[0].operations]


def producer(value: Any) -> Any:
    """The op that makes `value`, or None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def all_ops(root: Any) -> list[Any]:
    """Each op comes before those in its regions."""
    ops = []

    def collect(op: Any) -> Any:
        ops.append(op)
        return advance

    advance = ir.WalkResult.ADVANCE
    root.operation.walk(collect, ir.WalkOrder.PRE_ORDER)
    return ops


def source_line(op: Any) -> str | None:
    frames = re.findall(r'"([^"]+)":(\d+):\d+', str(op.location))
    return user_line((file, int(line)) for file, line in frames)


class Graph:
    """Valid until the module changes."""

    def __init__(self, module: Any) -> None:
        self.ops = all_ops(module)
        self._module = module
        self._types: dict[Any, TensorType] = {}
        self._returned: dict[Any, list[Any]] = {}

    def type_of(self, value: Any) -> TensorType:
        key = value.type
        if (known := self._types.get(key)) is None:
            known = self._types[key] = type_of(value)
        return known

    def aliases(self, value: Any) -> list[Any] | None:
        """The values that `value` may be a mere copy of, or None if an op computes it.

        XLA inlines calls, unrolls short loops and folds branches before its faulty passes run,
        so a chain of ops counts even if it crosses them.
        """
        op = producer(value)
        if op is None:
            return self._passed_to(value.owner.owner.operation, ir.BlockArgument(value).arg_number)
        name = name_of(op)
        if name in _CALLEE_ATTRS:
            regions = self._functions[self._callee(op)].regions
        elif name in _BRANCHING:
            regions = op.regions
        elif name == "while":
            return self._passed_to(op, ir.OpResult(value).result_number)
        elif name in _ANNOTATIONS or (
            name == "custom_call" and str(op.attributes["call_target_name"]) in _ANNOTATION_TARGETS
        ):
            return [op.operands[0]]
        else:
            return None
        position = ir.OpResult(value).result_number
        return [self.returned(region)[position] for region in regions]

    def returned(self, region: Any) -> list[Any]:
        block = region.blocks[0]
        operations = block.operations
        key = (region.owner.operation, next(iter(operations)).operation)
        if key not in self._returned:  # finding the last op takes a walk over the block
            self._returned[key] = list(operations[len(operations) - 1].operands)
        return self._returned[key]

    def _passed_to(self, op: Any, position: int) -> list[Any] | None:
        name = name_of(op)
        if name == "func":
            symbol = ir.StringAttr(op.attributes["sym_name"]).value
            return [call.operands[position] for call in self._calls[symbol]] or None
        if name == "while":
            return [op.operands[position], self.returned(op.regions[1])[position]]
        return [op.operands[position]] if name in _BRANCHING else None

    @staticmethod
    def _callee(call: Any) -> str:
        return str(ir.FlatSymbolRefAttr(call.attributes[_CALLEE_ATTRS[name_of(call)]]).value)

    @functools.cached_property
    def _functions(self) -> dict[str, Any]:
        functions = (op for op in self._module.body.operations if name_of(op) == "func")
        return {ir.StringAttr(op.attributes["sym_name"]).value: op.operation for op in functions}

    @functools.cached_property
    def _calls(self) -> dict[str, list[Any]]:
        calls = defaultdict(list)
        for op in self.ops:
            if op.name in ("func.call", "stablehlo.composite"):
                calls[self._callee(op)].append(op)
        return calls
