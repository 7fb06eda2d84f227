"""The limits of a reference that runs on the CPU or a GPU."""

from __future__ import annotations

import functools

import torch

from safecast.frameworks.torch.devices import CPU
from safecast.self_check.limits import HOST, Limits, Usage, memory_of


def limits_on(device: torch.device, is_thorough: bool) -> Limits:
    memory = HOST if device == CPU else memory_of(device, functools.partial(_usage, device))
    return Limits(is_thorough, memory)


def _usage(device: torch.device) -> Usage:
    """What torch's allocator has cached is free to a reference too."""
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    held, reserved = (counts[name]["all"] for name in ("allocated_bytes", "reserved_bytes"))
    free = torch.cuda.mem_get_info(device)[0] + reserved["current"] - held["current"]
    return Usage(held["current"], held["peak"], free)
