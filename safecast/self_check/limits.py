"""The time and the memory that one run of a reference may take."""

from __future__ import annotations

import contextlib
import mmap
import resource
import sys
import threading
import time
from collections.abc import Iterator

SECONDS, _THOROUGH_SECONDS = 4.0, 600.0
_SPARE_BYTES, _SPARE_SHARE = 200 * 2**20, 0.2
_THOROUGH_MULTIPLE = 16
_own_peak = _peak_with_checks = _mapped_before = 0
_checking = threading.Lock()


class Limits:
    """Counts from when it is made. Its methods raise NotImplementedError past a limit."""

    def __init__(self, is_thorough: bool) -> None:
        self._end = time.monotonic() + (_THOROUGH_SECONDS if is_thorough else SECONDS)
        spare = max(_SPARE_BYTES, _SPARE_SHARE * (peak := _own_peak or _peak()))
        self._mapped = _mapped_before if _checking.locked() else _resident()[1]
        self._most_bytes = peak + spare * (_THOROUGH_MULTIPLE if is_thorough else 1)

    @property
    def spare_bytes(self) -> float:
        """Weights that are mapped from a file are read in by whichever run comes first."""
        resident, mapped = _resident()
        return self._most_bytes - resident + max(mapped - self._mapped, 0)

    def need_bytes(self, count: float) -> None:
        if count > self.spare_bytes:
            raise NotImplementedError("a plain run would take too much memory")

    def need_seconds(self, count: float = 0) -> None:
        if time.monotonic() + count > self._end:
            raise NotImplementedError("a plain run would take too long")


@contextlib.contextmanager
def apart_from_peak() -> Iterator[None]:
    """Around each check, so that its peak does not raise the next one's cap."""
    global _own_peak, _peak_with_checks, _mapped_before
    if is_outermost := _checking.acquire(blocking=False):
        resident, _mapped_before = _resident()
        _own_peak = _peak() if _peak() > _peak_with_checks else max(_own_peak, resident)
    try:
        yield
    finally:
        if is_outermost:
            _peak_with_checks = _peak()
            _checking.release()


def _resident() -> tuple[int, int]:
    """The bytes in memory, and those of them that files back."""
    if sys.platform != "linux":
        return _own_peak or _peak(), 0
    with open("/proc/self/statm", "rb") as sizes:
        resident, mapped = map(int, sizes.read().split()[1:3])
    return resident * mmap.PAGESIZE, mapped * mmap.PAGESIZE


def _peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
