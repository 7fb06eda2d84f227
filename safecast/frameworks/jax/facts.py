"""The target that XLA really compiles for: the host, less what its ISA cap takes away."""

from __future__ import annotations

import contextlib
import os
import re

from safecast.host import Host
from safecast.table import Facts, parse_version

# Each level of xla_cpu_max_isa, with the prefixes of the features that it is the first to allow.
_LEVELS = {
    "x86_64": {
        "SSE4_2": (),
        "AVX": ("avx", "f16c"),
        "AVX2": ("avx2", "fma"),
        "AVX512": ("avx512",),
        "AVX512_VNNI": ("avx512_vnni",),
        "AVX512_BF16": ("avx512_bf16",),
        "AMX": ("amx",),
        "AMX_FP16": ("amx_fp16",),
    },
    "aarch64": {"NEON": (), "SVE": ("sve",), "SVE2": ("sve2",)},
}
_CAP_KNOWN_SINCE = {"x86_64": parse_version("0.4.34"), "aarch64": parse_version("0.6.0")}
_DEFAULT_CAP = {"aarch64": "NEON"}
# These change nothing in the code that XLA emits.
_HARMLESS_FLAGS = ("--xla_dump_", "--xla_force_host_platform_device_count")

_flags_at_start: list[str] | None = None


def describe(host: Host, version: str) -> Facts:
    cap = _isa_cap(host.arch, version)
    features = host.features
    if cap:
        levels = _LEVELS[host.arch]
        above = list(levels.values())[list(levels).index(cap) + 1 :]
        barred = tuple(prefix for prefixes in above for prefix in prefixes)
        features = frozenset(name for name in features if not name.startswith(barred))
    flags = _flags_without("--xla_gpu_")
    details = {"ISA cap": cap or "none"}
    return Facts(version, host.arch, host.os, features, host.virtual, details, flags)


def gpu_flags() -> str:
    return _flags_without("--xla_cpu_")


def _flags_without(prefix: str) -> str:
    return " ".join(x for x in xla_flags() if not x.startswith((prefix, *_HARMLESS_FLAGS)))


def xla_flags() -> list[str]:
    """Those that XLA has read, or would read now. XLA_FLAGS holds them, or names a file of them."""
    if _flags_at_start is not None:
        return _flags_at_start
    text = os.environ.get("XLA_FLAGS", "").strip()
    if text and not text.startswith("-"):
        with contextlib.suppress(OSError), open(text, errors="replace") as file:
            text = file.read()
    return re.findall(r"""(?:[^\s"']|"[^"]*"|'[^']*')+""", text)


def keep_flags() -> None:
    """For when the backend starts, after which XLA never reads its flags again."""
    global _flags_at_start
    _flags_at_start = xla_flags()


def xla_flag(name: str) -> str | None:
    for flag in reversed(xla_flags()):
        key, has_value, value = flag.partition("=")
        if key == f"--{name}":
            return value.strip("\"'") if has_value else "true"
    return None


def _isa_cap(arch: str, version: str) -> str | None:
    if arch not in _LEVELS or parse_version(version) < _CAP_KNOWN_SINCE[arch]:
        return None
    given = xla_flag("xla_cpu_max_isa")
    cap = _DEFAULT_CAP.get(arch) if given is None else given.upper()
    return cap if cap in _LEVELS[arch] else None  # XLA ignores a level that it does not know
