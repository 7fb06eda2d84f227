"""What a recording holds, as its writer and its reader both know it."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

FORMAT = 1
MANIFEST, JOURNAL, VALUES = "recording.json", "calls.jsonl", "values"
CUT_SHORT = "cut-short"
"""An empty file, there if a journal could not be written to its end."""
DEFAULT_CAP = 2**30
MOST_LINE_BYTES, MOST_VALUE_BYTES = 2**26, 2**34
SAMPLES = 8
OUTSIDE = -1
"""The origin of a value that no recorded call has made."""
NUMBER, GENERATOR = "number", "generator"
"""In the place of a dtype: a Python number, whose digest is its text, and a generator's state."""


class Value(NamedTuple):
    digest: str
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    """Empty for row-major order. Its bytes are stored with the longest stride first."""
    origin: int
    """The number of the call that last wrote to its memory."""
    samples: str
    """Some of its stored elements, in base64."""

    @property
    def type(self) -> tuple[Any, ...]:
        return self.dtype, *self.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def sampled(self) -> Any:
        return np.frombuffer(base64.b64decode(self.samples), dtype_of(self.dtype))


@dataclass(frozen=True, eq=False)
class Program:
    """One op with its plain arguments, or one compiled graph."""

    framework: str
    name: str
    form: Any
    """The adapter's own, as JSON. It is None if the program could not be written down."""
    is_compiled: bool = False
    draws: bool = False
    lines: Sequence[str | None] = ()
    """Of its ops. They lie apart from `form`, which an edit elsewhere in the file leaves alone."""
    workspaces: Sequence[int] = ()
    """The outputs that may hold anything."""


class Line(NamedTuple):
    place: str
    """As "train.py:12"."""
    text: str
    """A digest of its source, by which runs line up though the file has been edited."""


@dataclass(frozen=True)
class Environment:
    """Of one framework in one process."""

    release: str = ""
    host: Mapping[str, Any] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What rules' conditions ask about."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    explains: Mapping[str, str] = field(default_factory=dict)
    """For a setting that can change results beyond rounding: "draws", "precision" or "anything"."""


class Call(NamedTuple):
    number: int
    program: Program
    line: Line
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    environment: Environment
    replaced: Sequence[int] = ()
    """The calls whose results were overwritten unread since the call before."""


def dtype_of(name: str) -> np.dtype[Any]:
    """Raises TypeError for a name that is not that of a number's type."""
    kind = getattr(ml_dtypes, name, None) or getattr(np, "bool_" if name == "bool" else name, None)
    if (
        not (isinstance(kind, type) and issubclass(kind, np.generic))
        or np.dtype(kind).kind in "OSUmM"
    ):
        raise TypeError(f"unknown dtype {name!r}")
    return np.dtype(kind)


def stored_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def sealed(entry: str) -> bytes:
    """A line of the journal: a checksum, and the entry."""
    data = entry.encode()
    return b'["%08x",%b]\n' % (zlib.crc32(data), data)


def unsealed(line: bytes) -> bytes:
    """Raises ValueError."""
    if int(line[2:10], 16) != zlib.crc32(entry := line[12:-2]):
        raise ValueError("its checksum is wrong")
    return entry
