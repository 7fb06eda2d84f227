"""Keeps axes whole on each device, and leaves the sharding of the others to XLA."""

from __future__ import annotations

from collections.abc import Sequence

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.ops import integers


def gather_window_axes(site: Site) -> None:
    """Exact: no device then needs its neighbours' elements. A split batch stays split."""
    if not site.graph.mesh and "manual_computation" in site.graph.enclosing(site.op):
        return  # GSPMD aborts at a constraint on a device's own array
    sizes = integers(site.op, "window_dimensions")
    is_whole = [size > 1 for size in sizes]
    for position, operand in enumerate(site.operands[:2]):
        site.set_operand(position, whole_along(operand, is_whole))
    site.map_results(lambda _, result: whole_along(result, is_whole))


def whole_along(x: Tensor, is_whole: Sequence[bool]) -> Tensor:
    if mesh := x.site.graph.mesh:
        axes = ", ".join("{}" if own else "{?}" for own in is_whole)
        return constrained(x, ir.Attribute.parse(f"#sdy.sharding<@{mesh}, [{axes}]>"))
    free = ",".join(str(axis) for axis, own in enumerate(is_whole) if not own)
    text = ir.StringAttr.get(f"unspecified_dims=[{free}]" if free else "")
    return constrained_for_gspmd(x, ir.StringAttr.get("{replicated}"), backend_config=text)


def constrained(x: Tensor, sharding: ir.Attribute) -> Tensor:
    return x.site.create("sdy.sharding_constraint", x.type, x, sharding=sharding)


def constrained_for_gspmd(x: Tensor, sharding: ir.Attribute, **others: ir.Attribute) -> Tensor:
    attributes = {"call_target_name": ir.StringAttr.get("Sharding"), "mhlo.sharding": sharding}
    return x.site.create("custom_call", x.type, x, **attributes, **others)
