"""The time and the memory that one run of a reference may take."""

from __future__ import annotations

import mmap
import resource
import sys
import time

SECONDS, _THOROUGH_SECONDS = 4.0, 600.0
_SPARE_BYTES, _SPARE_SHARE = 200 * 2**20, 0.2
_THOROUGH_MULTIPLE = 16
_own_peak = _peak_with_checks = 0


class Limits:
    """Counts from when it is made. Its methods raise NotImplementedError past a limit."""

    def __init__(self, is_thorough: bool) -> None:
        self._end = time.monotonic() + (_THOROUGH_SECONDS if is_thorough else SECONDS)
        spare = max(_SPARE_BYTES, _SPARE_SHARE * (peak := _own_peak or _peak()))
        self._most_bytes = peak + spare * (_THOROUGH_MULTIPLE if is_thorough else 1)

    @property
    def spare_bytes(self) -> float:
        if sys.platform != "linux":
            return self._most_bytes - (_own_peak or _peak())
        with open("/proc/self/statm", "rb") as sizes:
            return self._most_bytes - int(sizes.read().split()[1]) * mmap.PAGESIZE

    def need_bytes(self, count: float) -> None:
        if count > self.spare_bytes:
            raise NotImplementedError("a plain run would take too much memory")

    def need_seconds(self, count: float = 0) -> None:
        if time.monotonic() + count > self._end:
            raise NotImplementedError("a plain run would take too long")


def note_peak(is_from_check: bool) -> None:
    """Before and after each check, so that one check's peak does not raise the next one's cap."""
    global _own_peak, _peak_with_checks
    if (peak := _peak()) > _peak_with_checks:
        _own_peak, _peak_with_checks = _own_peak if is_from_check else peak, peak


def _peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
