"""Host facts from sysctl."""

from __future__ import annotations

import subprocess

from safecast.host.model import Host

_KEYS = (
    "hw.cpufamily",
    "hw.optional",
    "kern.hv_vmm_present",
    "kern.version",
    "machdep.cpu.brand_string",
    "sysctl.proc_translated",
)
_LINUX_NAMES = {
    "hw.optional.neon": "asimd",
    "hw.optional.arm.FEAT_BF16": "bf16",
    "hw.optional.arm.FEAT_DotProd": "asimddp",
    "hw.optional.arm.FEAT_FP16": "fphp",
    "hw.optional.arm.FEAT_I8MM": "i8mm",
    "hw.optional.arm.FEAT_SME": "sme",
    "hw.optional.sse4_2": "sse4_2",
    "hw.optional.avx1_0": "avx",
    "hw.optional.avx2_0": "avx2",
    "hw.optional.avx512f": "avx512f",
    "hw.optional.f16c": "f16c",
    "hw.optional.fma": "fma",
}


def read_sysctl() -> str:
    # -i skips keys that this macOS lacks.
    command = ["/usr/sbin/sysctl", "-i", *_KEYS]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""


def from_sysctl(arch: str, listing: str) -> Host:
    pairs = (line.partition(":") for line in listing.splitlines())
    values = {key: value.strip() for key, _, value in pairs}
    family = int(values.get("hw.cpufamily") or 0) & 0xFFFFFFFF  # sysctl prints it signed
    return Host(
        arch=arch,
        os="macos",
        features=frozenset(name for key, name in _LINUX_NAMES.items() if values.get(key) == "1"),
        virtual=values.get("kern.hv_vmm_present") == "1"
        or "VMAPPLE" in values.get("kern.version", ""),
        cpu_id=f"{values.get('machdep.cpu.brand_string', 'CPU')}, family {family:#x}",
        translated=values.get("sysctl.proc_translated") == "1",
    )
