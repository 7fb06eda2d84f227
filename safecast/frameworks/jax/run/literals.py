"""Arrays to and from MLIR's `dense<...>` text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from safecast.frameworks.jax.ir.dtypes import bits, is_float, mlir_text, parse_type
from safecast.table import TensorType

Array: TypeAlias = "np.ndarray[Any, Any]"

_LONGEST_LIST = 100
_LONGEST_PERIOD = 4096


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype, dtype))
    return found


def type_of_array(array: Array) -> TensorType:
    return TensorType(array.dtype.name, array.shape)


def same_bits(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))


def parse_dense(text: str) -> Array:
    body, _, type_text = text.removeprefix("dense<").rpartition("> : ")
    tensor = parse_type(type_text)
    if body.startswith('"'):
        raw = np.frombuffer(bytes.fromhex(body[3:-1]), np.uint8)
        if tensor.dtype == "bool" and raw.size != tensor.size:
            raw = np.unpackbits(raw, count=tensor.size, bitorder="little")
        flat = raw.view(numpy_dtype(tensor.dtype))
    else:
        flat = _parse_numbers(re.findall(r"[^\s,\[\]()]+", body), tensor.dtype)
    if flat.size == 1:
        return np.broadcast_to(flat[0], tensor.shape)
    return flat.reshape(tensor.shape)


def _parse_numbers(words: list[str], dtype: str) -> Array:
    target = numpy_dtype(dtype)
    if dtype.startswith("complex"):
        return _parse_numbers(words, f"float{bits(dtype) // 2}").view(target)
    if dtype == "bool":
        return np.array([word == "true" for word in words], bool)
    if not is_float(dtype):
        wide = np.uint64 if dtype.startswith("u") else np.int64
        return np.array(list(map(int, words)), wide).astype(target)
    numbers = np.array([1.0 if "x" in word else float(word) for word in words]).astype(target)
    for position, word in enumerate(words):
        if "x" in word:
            numbers.view(f"u{target.itemsize}")[position] = int(word, 16)
    return numbers


def format_dense(array: Array) -> str:
    if is_splat(array):
        body = _format_number(array.flat[0])
    elif array.size > _LONGEST_LIST and bits(array.dtype.name) >= 8:
        body = f'"0x{array.tobytes().hex()}"'
    else:
        body = _format_nested(array) if array.size else ""
    return f"dense<{body}> : {mlir_text(type_of_array(array))}"


def is_splat(array: Array) -> bool:
    if not array.size or not any(array.strides):
        return bool(array.size)
    return bool(array.tobytes() == array.flat[0].tobytes() * array.size)


def _format_nested(array: Any) -> str:
    if not array.ndim:
        return _format_number(array)
    return f"[{', '.join(map(_format_nested, array))}]"


def _format_number(number: Any) -> str:
    dtype = number.dtype.name
    if dtype.startswith("complex"):
        return f"({_format_number(number.real)}, {_format_number(number.imag)})"
    if is_float(dtype):
        return f"0x{int(np.array(number).view(f'u{number.dtype.itemsize}')):X}"
    return str(bool(number)).lower() if dtype == "bool" else str(int(number))


def period(array: Array) -> Array:
    """The shortest flat start of `array` that `np.resize` makes the whole from, if one is short."""
    flat, data = array.ravel(), array.tobytes()
    for length in range(1, min(flat.size, _LONGEST_PERIOD)):
        if data.startswith(memoryview(data)[length * flat.itemsize :]):
            return flat[:length]
    return flat


def repeated_to(pattern: Array, shape: Sequence[int]) -> Array:
    """As `np.resize`, which takes seconds to repeat a short pattern millions of times."""
    size = math.prod(shape)
    return np.tile(pattern.ravel(), -(-size // max(pattern.size, 1)))[:size].reshape(shape)


def as_list(array: Array) -> list[Any]:
    """Python values that fill the array when repeated. Complex numbers become strings."""
    repeated, dtype = period(array), array.dtype.name
    kind: Any = bool if dtype == "bool" else int if "int" in dtype else float
    return [str(complex(x)) if dtype.startswith("complex") else kind(x) for x in repeated] or [0]


def is_constant(x: Array) -> bool:
    """True if it holds one value throughout, or is a lone zero."""
    flat = x.reshape(-1)
    if flat.size < 2:
        return flat.size == 1 and bool(flat[0] == 0)
    return all(bool((part == flat[0]).all()) for part in (flat[-64:], flat))
