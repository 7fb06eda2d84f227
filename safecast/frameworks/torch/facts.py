"""The host as oneDNN uses it: bf16 fast math counts as a feature while it is switched on."""

from __future__ import annotations

import functools
import os
import sys

from safecast.host import Host
from safecast.table import Facts

FAST_MATH = "bf16_fast_math"
VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")
"""oneDNN takes the first that is set."""


def describe(host: Host, version: str) -> Facts:
    variable = _variable_that_was_on() if "torch" in sys.modules else _variable_that_is_on()
    switch = variable or _setting_that_is_on()
    features = host.features | {FAST_MATH} if switch else host.features
    details = {"bf16 fast math": f"on, by {switch}" if switch else "off"}
    return Facts(version, host.arch, host.os, features, host.virtual, details)


def _variable_that_is_on() -> str | None:
    name = next(filter(os.environ.get, VARIABLES), None)
    return name if name and os.environ[name].lower() in ("bf16", "any") else None


# oneDNN reads its variables while torch is imported, and never again.
_variable_that_was_on = functools.cache(_variable_that_is_on)


def _setting_that_is_on() -> str | None:
    # torch has the setting since 2.9. Reading it follows the defaults that it inherits.
    settings = getattr(sys.modules.get("torch.backends.mkldnn"), "conv", None)
    if getattr(settings, "fp32_precision", None) == "bf16":
        return "torch.backends.mkldnn.conv.fp32_precision"
    return None
