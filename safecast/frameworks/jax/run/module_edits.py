"""Edits of a module for the self-check's own compiles. Each is given a copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.builder import Site, Tensor, mlir_type
from safecast.frameworks.jax.ir.dtypes import is_float, type_of
from safecast.frameworks.jax.ir.graph import Graph, is_annotation
from safecast.frameworks.jax.ir.ops import attribute, body_ops, clone, name_of, producer
from safecast.frameworks.jax.run.lowered import main_of
from safecast.frameworks.jax.vocabulary import RESHAPING
from safecast.table import TensorType
from safecast.table.match import reaches

Edit = Callable[[Any], None]

SINGLE_LAPACK = ("lapack_s", "lapack_c")
_MARK = "self-check"
_SHARDINGS = ("mhlo.sharding", "sdy.sharding")
_TURNS = TensorType("int32", ())
# In elements, with a thousand for each op: a few seconds.
_WORK_OF_A_LOOP, _LEAST_TURNS = 10**10, 1000


def edited(module: ir.Module, *edits: Edit) -> Any:
    if not edits:
        return module
    with module.context, ir.Location.unknown():
        copy = clone(module)
        for edit in edits:
            edit(copy)
        copy.operation.verify()
    return copy


def unshard(module: ir.Module) -> None:
    """Leaves the program for one device, which is what its shardings must not change."""
    graph, gone = Graph(module), []
    for op in reversed(graph.ops):
        if is_annotation(op) and op.results[0].type == op.operands[0].type:
            op.results[0].replace_all_uses_with(op.operands[0])
            gone.append(op)
            continue
        if op.name in ("sdy.mesh", "sdy.sharding_group"):
            gone.append(op)
            continue
        for name in _SHARDINGS:
            if name in op.attributes:
                del op.attributes[name]
        for key in ("arg_attrs", "res_attrs"):
            if notes := attribute(op, key):
                op.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get({}) for _ in notes])
    for name in ("mhlo.num_partitions", "mhlo.num_replicas"):
        module.operation.attributes[name] = ir.Attribute.parse("1 : i32")
    graph.erase(gone)


def widen_lapack(module: ir.Module) -> None:
    """Has the routines of double precision take the place of the others."""
    from safecast.frameworks.jax.run.judge.lapack import TWIN_DTYPES, twin_target

    def wide(dtype: str) -> str:
        return TWIN_DTYPES[dtype] if dtype in ("float32", "complex64") else dtype

    graph = Graph(module)
    for op in graph.ops:
        target = str(attribute(op, "call_target_name")).strip('"')
        if target.startswith(SINGLE_LAPACK):
            site, types = Site(graph, op, _MARK), list(map(type_of, op.results))
            op.attributes["call_target_name"] = ir.StringAttr.get(twin_target(target))
            for position, operand in enumerate(site.operands):
                site.set_operand(position, operand.convert(wide(operand.dtype)))
            for result, (dtype, shape) in zip(op.results, types, strict=True):
                result.set_type(mlir_type(TensorType(wide(dtype), shape)))
            site.map_results(lambda n, result: result.convert(types[n].dtype))  # noqa: B023


def hollow_out(module: ir.Module) -> None:
    """Leaves the signature alone, for JAX to hold while the program is run by other means."""
    graph, main = Graph(module), main_of(module)
    *computing, returning = body_ops(main.regions[0])
    site = Site(graph, returning, _MARK)
    for position, result in enumerate(site.operands):
        site.set_operand(
            position, site.full(TensorType("int32", result.shape), 0).convert(result.dtype)
        )
    graph.erase(reversed(computing))


def bound_loops(module: ir.Module) -> None:
    """A loop that waits for the last bit to settle may never end when it rounds otherwise."""
    graph = Graph(module)
    loops = [op for op in graph.ops if name_of(op) == "while" and graph.counter(op) is None]
    sizes = [
        [graph.type_of(v).size for op in graph.held(loop) for v in op.results] for loop in loops
    ]
    gone = []
    for loop, held in zip(loops, sizes, strict=True):
        work = sum(held) + 1000 * (len(held) + 1)
        gone += _add_counter(Site(graph, loop, _MARK), max(_WORK_OF_A_LOOP // work, _LEAST_TURNS))
    graph.erase(gone)


def loop_steps(module: ir.Module) -> float | None:
    """How many ops a call runs, by the counters of its loops. None if one has no counter."""
    graph = Graph(module)

    @functools.cache
    def within(op: Any) -> float:
        inner = (each for region in op.regions for each in body_ops(region))
        steps = 1 + sum(within(graph.callee(each) or each) for each in inner)
        if name_of(op) != "while":
            return steps
        if (counter := graph.counter(op)) is None or not counter.step:
            return math.nan
        return steps * abs((counter.bound - (counter.start or 0)) / counter.step)

    return None if math.isnan(total := within(main_of(module))) else total


def _add_counter(site: Site, most_turns: int) -> list[Any]:
    """Gives the ops that are left over."""
    loop, start = site.op, site.full(_TURNS, 0).value
    operands = [*loop.operands, start]
    types = [value.type for value in operands]
    bounded = site.create_op("while", types, operands, regions=2)
    for old, new in zip(loop.regions, bounded.regions, strict=True):
        old.blocks[0].append_to(new)
        new.blocks[0].add_argument(start.type, loop.location)
    for old, new in zip(loop.results, bounded.results, strict=False):
        old.replace_all_uses_with(new)
    condition, body = (body_ops(region)[-1] for region in bounded.regions)
    turn, stepped = (Tensor(site, [*region.blocks[0].arguments][-1]) for region in bounded.regions)
    site.build_before(condition)
    condition.operands[0] = (
        Tensor(site, condition.operands[0]) & turn.compare("LT", most_turns)
    ).value
    site.build_before(body)
    site.create_op("return", [], [*body.operands, (stepped + 1).value])
    return [body, loop]


def masked_products(module: ir.Module) -> list[tuple[Any, int]]:
    """Each product of floats and booleans, with the position of the latter."""
    graph, verdicts = Graph(module), dict[Any, bool]()
    return [
        (op, position)
        for op in graph.ops
        if name_of(op) == "multiply" and is_float(type_of(op.results[0]).dtype)
        for position, operand in enumerate(op.operands)
        if _is_mask(graph, operand, verdicts)
    ]


def select_by_masks(module: ir.Module) -> None:
    """XLA makes `x * mask` a select, so a masked NaN gives 0. Programs rely on that."""
    graph = Graph(module)
    for op, position in masked_products(module):
        site = Site(graph, op, _MARK)
        is_off = site.operands[position].compare("EQ", 0)
        site.set_operand(1 - position, site.operands[1 - position].unless(is_off, 0))


def _is_mask(graph: Graph, value: ir.Value, verdicts: dict[Any, bool]) -> bool:
    def step(value: ir.Value) -> list[Any] | None:
        if sources := graph.aliases(value):
            return sources
        op = producer(value)
        if op is None or name_of(op) not in ("convert", *RESHAPING):
            return []
        return None if type_of(op.operands[0]).dtype == "bool" else [op.operands[0]]

    return reaches(value, step, verdicts)
