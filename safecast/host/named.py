"""CPU names, from archspec. Its feature lists are static, so the guard never matches on them."""

from __future__ import annotations

import archspec.cpu

from safecast._errors import SafecastError, unknown
from safecast.host import detect
from safecast.host.model import Host


def cpu_name() -> str:
    return str(archspec.cpu.host().name)


def host_named(name: str) -> Host:
    """A Linux machine with the named CPU."""
    key = name.strip().lower()
    names = {known.replace("-", "_"): known for known in archspec.cpu.TARGETS}
    if key.replace("-", "_") not in names:
        raise SafecastError(unknown("CPU", key, names))
    cpu = archspec.cpu.TARGETS[names[key.replace("-", "_")]]
    return Host(arch=cpu.family.name, os="linux", features=frozenset(cpu.features), cpu_id=cpu.name)


def known_features() -> set[str]:
    """Those of this CPU, and of all that archspec knows."""
    named = (cpu.features for cpu in archspec.cpu.TARGETS.values())
    return set(detect().features).union(*named)
