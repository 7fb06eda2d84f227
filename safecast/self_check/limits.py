"""The time and the memory that one run of a reference may take."""

from __future__ import annotations

import contextlib
import math
import mmap
import resource
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from safecast import _clock

SECONDS, _THOROUGH_SECONDS = 4.0, 600.0
_SPARE_BYTES, _HOST_SHARE, _DEVICE_SHARE = 200 * 2**20, 0.2, 0.08
_THOROUGH_MULTIPLE = 16
_checking = threading.Lock()


class Usage(NamedTuple):
    in_use: int
    peak: int
    free: float = math.inf
    mapped: int = 0
    """The part in use that files back."""


class Memory:
    """The host's or one device's. It tells the program's own peak from that of the checks, so that
    one check does not raise the next one's cap."""

    def __init__(self, usage: Callable[[], Usage], spare_share: float) -> None:
        self.usage, self.spare_share = usage, spare_share
        self.own_peak = self._peak_with_checks = self.mapped_before = 0

    def begin_check(self) -> None:
        now = self.usage()
        is_new_peak = now.peak > self._peak_with_checks
        self.own_peak = now.peak if is_new_peak else max(self.own_peak, now.in_use)
        self.mapped_before = now.mapped

    def end_check(self) -> None:
        self._peak_with_checks = self.usage().peak


def _host_usage() -> Usage:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "linux":
        return Usage(HOST.own_peak or peak, peak)
    with open("/proc/self/statm", "rb") as sizes:
        resident, mapped = map(int, sizes.read().split()[1:3])
    return Usage(resident * mmap.PAGESIZE, peak * 1024, mapped=mapped * mmap.PAGESIZE)


HOST = Memory(_host_usage, _HOST_SHARE)
_memories: dict[Hashable, Memory] = {"host": HOST}


def memory_of(device: Hashable, usage: Callable[[], Usage]) -> Memory:
    if device not in _memories:
        _memories[device] = Memory(usage, _DEVICE_SHARE)
        _memories[device].begin_check()
    return _memories[device]


class Limits:
    """Counts from when it is made. Its methods raise NotImplementedError past a limit."""

    def __init__(self, is_thorough: bool, memory: Memory = HOST) -> None:
        self._end = _clock.now() + (_THOROUGH_SECONDS if is_thorough else SECONDS)
        self._memory, now = memory, memory.usage()
        spare = max(_SPARE_BYTES, memory.spare_share * (peak := memory.own_peak or now.peak))
        self._mapped = memory.mapped_before if _checking.locked() else now.mapped
        most_bytes = peak + spare * (_THOROUGH_MULTIPLE if is_thorough else 1)
        # Libraries and other threads, which would fail outright, keep half of what is free.
        self._most_bytes = min(most_bytes, now.in_use + now.free / 2)

    @property
    def spare_bytes(self) -> float:
        """Weights that are mapped from a file are read in by whichever run comes first."""
        now = self._memory.usage()
        return self._most_bytes - now.in_use + max(now.mapped - self._mapped, 0)

    @property
    def seconds_left(self) -> float:
        return self._end - _clock.now()

    def need_bytes(self, count: float) -> None:
        if count > self.spare_bytes:
            raise NotImplementedError("a plain run would take too much memory")

    def need_seconds(self, count: float = 0) -> None:
        if count > self.seconds_left:
            raise NotImplementedError("a plain run would take too long")


@contextlib.contextmanager
def apart_from_peak() -> Iterator[None]:
    """Around each check."""
    if not _checking.acquire(blocking=False):
        yield
        return
    try:
        for memory in list(_memories.values()):
            memory.begin_check()
        yield
    finally:
        try:
            for memory in list(_memories.values()):
                memory.end_check()
        finally:
            _checking.release()
