"""Host facts from /proc and /sys."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

from safecast.host.model import Host

# Arm has no "hypervisor" flag, so there the firmware's names have to tell.
_VIRTUAL_FIRMWARE = re.compile(
    r"QEMU|KVM|VMware|VirtualBox|Virtual Machine|Virtualization|Xen|Parallels"
    r"|Google Compute Engine|Amazon EC2(?!.*metal)"
)


def read_cpuinfo() -> str:
    """The first processor's block: the kernel is slow to list hundreds."""
    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            return "".join(itertools.takewhile(str.strip, lines))
    except OSError:
        return ""


def read_firmware_names() -> str:
    try:
        folder = Path("/sys/class/dmi/id")
        paths = (folder / "sys_vendor", folder / "product_name")
        return " ".join(path.read_text(errors="replace").strip() for path in paths)
    except OSError:
        return ""


def from_cpuinfo(arch: str, cpuinfo: str, firmware_names: str = "") -> Host:
    pairs = (line.partition(":") for line in cpuinfo.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in pairs}
    features = frozenset((fields.get("flags") or fields.get("Features", "")).split())
    if "CPU part" in fields:
        cpu_id = f"implementer {fields.get('CPU implementer')}, part {fields['CPU part']}"
    else:
        cpu_id = fields.get("model name", "")
    virtual = "hypervisor" in features or bool(_VIRTUAL_FIRMWARE.search(firmware_names))
    return Host(arch=arch, os="linux", features=features, virtual=virtual, cpu_id=cpu_id)
