"""Runs a probe: one shift of an array of values by an array of amounts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import te

from safecast._errors import SafecastError
from safecast.frameworks.tvm.rewrite import shift_graph
from safecast.table.graph import GraphView

# What an undefined shift gives depends on the instruction, so try a vector loop and a scalar one.
_SIZES = (256, 1)


def probe_graphs(probe: Mapping[str, Any]) -> Iterator[GraphView]:
    yield shift_graph(probe["op"], probe["dtype"], "llvm")


def run_probe(probe: Mapping[str, Any]) -> str | None:
    columns = [np.array(probe[key], probe["dtype"]) for key in ("values", "amounts", "expect")]
    if len({len(column) for column in columns}) != 1:
        raise SafecastError("values, amounts and expect must be equally long")
    for size in _SIZES:
        kernel = _compile(probe["op"], probe["dtype"], size)
        for start in range(0, len(columns[0]), size):
            values, amounts, want = (np.resize(column[start:], size) for column in columns)
            tensors = [tvm.runtime.tensor(a) for a in (values, amounts, np.zeros_like(values))]
            kernel(*tensors)
            got = tensors[-1].numpy()
            if (wrong := np.flatnonzero(got != want)).size:
                return f"got {got[wrong[0]]} where {want[wrong[0]]} is right"
    return None


def _compile(op: str, dtype: str, size: int) -> Any:
    values, amounts = (te.placeholder((size,), dtype, name) for name in ("values", "amounts"))
    shifted = te.compute((size,), lambda i: getattr(tvm.tirx, op)(values[i], amounts[i]))
    return tvm.compile(te.create_prim_func([values, amounts, shifted]), "llvm")
