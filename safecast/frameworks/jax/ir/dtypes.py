"""MLIR's tensor types, in NumPy's terms."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

from safecast.table import TensorType
from safecast.table.vocabulary import DTYPES


def _mlir_name(dtype: str) -> str:
    irregular = {
        "bool": "i1",
        "bfloat16": "bf16",
        "complex64": "complex<f32>",
        "complex128": "complex<f64>",
    }
    stem, _, layout = dtype.partition("_")
    return irregular.get(dtype) or stem.replace("float", "f").replace("int", "i") + layout.upper()


MLIR_NAMES = {name: _mlir_name(name) for names in DTYPES.values() for name in names}
_NUMPY_NAMES = {mlir: name for name, mlir in MLIR_NAMES.items()}
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(complex<\w+>|\w+)[,>]")


def mlir_text(tensor: TensorType) -> str:
    return f"tensor<{''.join(f'{n}x' for n in tensor.shape)}{MLIR_NAMES[tensor.dtype]}>"


def type_of(value: Any) -> TensorType:
    """The dtype is "" for a token, a tuple, or a tensor of unknown shape."""
    return parse_type(str(value.type))


@functools.lru_cache(maxsize=1024)
def parse_type(text: str) -> TensorType:
    found = _TENSOR.match(text)
    if not found or found[2] not in _NUMPY_NAMES:
        return TensorType("", ())
    return TensorType(_NUMPY_NAMES[found[2]], tuple(map(int, found[1].split("x")[:-1])))


@functools.cache
def bits(dtype: str) -> int:
    return 1 if dtype == "bool" else int(re.findall(r"\d+", dtype)[0])


def integer_range(dtype: str) -> tuple[int, int]:
    least = 0 if dtype.startswith("u") else -(2 ** (bits(dtype) - 1))
    return least, least + 2 ** bits(dtype) - 1


def is_complex(dtype: str) -> bool:
    return dtype in DTYPES["complex"]


def is_float(dtype: str) -> bool:
    return dtype in DTYPES["floating"]


def is_integer(dtype: str) -> bool:
    return dtype in DTYPES["integer"]


def may_use_tf32(
    device: str, op: str, dtypes: Collection[str], precision: Callable[[], str]
) -> bool:
    """On CUDA, a product rounds single operands to 10 bits unless its precision is the highest."""
    if device != "cuda" or op not in ("dot_general", "convolution"):
        return False
    return not {"float32", "complex64"}.isdisjoint(dtypes) and precision().count("HIGHEST") < 2
