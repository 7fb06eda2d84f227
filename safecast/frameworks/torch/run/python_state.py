"""Saves and restores the Python objects that a frame may change, and lists what they hold."""

from __future__ import annotations

import collections
import contextlib
import enum
import numbers
import operator
import random
import re
import sys
import threading
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from safecast.frameworks.torch import private_frames
from safecast.guard.user_line import remoteness

_MOST_VALUES, _MOST_DEPTH = 20_000, 6
_MISSING, _ORDER = object(), ("order",)
_SEQUENCES = (list, collections.deque)
_CONTAINERS = (*_SEQUENCES, dict, collections.OrderedDict, collections.defaultdict, set)
_IMMUTABLE_TYPE = 1 << 8
"""CPython's flag on types that are written in C."""
_IDLE_THREADS = ("torch._inductor", "tqdm")
"""The modules whose threads touch none of the program's objects."""
_OPAQUE = (type, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module, enum.Enum)


def is_alone() -> bool:
    """True if no other thread could see, or lose its own work to, a change that is undone."""

    def module_of(thread: threading.Thread) -> str:
        return str(getattr(vars(thread).get("_target"), "__module__", type(thread).__module__))

    others = set(threading.enumerate()) - {
        threading.current_thread(),
        *private_frames.compile_threads(),
    }
    return all(
        x.name == "safecast" or module_of(x).startswith(_IDLE_THREADS) or _is_autograds(x)
        for x in others
    )


def _is_autograds(thread: threading.Thread) -> bool:
    """It runs a GPU's backward passes, and only while the thread that asked for one waits."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread.native_id}/comm") as name:
        return name.read().startswith("pt_autograd")
    return False


class Place:
    """One mutable object, as it was before a run."""

    def __init__(self, name: str, target: Any, keys: Collection[str] | None = None) -> None:
        """`keys` are the only ones that count, as of a module's globals."""
        self.name, self._target, self._keys = name, target, keys
        self._before = self._read()
        self.is_compared = True

    def changes(self) -> dict[Any, Any]:
        """The entries that are other objects now. None stands for one that is gone."""
        before, now = self._before, self._read()
        keys = (k for k in {**before, **now} if before.get(k, _MISSING) is not now.get(k, _MISSING))
        changes = {key: now.get(key) for key in keys}
        if type(self._target) is collections.OrderedDict and any(map(operator.is_not, before, now)):
            changes[_ORDER] = _order(now)
        if isinstance(self._target, random.Random) and before == now:
            return {}
        return changes

    def earlier(self, key: Any) -> Any:
        return _order(self._before) if key is _ORDER else self._before.get(key)

    def restore(self) -> None:
        target, before = self._target, self._before
        if self._keys is not None:
            for key in self.changes():
                target.update({key: before[key]}) if key in before else target.pop(key)
        elif isinstance(target, types.CellType):
            target.cell_contents = before.get(0)
        elif isinstance(target, random.Random):
            target.setstate(before["state"])
        else:
            target.clear()
            refill = target.extend if isinstance(target, _SEQUENCES) else target.update
            refill(before if isinstance(target, dict) else before.values())

    def _read(self) -> dict[Any, Any]:
        target = self._target
        if isinstance(target, types.CellType):
            with contextlib.suppress(ValueError):  # it is empty
                return {0: target.cell_contents}
            return {}
        if isinstance(target, random.Random):
            return {"state": target.getstate()}
        if isinstance(target, set):
            return {x: x for x in target}
        if isinstance(target, _SEQUENCES):
            return dict(enumerate(target))
        return {k: target[k] for k in (target if self._keys is None else self._keys) if k in target}


def _order(entries: Mapping[Any, Any]) -> str:
    return repr([key if isinstance(key, (str, int)) else None for key in entries])


class Places(dict[int, Place]):
    """By the ids of their objects."""

    def add_listed(
        self, source: str, kind: str, local: Mapping[str, Any], scope: dict[str, Any]
    ) -> None:
        """For one that Dynamo lists. Raises NotImplementedError if it cannot be restored."""
        name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
        if kind == "global":
            owner, dot, key = source.rpartition(".")
            scope = vars(private_frames.resolve(owner, local, scope)) if dot else scope
            self[-len(self) - 1] = Place("the globals", scope, [key if dot else name])
        elif (kind, source) != ("cell", "None"):  # else it is the frame's own
            target = private_frames.resolve(source, local, scope)
            if not self._add(name, target):
                raise NotImplementedError(
                    f"it changes a {type(target).__name__}, which cannot be undone"
                )

    def add_reachable(self, roots: Mapping[str, Any], codes: Collection[types.CodeType]) -> None:
        """For the changes that Dynamo has missed: the nearest of the program's own objects."""
        queue, seen, traced = collections.deque(roots.items()), set[int](), set(map(id, codes))
        while queue and len(seen) < _MOST_VALUES:
            name, value = queue.popleft()
            if id(value) in seen or isinstance(
                value, (str, int, float, torch.Tensor, types.ModuleType)
            ):
                continue
            seen.add(id(value))
            parts: Iterable[tuple[str, Any]] = ()
            if isinstance(value, types.FunctionType) and id(value.__code__) in traced:
                used = ((x, value.__globals__.get(x)) for x in value.__code__.co_names)
                parts = [
                    *zip(value.__code__.co_freevars, value.__closure__ or (), strict=True),
                    *used,
                ]
            elif isinstance(value, type):
                parts = vars(value).items() if _is_programs(value) else ()
            elif type(value) in (tuple, *_CONTAINERS) and len(value) <= _MOST_VALUES:
                self._add(name, value)
                items = value.items() if isinstance(value, dict) else enumerate(value)
                parts = (
                    (f"{name}[{key if isinstance(key, (str, int)) else ...!r}]", x)
                    for key, x in items
                )
            elif type(value) in (types.CellType, random.Random) and self._add(name, value):
                parts = [(name, self[id(value)].earlier(0))]
            elif _is_programs(type(value)) and self._add(name, value):
                parts = [(name, type(value)), *((f"{name}.{k}", x) for k, x in vars(value).items())]
            queue.extend(parts)

    def _add(self, name: str, target: Any) -> bool:
        kind = type(target)
        if kind not in (*_CONTAINERS, types.CellType, random.Random):
            if not _is_all_in_its_dict(target):
                return False
            target = vars(target)
        if id(target) not in self:
            self[id(target)] = place = Place(name, target)
            place.is_compared = not _is_torchs_context(kind)
        return True


def _is_torchs_context(kind: type) -> bool:
    """Such as `autocast`. What it notes for its own exit is nothing that a caller sees."""
    return kind.__module__.startswith("torch.") and hasattr(kind, "__exit__")


def _is_programs(kind: type) -> bool:
    """A library's objects hold caches, which only the uncompiled function may fill."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_users = kind.__module__ == "__main__" or (file and not remoteness(file))
    return bool(is_users) or kind in (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


def _is_all_in_its_dict(target: Any) -> bool:
    def is_plain(kind: type) -> bool:
        is_in_python = "__module__" in vars(kind) and not kind.__flags__ & _IMMUTABLE_TYPE
        is_namespace = kind in (object, types.SimpleNamespace)
        return is_namespace or (is_in_python and not vars(kind).get("__slots__"))

    return type(getattr(target, "__dict__", None)) is dict and all(
        map(is_plain, type(target).__mro__)
    )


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
        found[f"type({name})"] = "None" if root is None else "a value"
        walk(name, root, 0)
    return found
