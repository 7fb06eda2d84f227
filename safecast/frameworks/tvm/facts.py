"""The host, and the LLVM that TVM was built with."""

from __future__ import annotations

import sys

from safecast.host import Host
from safecast.table import Facts

# For when TVM is not imported, which takes seconds. Read from the wheels on PyPI.
_LLVM_OF_WHEELS = {"0.25": 22, "0.26": 22, "0.27": 22}


def describe(host: Host, version: str) -> Facts:
    details = {"LLVM": _llvm_version(version)}
    return Facts(version, host.arch, host.os, host.features, host.virtual, details)


def _llvm_version(version: str) -> str:
    tvm = sys.modules.get("tvm")
    if tvm and getattr(tvm, "__version__", None) == version and hasattr(tvm, "target"):
        return str(tvm.target.codegen.llvm_version_major(allow_none=True) or "none")
    major = _LLVM_OF_WHEELS.get(".".join(version.split(".")[:2]))
    return f"{major} in the published wheel" if major else "unknown until tvm is imported"
