"""Describes live tensors, and remembers on each storage which call last wrote to it."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import dtype_name
from safecast.frameworks.torch.run.snapshot import wide
from safecast.record.format import OUTSIDE, Value, stored_order
from safecast.record.writer import Described, Stream

_NOTE, _MOST_VIEWS = "_safecast_note", 64
_SMALL_BYTES = 2**20
"""NumPy may write to memory unseen, so one from outside is read anew each time, if it is small."""


@dataclass
class _Note:
    stream: Stream | None
    origin: int
    views: dict[Any, Described] = field(default_factory=dict)


def origin_of(stream: Stream, tensor: Any) -> int:
    note = getattr(tensor.untyped_storage(), _NOTE, None)
    return int(note.origin) if note and note.stream is stream else OUTSIDE


def forget(tensor: Any) -> None:
    """It counts as data from outside again."""
    vars(tensor.untyped_storage()).pop(_NOTE, None)


def is_whole(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def as_input(stream: Stream, tensor: Any) -> str:
    storage = tensor.untyped_storage()
    if (note := getattr(storage, _NOTE, None)) is None:
        setattr(storage, _NOTE, note := _Note(None, OUTSIDE))
    origin = note.origin if note.stream is stream else OUTSIDE
    view = _view(tensor)
    if (described := note.views.get(view)) is None:
        described = _describe(stream, tensor)
        if origin != OUTSIDE or tensor.nbytes > _SMALL_BYTES:
            if len(note.views) > _MOST_VIEWS:
                note.views.clear()
            note.views[view] = described
    else:
        stream.keep(described.digest, lambda: _memory(tensor))
    return described.entry(origin, has_samples=origin == OUTSIDE)


def as_output(stream: Stream, tensor: Any) -> str:
    described = _describe(stream, tensor)
    setattr(
        tensor.untyped_storage(), _NOTE, _Note(stream, stream.number, {_view(tensor): described})
    )
    return described.entry(stream.number)


def _view(tensor: Any) -> tuple[Any, ...]:
    return (
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _describe(stream: Stream, tensor: Any) -> Described:
    strides = () if tensor.is_contiguous() else tensor.stride()
    return stream.describe(
        _memory(tensor), dtype_name(tensor.dtype), tensor.itemsize, tensor.shape, strides
    )


def _memory(tensor: Any) -> Any:
    """Its bytes without gaps. They are its own, where that can be."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        with private.unobserved():
            order = range(tensor.dim()) if tensor.is_contiguous() else stored_order(tensor.stride())
            tensor = tensor.detach().permute(*order).resolve_conj().resolve_neg().contiguous()
    if not (count := tensor.nbytes):
        return np.empty(0, np.uint8)
    memory = (ctypes.c_char * count).from_address(tensor.data_ptr())
    memory.owner = tensor
    return np.frombuffer(memory, np.uint8)


def tensor_of(value: Value, array: Any) -> Any:
    """With its recorded strides, unless its elements overlap."""
    words = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy())
    tensor = (
        words.view(getattr(torch, value.dtype))
        if array.size
        else words.to(getattr(torch, value.dtype))
    ).view(tuple(value.shape))
    if not value.strides or not all(value.strides) or max(value.strides) > 64 * array.size:
        return tensor
    try:
        return torch.empty_strided(
            tuple(value.shape), tuple(value.strides), dtype=tensor.dtype
        ).copy_(tensor)
    except RuntimeError:
        return tensor


def array_of(tensor: Any) -> Any:
    return tensor.detach().to(wide(tensor.dtype)).resolve_conj().resolve_neg().numpy()
