"""NVIDIA's cards and libraries. No CUDA code runs in this process, so it may still fork."""

from __future__ import annotations

import contextlib
import csv
import functools
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata

_QUERY = ("nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader")
_SECONDS = 30
_PACKAGES = {
    "cuda": r"nvidia-cuda-runtime(-cu\d+)?",
    "cudnn": r"nvidia-cudnn(-cu\d+)?",
    "cublas": r"nvidia-cublas(-cu\d+)?",
    "triton": r"(pytorch-)?triton",
}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    driver: str
    vendor: str = "nvidia"


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """All of the host's, whichever the process may use. None if the driver does not answer."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return from_listing(
            subprocess.check_output(
                _QUERY, text=True, errors="replace", stderr=subprocess.DEVNULL, timeout=_SECONDS
            )
        )
    return ()


def from_listing(text: str) -> tuple[Gpu, ...]:
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return tuple(Gpu(*row) for row in rows if len(row) == 3)


def versions(
    cards: Iterable[Gpu], packages: Iterable[tuple[str, str]]
) -> Mapping[str, tuple[str, ...]]:
    """By the keys of a rule's condition. What is unknown is left out, such as a library that the
    system has and no package."""
    found = [(key, getattr(card, key)) for card in cards for key in ("capability", "driver")]
    for name, version in packages:
        plain = name.lower().replace("_", "-")
        found += [(key, version) for key in _PACKAGES if re.fullmatch(_PACKAGES[key], plain)]
    known = sorted({(key, version) for key, version in found if version[:1].isdigit()})
    return {key: tuple(version for own, version in known if own == key) for key, _ in known}


@functools.cache
def installed_versions() -> Mapping[str, tuple[str, ...]]:
    return versions(gpus(), ((x.name or "", x.version) for x in metadata.distributions()))
