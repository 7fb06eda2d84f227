"""Keeps a recording's values, each once, in safetensors files and up to a cap for all processes."""

from __future__ import annotations

import fcntl
import os
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from safecast.record.format import MOST_VALUE_BYTES, VALUES

_PACK_BYTES, _PACK_SECONDS = 2**22, 0.5
_BYTES_OF_A_HEADER = 100
_GRANT_SHARE = 256
"""A process takes this part of the cap at a time."""


def private_opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Store:
    def __init__(self, folder: Path, cap: int) -> None:
        self._folder, self._cap, self._lock = folder / VALUES, cap, threading.Lock()
        self._pending: dict[str, Any] = {}
        self._kept: set[str] = set()
        self._pending_bytes = self._granted = 0
        self._flushed, self.is_full = time.monotonic(), not cap

    def lacks(self, digest: str) -> bool:
        return not self.is_full and digest not in self._kept

    def keep(self, digest: str, data: Any) -> None:
        """`data` are bytes, as an array. Once one does not fit, no more are kept."""
        with self._lock:
            if not self.lacks(digest) or data.size > min(self._cap, MOST_VALUE_BYTES):
                return
            if not self._take(data.size + _BYTES_OF_A_HEADER):
                self.is_full = True
                self._flush()
                return
            self._kept.add(digest)
            self._pending_bytes += data.size
            is_due = self._pending_bytes > _PACK_BYTES
            self._pending[digest] = data if is_due else data.copy()
            if is_due or time.monotonic() > self._flushed + _PACK_SECONDS:
                self._flush()

    def flush(self) -> None:
        with self._lock:
            self._flush()

    def _take(self, count: int) -> bool:
        if count > self._granted:
            with open(self._folder / "used", "a+", opener=private_opener) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                left = self._cap - sum(map(int, file))
                grant = min(max(count - self._granted, self._cap // _GRANT_SHARE), left)
                print(grant, file=file)
                self._granted += grant
        self._granted -= count
        return self._granted >= 0

    def _flush(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, {}, 0
        self._flushed = time.monotonic()
        if pending:
            path = self._folder / os.urandom(8).hex()
            try:
                safetensors.numpy.save_file({k: np.asarray(x) for k, x in pending.items()}, path)
                path.chmod(0o600)
                path.rename(path.with_suffix(".safetensors"))
            except (OSError, safetensors.SafetensorError):  # a full disk must not stop the program
                self.is_full = True
                path.unlink(missing_ok=True)
