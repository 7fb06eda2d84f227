"""The target that XLA really compiles for: the host, less what its ISA cap takes away."""

from __future__ import annotations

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


def describe(host: Host, version: str) -> Facts:
    cap = _isa_cap(host.arch, version)
    features = host.features
    if cap:
        levels = _LEVELS[host.arch]
        above = list(levels.values())[list(levels).index(cap) + 1 :]
        barred = tuple(prefix for prefixes in above for prefix in prefixes)
        features = frozenset(name for name in features if not name.startswith(barred))
    details = {"ISA cap": cap or "none"}
    return Facts(version, host.arch, host.os, features, host.virtual, details)


def _isa_cap(arch: str, version: str) -> str | None:
    if arch not in _LEVELS or parse_version(version) < _CAP_KNOWN_SINCE[arch]:
        return None
    given = re.findall(r"--xla_cpu_max_isa=[\"']?(\w*)", os.environ.get("XLA_FLAGS", ""))
    cap = given[-1].upper() if given else _DEFAULT_CAP.get(arch)
    return cap if cap in _LEVELS[arch] else None  # XLA ignores a level that it does not know
