"""Saves and restores the Python objects that a traced frame changes, and lists what they hold."""

from __future__ import annotations

import collections
import enum
import numbers
import re
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safecast.frameworks.torch import private_frames

_MOST_VALUES, _MOST_DEPTH = 20_000, 6
_MISSING = object()
_IMMUTABLE_TYPE = 1 << 8
"""CPython's flag on types that are written in C."""
_IDLE_THREADS = ("torch._inductor", "tqdm")
"""The modules whose threads touch none of the program's objects."""
_OPAQUE = (type, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module, enum.Enum)


def is_alone() -> bool:
    """True if no other thread could see, or lose its own work to, a change that is undone."""

    def module_of(thread: threading.Thread) -> str:
        return str(getattr(vars(thread).get("_target"), "__module__", type(thread).__module__))

    others = (x for x in threading.enumerate() if x is not threading.current_thread())
    return all(x.name == "safecast" or module_of(x).startswith(_IDLE_THREADS) for x in others)


@dataclass(frozen=True)
class Place:
    name: str
    read: Callable[[], Any]
    """Gives a shallow copy."""
    write: Callable[[Any], object]


def places_of(
    source: str,
    kind: str,
    local: Mapping[str, Any],
    globals_: dict[str, Any],
    cells: Mapping[str, Any],
) -> Iterator[Place]:
    """Raises NotImplementedError for what cannot be restored."""
    name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
    if kind == "global":
        owner, dot, attribute = source.rpartition(".")
        scope = vars(private_frames.resolve(owner, local, globals_)) if dot else globals_
        yield _entry(name, scope, attribute if dot else name)
        return
    if kind == "cell" and source == "None":
        yield from (_cell(name, cell) for name, cell in cells.items())
        return
    target = private_frames.resolve(source, local, globals_)
    if isinstance(target, types.CellType):
        yield _cell(name, target)
    elif type(target) in (dict, collections.OrderedDict, collections.defaultdict, set):
        yield Place(name, target.copy, lambda saved: (target.clear(), target.update(saved)))
    elif type(target) in (list, collections.deque):
        yield Place(name, target.copy, lambda saved: (target.clear(), target.extend(saved)))
    elif _is_all_in_its_dict(target):
        own = vars(target)
        yield Place(name, own.copy, lambda saved: (own.clear(), own.update(saved)))
    else:
        raise NotImplementedError(f"it changes a {type(target).__name__}, which cannot be undone")


def _is_all_in_its_dict(target: Any) -> bool:
    def is_plain(kind: type) -> bool:
        is_in_python = "__module__" in vars(kind) and not kind.__flags__ & _IMMUTABLE_TYPE
        is_namespace = kind in (object, types.SimpleNamespace)
        return is_namespace or (is_in_python and not vars(kind).get("__slots__"))

    return type(getattr(target, "__dict__", None)) is dict and all(
        map(is_plain, type(target).__mro__)
    )


def _entry(name: str, scope: dict[str, Any], key: str) -> Place:
    def write(saved: Any) -> object:
        return scope.pop(key, None) if saved is _MISSING else scope.update({key: saved})

    return Place(name, lambda: scope.get(key, _MISSING), write)


def _cell(name: str, cell: Any) -> Place:
    return Place(name, lambda: cell.cell_contents, lambda x: setattr(cell, "cell_contents", x))


def leaves_of(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors, arrays and plain values by their paths, with the length of each container."""
    found: dict[str, Any] = {}

    def walk(path: str, value: Any, depth: int) -> None:
        if len(found) > _MOST_VALUES:
            raise NotImplementedError(f"it gives or changes over {_MOST_VALUES:,} values")
        parts: Mapping[str, Any] = {}
        if torch.is_tensor(value) or isinstance(value, (str, bytes, type(None))):
            found[path] = value
        elif isinstance(value, (numbers.Number, np.ndarray, np.generic)):
            found[path] = np.array(value)
        elif isinstance(value, (list, tuple, collections.deque)):
            found[f"len({path})"] = str(len(value))
            parts = {f"[{n}]": x for n, x in enumerate(value)}
        elif isinstance(value, (dict, set, frozenset)):
            found[f"len({path})"] = str(len(value))
            items = dict.items(value) if isinstance(value, dict) else ()
            parts = {f"[{key!r}]": x for key, x in items if isinstance(key, (str, int))}
        elif not isinstance(value, _OPAQUE):
            parts = {f".{name}": x for name, x in getattr(value, "__dict__", {}).items()}
        for step, part in parts.items() if depth < _MOST_DEPTH else ():
            walk(path + step, part, depth + 1)

    for name, root in roots.items():
        walk(name, root, 0)
    return found
