"""Finds the shifts that a rule matches, and replaces them."""

from __future__ import annotations

from collections.abc import Callable

import tvm

from safecast._errors import SafecastError
from safecast._events import warn_unguarded
from safecast._signals import handlers_errors_pass
from safecast.frameworks.tvm import nodes
from safecast.frameworks.tvm.nodes import Node
from safecast.frameworks.tvm.ranges import Ranges
from safecast.frameworks.tvm.remedies import WIDTHS, bound_shift_amount
from safecast.table import Rule, TensorType
from safecast.table.graph import SingleOp
from safecast.table.match import Matcher


@handlers_errors_pass()
def cure_module(module: Node, matcher: Matcher, fire: Callable[[Rule], bool]) -> Node:
    """The module itself if nothing is to be cured; else a copy."""
    cured = {}
    for name, function in module.functions.items():
        if not isinstance(function, tvm.tirx.PrimFunc):
            continue
        try:
            if (replacement := _cure_function(function, matcher, fire)) is not None:
                cured[name] = replacement
        except (SafecastError, Warning):
            raise
        except Exception as error:
            # The function may be healthy, so a bug of ours must not stop the build.
            warn_unguarded(name.name_hint, error)
    if not cured:
        return module
    module = module.clone()
    for name, function in cured.items():
        module.update_func(name, function)
    return module


def _cure_function(function: Node, matcher: Matcher, fire: Callable[[Rule], bool]) -> Node:
    shifts = nodes.find_shifts(function)
    if not shifts:
        return None
    ranges = Ranges(function)
    target = (function.attrs.get("target") or tvm.target.Target("llvm")).kind.name

    def rule_for(shift: Node) -> Rule | None:
        width = WIDTHS.get(nodes.element_type(shift))
        least, most = ranges.of(nodes.operands(shift)[1])
        if width is None or (least >= 0 and most < width):
            return None
        graph = shift_graph(nodes.kind(shift), nodes.element_type(shift), target)
        return next((rule for _, rule in matcher.find(graph)), None)

    def cure(shift: Node) -> Node:
        return bound_shift_amount(shift) if rule_for(shift) else shift

    matched = dict.fromkeys(filter(None, map(rule_for, shifts)))
    return nodes.map_shifts(function, cure) if [rule for rule in matched if fire(rule)] else None


def shift_graph(op: str, dtype: str, target: str) -> SingleOp:
    return SingleOp(op, TensorType(dtype, ()), attributes={"target": [target]})
