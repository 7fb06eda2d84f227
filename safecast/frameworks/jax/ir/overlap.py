"""Finds the updates in place that may overwrite an element before they have read it.

One pass over the inlined program notes for each value how its loop, once fused, would read the
arrays that updates write to. Sets of such arrays are the bits of an integer.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safecast.frameworks.jax.ir.inlined import EITHER, Inlined, Node
from safecast.frameworks.jax.ir.ops import integers, splat_value
from safecast.frameworks.jax.vocabulary import ELEMENTWISE, tagged
from safecast.table import TensorType

_UPDATE_POSITION = {"dynamic_update_slice": 1, "scatter": 2}
_UNFUSED = frozenset(tagged("unfused"))
_IN_STEP = frozenset((*ELEMENTWISE, EITHER, "bitcast_convert", "optimization_barrier", "reshape"))
_VIEWS = ("broadcast_in_dim", "dynamic_slice", "reduce", "reshape", "slice", "transpose")
_GROWING = ("broadcast_in_dim", "concatenate", "pad", "reshape", "slice")
_MOST_WINDOWS = 16
"""Past it, a value counts as reading all of each array, in any order."""


class _Window(NamedTuple):
    shape: tuple[int, ...]
    starts: tuple[int | Node, ...]
    sizes: tuple[int, ...]


@dataclass(slots=True)
class _Reads:
    whole: int = 0
    """Element n of the value reads element n."""
    windows: dict[tuple[_Window, bool], int] = field(default_factory=dict)
    """It reads a window; with True, element n reads the window's element n."""
    anywhere: int = 0
    reduced: int = 0
    """It reads through a reduction, which XLA computes apart if the result is used many times."""

    def every(self) -> int:
        return self.whole | self.anywhere | self.reduced | _union(self.windows.values())

    def scrambled(self) -> _Reads:
        windows = [_Reads(windows={(w, False): arrays}) for (w, _), arrays in self.windows.items()]
        return _joined([_Reads(0, {}, self.whole | self.anywhere, self.reduced), *windows])


_NOTHING = _Reads()


def overwriting_updates(program: Inlined) -> set[Any]:
    updates = [
        (op, name, operands)
        for op, places in program.uses.items()
        if (name := op.name.partition(".")[2]) in _UPDATE_POSITION
        for operands in places
        if is_done_in_place(name, [operand.type for operand in operands])
    ]
    bit_of: dict[Node, int] = {}
    arrays: dict[Node, tuple[int, int]] = {}
    """For each value: the arrays that it is a view of, and those that it has in another order."""
    wanted = {operands[0] for _, _, operands in updates}
    for node in reversed(program.nodes):
        if node in wanted:
            bit_of[node] = 1 << len(bit_of)
            wanted.update(_viewed(node))
    reads: dict[Node, _Reads] = {}
    for node in program.nodes:
        own = _reads_of(node, [reads[operand] for operand in node.operands])
        if bit := bit_of.get(node, 0):
            own = _Reads(own.whole | bit, own.windows, own.anywhere, own.reduced)
            sources = [arrays[source] for source in _viewed(node)]
            viewed, reordered = (_union(pair[n] for pair in sources) for n in (0, 1))
            arrays[node] = viewed | bit, viewed if _reorders(node) else reordered
        reads[node] = own
    return {
        op
        for op, name, operands in updates
        if _overlaps(
            _written(op, name, operands),
            reads[operands[_UPDATE_POSITION[name]]],
            *arrays[operands[0]],
        )
    }


def is_done_in_place(name: str, operands: Sequence[TensorType]) -> bool:
    """Only a scatter at a single index becomes an update in place."""
    is_single = name != "scatter" or operands[1].size <= len(operands[0].shape)
    return is_single and operands[_UPDATE_POSITION[name]].size > 1


def _overlaps(written: _Window | None, reads: _Reads, viewed: int, reordered: int) -> bool:
    if (reads.anywhere | reads.reduced) & viewed or reads.every() & reordered:
        return True
    if written is None:
        return bool(reads.every() & viewed)
    return any(
        arrays & viewed and not _is_safe(read, is_in_step, written)
        for (read, is_in_step), arrays in reads.windows.items()
    )


def _is_safe(read: _Window, is_in_step: bool, written: _Window) -> bool:
    if read.shape != written.shape:
        return False
    axes = list(zip(read.starts, read.sizes, written.starts, written.sizes, strict=True))
    if any(
        isinstance(a, int) and isinstance(b, int) and (a + m <= b or b + n <= a)
        for a, m, b, n in axes
    ):
        return True
    # Windows that are one element thick along an axis coincide there, or else do not touch.
    return is_in_step and all(m == n and (a == b or n == 1) for a, m, b, n in axes)


def _viewed(node: Node) -> list[Node]:
    """The values whose memory XLA may use for this one."""
    if node.name == EITHER:
        return list(node.operands)
    if node.name not in _VIEWS:
        return []
    sources = [node.operands[0]]
    for source in sources if node.name.endswith("slice") else ():  # it may take back what was added
        sources += source.operands if source.name in _GROWING else ()
        if len(sources) > _MOST_WINDOWS:
            break
    return [source for source in sources if source.type.size == node.type.size]


def _reorders(node: Node) -> bool:
    if node.name not in ("broadcast_in_dim", "transpose"):
        return False
    if node.name == "transpose":
        order = [a for a in integers(node.op, "permutation") if node.operands[0].type.shape[a] > 1]
    else:
        order = [a for a in integers(node.op, "broadcast_dimensions") if node.type.shape[a] > 1]
    return order != sorted(order)


def _reads_of(node: Node, operands: list[_Reads]) -> _Reads:
    if all(reads is _NOTHING for reads in operands) or _is_unfused(node):
        return _NOTHING
    pairs = zip(node.operands, operands, strict=True)
    is_view = node.operands[0] in _viewed(node) and not _reorders(node)
    if node.name in _IN_STEP or is_view:
        size = node.type.size
        return _joined([r if source.type.size == size else r.scrambled() for source, r in pairs])
    if node.name in ("reduce", "reduce_window"):
        return _Reads(reduced=_union(reads.every() for reads in operands))
    if node.name in ("dynamic_slice", "slice") and (window := _read(node)):
        array = operands[0]
        rest = _Reads(0, array.windows, array.anywhere, array.reduced).scrambled()
        here = _Reads(windows={(window, True): array.whole} if array.whole else {})
        return _joined([here, rest, *(start.scrambled() for start in operands[1:])])
    joined = _joined(operands).scrambled()
    if node.name == "broadcast_in_dim" and node.type.size > node.operands[0].type.size:
        return _Reads(0, joined.windows, joined.anywhere)
    return joined


def _is_unfused(node: Node) -> bool:
    """XLA makes a product of a dot or convolution that sums nothing, and drops an idle sort."""
    if node.name == "dot_general":
        layout = stablehlo.DotDimensionNumbers(node.op.attributes["dot_dimension_numbers"])
        shape = node.operands[0].type.shape
        return any(shape[axis] != 1 for axis in layout.lhs_contracting_dimensions)
    if node.name == "convolution":
        layout = stablehlo.ConvDimensionNumbers(node.op.attributes["dimension_numbers"])
        kernel = node.operands[1].type
        return bool(kernel.size != kernel.shape[layout.kernel_output_feature_dimension])
    if node.name == "sort":
        return node.type.shape[int(ir.IntegerAttr(node.op.attributes["dimension"]).value)] != 1
    return node.name in _UNFUSED


def _joined(parts: Sequence[_Reads]) -> _Reads:
    parts = [part for part in parts if part is not _NOTHING]
    if len(parts) == 1:
        return parts[0]
    joined = _Reads()
    for part in parts:
        joined.whole |= part.whole
        joined.anywhere |= part.anywhere
        joined.reduced |= part.reduced
        for key, arrays in part.windows.items():
            joined.windows[key] = joined.windows.get(key, 0) | arrays
    if len(joined.windows) > _MOST_WINDOWS:
        joined.anywhere |= _union(joined.windows.values())
        joined.windows = {}
    return joined


def _read(node: Node) -> _Window | None:
    shape = node.operands[0].type.shape
    if node.name == "dynamic_slice":
        return _window(shape, map(_start, node.operands[1:]), node.type.shape)
    if any(stride != 1 for stride in integers(node.op, "strides")):
        return None
    return _window(shape, integers(node.op, "start_indices"), node.type.shape)


def _written(op: ir.Operation, name: str, operands: Sequence[Node]) -> _Window | None:
    shape = operands[0].type.shape
    if name == "dynamic_update_slice":
        return _window(shape, map(_start, operands[2:]), operands[1].type.shape)
    layout = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    indexed, index, update = layout.scattered_dims_to_operand_dims, operands[1], operands[2].type
    components = index.operands if index.name == "concatenate" else [index][: len(indexed)]
    lengths = [update.shape[axis] for axis in layout.update_window_dims]
    kept = [axis for axis in range(len(shape)) if axis not in layout.inserted_window_dims]
    is_one_window = math.prod(lengths) == update.size and len(kept) == len(lengths)
    if not is_one_window or not index.type.size == len(components) == len(indexed):
        return None
    starts = dict(zip(indexed, map(_start, components), strict=True))
    sizes = dict(zip(kept, lengths, strict=True))
    axes = range(len(shape))
    return _window(shape, (starts.get(a, 0) for a in axes), [sizes.get(a, 1) for a in axes])


def _window(shape: Sequence[int], starts: Iterable[int | Node], sizes: Sequence[int]) -> _Window:
    """With its starts clamped, and without the axes of length 1."""

    def clamped(start: int | Node, room: int) -> int | Node:
        return min(max(start, 0), room) if isinstance(start, int) else start if room else 0

    axes: list[tuple[Any, ...]] = [
        (n, clamped(start, n - size), size)
        for n, start, size in zip(shape, starts, sizes, strict=True)
        if n != 1
    ]
    return _Window(*(tuple(axis[column] for axis in axes) for column in range(3)))


def _start(index: Node) -> int | Node:
    while index.name in ("broadcast_in_dim", "reshape") or (
        index.name == "convert" and index.operands[0].type.dtype == index.type.dtype
    ):
        index = index.operands[0]
    value = splat_value(index.op) if index.name == "constant" else None
    return index if value is None else int(value)


def _union(sets: Iterable[int]) -> int:
    union = 0
    for bits in sets:
        union |= bits
    return union
