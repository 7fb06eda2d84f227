"""Notices C++ extensions under which a kernel in Python could deadlock.

A function bound with pybind11 holds the GIL. If it waits for threads of its own that call ATen's
ops, a watched op would wait for that GIL for ever.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

import torch

from safecast.adapter import Detach
from safecast.frameworks.torch import private

_LOAD = "importlib.machinery:ExtensionFileLoader.create_module"
_CALLS_OPS = b"_ZN2at4_ops"
_STARTS_THREADS = (b"GOMP_parallel", b"__kmpc_fork", b"invoke_parallel", b"_M_start_thread")
_SYMBOLS_BYTES = 2**21
"""The names that a library imports lie near its start."""


def on_risky_extension(callback: Callable[[str], None]) -> Detach:
    """Calls back with the name of each that is loaded, now or later."""

    def load(original: Callable[..., Any], loader: Any, spec: Any) -> Any:
        if _is_risky(loader.path):
            callback(spec.name)
        return original(loader, spec)

    for name, module in list(sys.modules.items()):
        if type(module) is type(sys) and _is_risky(str(vars(module).get("__file__"))):
            callback(name)
    return private.wrap(_LOAD, load)


def _is_risky(path: str) -> bool:
    if not path.endswith(tuple(EXTENSION_SUFFIXES)) or path.startswith(torch.__path__[0] + os.sep):
        return False
    with (
        contextlib.suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data.find(_CALLS_OPS, 0, _SYMBOLS_BYTES) >= 0 and data.find(b"pybind11") >= 0:
            return any(data.find(word, 0, _SYMBOLS_BYTES) >= 0 for word in _STARTS_THREADS)
    return False
