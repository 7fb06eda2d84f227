"""The choices that Inductor makes for the loops of its C++, each as a graph of one op.

Whether such a fault is met turns on what was fused, which no pattern of ATen ops can foresee.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.compilation import CURRENT
from safecast.frameworks.torch.ir.calls import NO_TENSOR, truth
from safecast.frameworks.torch.private import Function
from safecast.table.graph import UNKNOWN, Attribute, SingleOp

_LEAST_SPLIT = 9
"""Inductor splits no loop by less."""

Choice = tuple[Sequence[Any], Mapping[str, Attribute]]
"""The scheduler's nodes that it is made for, and its attributes."""


def _is_declined(op: str, describe: Callable[[], Choice | None]) -> bool:
    if compilation := CURRENT.get():
        with compilation.fail_open("a loop of torch.compile"):
            if choice := describe():
                origins = [origin for node in choice[0] for origin in private.loop_nodes(node)]
                traces = [origin.meta.get("stack_trace") for origin in sorted(origins, key=str)]
                view = SingleOp(op, NO_TENSOR, (), choice[1])
                matches = compilation.find(
                    "loops", view, lambda _: max(filter(None, traces), default=None)
                )
                return any(compilation.cure(rule) for _, rule in matches)
    return False


def _ragged(length: Any, step: int) -> Attribute:
    rest = length % step
    return truth(rest != 0) if isinstance(rest, int) or rest.is_number else [UNKNOWN]


def _split(original: Function, scheduling: Any, nodes: list[Any]) -> Any:
    def describe() -> Choice | None:
        splits = [split for split in private.loop_divisions(nodes) if split[1] >= _LEAST_SPLIT]
        ragged = [word for split in splits for word in _ragged(*split)]
        return (nodes, {"ragged": ragged}) if splits else None

    return nodes if _is_declined("loop_split", describe) else original(scheduling, nodes)


def _tile(original: Function, selector: Any, bodies: list[Any], sizes: list[Any]) -> Any:
    chosen = original(selector, bodies, sizes)
    steps, axes = chosen[:2]

    def describe() -> Choice | None:
        if len(axes) != 2:
            return None
        kept, reduced = max(sizes, key=lambda size: len(size[1]))
        nodes = [node for node in map(private.loop_of, bodies) if node is not None]
        return nodes, {
            "ragged": _ragged([*kept, *reduced][axes[0]], steps[0]),
            "reduces": truth(axes[0] < len(kept) <= axes[1]),
            "nested": truth(axes[0] + 1 < len(kept)),
            "accumulates": truth(any(map(private.loop_accumulates, nodes))),
            "flattens_index": truth(len(reduced) > 1 and any(map(private.loop_finds_index, nodes))),
        }

    return (steps[1:], axes[1:], *chosen[2:]) if _is_declined("tile_2d", describe) else chosen


def _fuse(original: Function, scheduling: Any, fused: Any) -> Any:
    def describe() -> Choice:
        return [fused], {"mutates": truth(private.has_renamed_buffer(fused))}

    if _is_declined("outer_loop_fusion", describe):
        return private.generate_apart(scheduling, fused)
    return original(scheduling, fused)


def _share(original: Function, node: Any, kernels: list[Any], depth: int) -> Any:
    def describe() -> Choice | None:
        is_tiled = any(step != 1 for step in private.loop_steps(kernels, depth))
        return ([node], {"tiled": truth(is_tiled)}) if private.has_local_buffer() else None

    if not original(node, kernels, depth):
        return False
    if is_declined := _is_declined("local_buffer", describe):
        private.restore_local_buffers()
    return not is_declined


WRAPPERS: Mapping[str, Function] = {
    private.SPLIT_LOOP: _split,
    private.TILE_LOOPS: _tile,
    private.FUSE_LOOPS: _fuse,
    private.SHARE_BUFFER: _share,
}
