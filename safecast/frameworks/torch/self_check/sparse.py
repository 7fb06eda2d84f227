"""The self-check for the kernels of sparse tensors, which have dispatch keys of their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from safecast.frameworks.torch.guard.eager import forms_of
from safecast.frameworks.torch.ir.calls import flattened, may_overlap_itself
from safecast.frameworks.torch.run import sparse_call
from safecast.frameworks.torch.run.kernel_ops import SPARSE
from safecast.frameworks.torch.run.kernels import kind_of
from safecast.frameworks.torch.run.snapshot import address, written_by
from safecast.frameworks.torch.run.sparse_call import (
    RowUpdate,
    SparseCall,
    is_row_update,
    is_sparse,
    stored,
)
from safecast.frameworks.torch.self_check.kernels import WatchedOp
from safecast.frameworks.torch.self_check.watch import KernelWatch, Kind


def watched_sparse_kernels(watch: KernelWatch) -> Iterator[WatchedSparseOp]:
    for key in ("SparseCPU", "SparseCsrCPU") * ("cpu" in watch.self_check.guard.devices):
        forms = (pair for name in SPARSE for pair in forms_of(name, key))
        yield from (WatchedSparseOp(watch, "cpu", key, *pair) for pair in forms)


class WatchedSparseOp(WatchedOp):
    def set_in_sight(self, is_in_sight: bool) -> None:
        """Gloo's threads call two of the ops, and no gate holds them while the table changes."""
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_at_risk = has_ranks and self._name in ("add", "_coalesce") and not self.is_convicted
        super().set_in_sight(is_in_sight and not is_at_risk)

    def _kind_of(self, arguments: Any, options: Any) -> Kind | None:
        with self._checking():  # to reach the values is an op, which a profiler would count
            return self._find_kind(arguments, options)

    def _find_kind(self, arguments: Any, options: Any) -> Kind | None:
        given = self._inputs(arguments, options)
        if self._name == "add" and is_sparse(given["self"]):
            return None  # it adds two numbers at most, and the layout decides its indices
        written = map(stored, written_by(self._op, arguments, options))
        is_shared, values = any(map(may_overlap_itself, written)), flattened(given.values())
        layouts = (x.layout for x in values if torch.is_tensor(x))
        key = is_shared, *layouts, *map(kind_of, map(stored, values))
        if not (kind := self._kinds.get(key)):
            has_route = not is_shared and sparse_call.has_route(given)
            read = [given["other"]] * 2 if is_row_update(self._name, given) else values
            size = sparse_call.bytes_for(read) if has_route else None
            kind = self._add_kind(key, f"sparse {self._name}", size)
        return None if kind is None or kind.check.is_over else kind

    def _call_of(self, arguments: Any, options: Any) -> SparseCall:
        given = self._inputs(arguments, options)
        if is_row_update(self._name, given):
            return RowUpdate(self._pure, given)
        written = {address(stored(x)) for x in written_by(self._op, arguments, options)}
        for name, x in given.items():
            if torch.is_tensor(x) and address(stored(x)) in written:
                given[name] = x.clone()
        return SparseCall(self._pure, given)
