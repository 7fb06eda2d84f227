"""The host as oneDNN uses it: bf16 fast math counts as a feature while it is switched on."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Mapping

from safecast.host import Host
from safecast.table import Facts

FAST_MATH = "bf16_fast_math"
VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")
"""oneDNN takes the first that is set."""
_CODE_SWITCHES = ("ATEN_CPU_CAPABILITY", "CXX", "DNNL_MAX_CPU_ISA", "ONEDNN_MAX_CPU_ISA")


def describe(host: Host, version: str) -> Facts:
    is_imported = version == getattr(sys.modules.get("torch.version"), "__version__", None)
    variable = variable_that_was_on() if is_imported else _variable_on_in(os.environ)
    switch = variable or _setting_that_is_on()
    features = host.features | {FAST_MATH} if switch else host.features
    if _is_capped_at_avx2():
        features = frozenset(name for name in features if not name.startswith(("avx512", "amx")))
    details = {"bf16 fast math": f"on, by {switch}" if switch else "off"}
    flags = " ".join(f"{name}={os.environ[name]}" for name in _CODE_SWITCHES if name in os.environ)
    return Facts(version, host.arch, host.os, features, host.virtual, details, flags)


def _is_capped_at_avx2() -> bool:
    """ATen and Inductor follow the first variable, and oneDNN one of the others."""
    of_library = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" and of_library.upper() == "AVX2"


def _variable_on_in(environment: Mapping[str, str]) -> str | None:
    name = next(filter(environment.get, VARIABLES), None)
    return name if name and environment[name].lower() in ("bf16", "any") else None


@functools.cache
def variable_that_was_on() -> str | None:
    """oneDNN reads its variables while torch is imported, and never again. The program may have
    changed them since, so those that the process began with count too."""
    at_start: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        at_start = {name: value for name, _, value in entries}
    return _variable_on_in(os.environ) or _variable_on_in(at_start)


def _setting_that_is_on() -> str | None:
    # torch has the setting since 2.9. Reading it follows the defaults that it inherits.
    settings = getattr(sys.modules.get("torch.backends.mkldnn"), "conv", None)
    if getattr(settings, "fp32_precision", None) == "bf16":
        return "torch.backends.mkldnn.conv.fp32_precision"
    return None
