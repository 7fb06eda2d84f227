"""Lets a program's host callbacks happen once, however often the self-check runs it."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from safecast.frameworks.jax.ir.dtypes import type_of
from safecast.frameworks.jax.ir.ops import attributes_of
from safecast.frameworks.jax.run.lowered import CALLBACK_TARGET, Lowered, has_side_effect
from safecast.frameworks.jax.run.roundings import Rounding, coarseness_of
from safecast.table import TensorType

_MOST_BYTES, _BYTES_OF_AN_ENTRY = 2**28, 1024
_thread = threading.local()


def is_in_callback() -> bool:
    """There, to wait for a result may be to wait for the program that made the callback."""
    return bool(getattr(_thread, "depth", 0))


class _Signature(NamedTuple):
    tokens: int
    results: list[TensorType]
    is_pure: bool


class CallbackReplay:
    """What the callbacks answered in the real run of one call, for other runs to be told."""

    def __init__(self, callbacks: Sequence[Any], lowered: Lowered) -> None:
        self._callbacks = callbacks
        self._rounding = Rounding(coarseness_of(lowered.coarsest_float) if callbacks else 0, True)
        self._signatures = {}
        self._is_given_buffers = any(
            "buffer_python" in target for target, _ in lowered.custom_calls
        )
        for target, op in lowered.custom_calls if callbacks else ():
            index = re.search(r"index = (\d+) : ui64", str([*map(str, attributes_of(op).values())]))
            if target.endswith(CALLBACK_TARGET) and index:
                results = [tensor for tensor in map(type_of, op.results) if tensor.dtype]
                tokens = len(op.results) - len(results)
                self._signatures[int(index[1])] = _Signature(
                    tokens, results, not has_side_effect(op)
                )
        self._mode = "live"
        self._entries: list[list[tuple[list[Any], Any]]] = []
        self._pending: list[deque[tuple[list[Any], Any]]] = []
        self._bytes = 0
        self.is_faithful = True
        """False if the last replay had to make up an answer."""

    @property
    def can_replay(self) -> bool:
        """Old releases hand over opaque handles, and `buffer_callback` writes in place."""
        return all(map(callable, self._callbacks)) and not self._is_given_buffers

    @property
    def is_full(self) -> bool:
        return self._bytes > _MOST_BYTES

    def wrapped(self) -> list[Callable[..., Any]]:
        return [functools.partial(self._answer, index) for index in range(len(self._callbacks))]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The caller lets one run through at a time, and waits for its end."""
        self.forget()
        with self._in_mode("recording"):
            yield

    @contextlib.contextmanager
    def replaying(self, *, asks_again: bool = False) -> Iterator[None]:
        """With `asks_again`, a pure callback is really called if its arguments are new."""
        self._pending, self.is_faithful = [deque(entries) for entries in self._entries], True
        with self._in_mode("healing" if asks_again else "replaying"):
            yield

    def forget(self) -> None:
        self._entries, self._pending, self._bytes = [[] for _ in self._callbacks], [], 0

    @contextlib.contextmanager
    def _in_mode(self, mode: str) -> Iterator[None]:
        self._mode = mode
        try:
            yield
        finally:
            self._mode = "live"

    def _answer(self, index: int, *args: Any) -> Any:
        if self._mode == "live":
            return self._call(index, args)
        tokens, results, is_pure = self._signatures[index]
        if self._mode == "recording":
            answer = self._call(index, args)
            if results and not self.is_full:
                asked, given = ([np.array(x) for x in part[tokens:]] for part in (args, answer))
                self._bytes += sum(x.nbytes for x in asked + given) + _BYTES_OF_AN_ENTRY
                self._entries[index].append((asked, given))
            return answer
        from safecast.frameworks.jax.run.comparison import agree  # see self_check.py

        asked, given = self._pending[index].popleft() if self._pending[index] else ([], [])
        roundings = [self._rounding] * len(asked)
        if results and not (given and agree(args[tokens:], asked, roundings)):
            if is_pure and self._mode == "healing":
                return self._call(index, args)
            self.is_faithful = False
        return (*args[:tokens], *(given or (np.zeros(shape, dtype) for dtype, shape in results)))

    def _call(self, index: int, args: tuple[Any, ...]) -> Any:
        _thread.depth = getattr(_thread, "depth", 0) + 1
        try:
            return self._callbacks[index](*args)
        finally:
            _thread.depth -= 1
