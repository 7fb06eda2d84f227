"""Facts about the machine. Decides nothing."""

from __future__ import annotations

import functools
import os
import platform
import sys

from safecast.host.model import Host

__all__ = ["TARGET_VARIABLE", "Host", "about_target", "detect", "target_device"]

TARGET_VARIABLE = "SAFECAST_TARGET"
"""Set by `--device`, and for the sandbox that replays a program of that device."""
_ARCH_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}


def target_device() -> str:
    """Where this process runs probes, generated programs and replays."""
    return os.environ.get(TARGET_VARIABLE) or "cpu"


def about_target() -> str:
    """To follow the name of the machine."""
    return "" if target_device() == "cpu" else f" with {target_device()}"


@functools.cache
def detect() -> Host:
    """The host as this process sees it: under Rosetta, that is x86_64."""
    machine = platform.machine().lower()
    arch = _ARCH_ALIASES.get(machine, machine)
    if sys.platform == "darwin":
        from safecast.host import macos

        return macos.from_sysctl(arch, macos.read_sysctl())
    if sys.platform == "linux":
        from safecast.host import linux

        return linux.from_cpuinfo(arch, linux.read_cpuinfo(), linux.read_firmware_names())
    return Host(arch=arch, os=platform.system().lower())
