"""Runs Python with any framework release, natively or on an emulated Arm CPU.

    python tools/lab.py native jax==0.10.2 -- -m safecast check
    python tools/lab.py neoverse-n2 jax==0.5.0 -- examples/jax_bfloat16_on_arm.py

The checkout is on the path. Environments are built on first use, under $SAFECAST_LAB or the
user's cache folder. Needs Linux on x86_64, uv and micromamba.
"""

from __future__ import annotations

import fcntl
import os
import re
import resource
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
HOME = Path(os.environ.get("SAFECAST_LAB") or Path.home() / ".cache" / "safecast-lab")
CPUS = ("native", "neoverse-n1", "neoverse-v1", "neoverse-n2", "a64fx")
_ALWAYS = ("archspec", "ml_dtypes", "numpy", "packaging", "tomli", "tomlkit", "wrapt")
# Each jax release pairs with the jaxlib of its own number, not with the newest that it allows.
_COMPANIONS = {"jax": "jaxlib"}


@dataclass(frozen=True)
class Interpreter:
    command: list[str]
    env: dict[str, str]
    """To lay over the environment."""

    def run(
        self, *arguments: str | Path, env: dict[str, str] | None = None, timeout: float = 900
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.command, *map(str, arguments)],
            env={**os.environ, **self.env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )


def missing_tools() -> list[str]:
    return [tool for tool in ("uv", "micromamba") if not _find(tool)]


def conda_python(version: str) -> Path:
    return _conda(f"python-{version}", f"python={version}") / "bin" / "python"


def interpreter(cpu: str, *packages: str, python: str = "3.12") -> Interpreter:
    """A Python with `packages`, such as "jax==0.5.0", on one of `CPUS`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # QEMU would dump a core for each abort
    host = conda_python(python)
    if cpu == "native":
        folder = _packages(host, f"x86_64-{python}", packages)
        return Interpreter([str(host)], _variables(folder))
    qemu = _conda("qemu", "qemu-execve-aarch64") / "bin" / "qemu-execve-aarch64"
    arm_packages = (f"python={python}", "libstdcxx", "sysroot_linux-aarch64")
    arm = _conda(f"arm-python-{python}", "--platform", "linux-aarch64", *arm_packages)
    _once(
        f"{arm.name}-bytecode", lambda _: _compile_bytecode(host, arm / "lib" / f"python{python}")
    )
    folder = _packages(
        host, f"aarch64-{python}", packages, "--python-platform=aarch64-manylinux_2_28"
    )
    env = {
        **_variables(folder),
        "QEMU_CPU": cpu,
        "QEMU_EXECVE": str(qemu),  # keeps child processes emulated
        "QEMU_LD_PREFIX": str(arm / "aarch64-conda-linux-gnu" / "sysroot"),
        "QEMU_SET_ENV": f"LD_LIBRARY_PATH={arm / 'lib'}",
        # With it, glibc 2.34 leaves the heap's end unaligned, and malloc aborts in one run of six.
        "QEMU_UNSET_ENV": "GLIBC_TUNABLES",
    }
    return Interpreter([str(qemu), str(arm / "bin" / f"python{python}")], env)


def _variables(packages: Path) -> dict[str, str]:
    # Without cached bytecode, each of the many child processes would compile jax anew.
    return {"PYTHONPATH": f"{CHECKOUT}{os.pathsep}{packages}", "PYTHONDONTWRITEBYTECODE": ""}


def _find(tool: str) -> str | None:
    return shutil.which(tool) or shutil.which(tool, path=os.path.dirname(sys.executable))


def _call(tool: str, *arguments: str | Path) -> None:
    if not (path := _find(tool)):
        raise SystemExit(f"{tool} is needed to build an environment, and is not on PATH")
    subprocess.run([path, *arguments], check=True, stdout=2)


def _once(name: str, build: Callable[[Path], None]) -> Path:
    HOME.mkdir(parents=True, exist_ok=True)
    folder, stamp = HOME / name, HOME / f"{name}.built"
    with open(HOME / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists():
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            stamp.touch()
    return folder


def _conda(name: str, *specs: str) -> Path:
    def build(folder: Path) -> None:
        _call("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *specs)

    return _once(name, build)


def _packages(host: Path, prefix: str, packages: Sequence[str], *cross: str) -> Path:
    pins = (package.partition("==") for package in packages)
    companions = [f"{_COMPANIONS[n]}=={v}" for n, _, v in pins if n in _COMPANIONS and v]

    always = f"{zlib.crc32(str(_ALWAYS).encode()):x}"  # a new dependency means a new build

    def build(folder: Path) -> None:
        wanted = (*_ALWAYS, *packages, *companions)
        _call("uv", "pip", "install", "-q", "--python", host, "--target", folder, *cross, *wanted)
        for name in ("jax", "jaxlib", "numpy", "torch", "_pytest") if cross else ():
            _compile_bytecode(host, folder / name)

    return _once(re.sub(r"[^\w.-]+", "-", "-".join([prefix, *packages, always])), build)


def _compile_bytecode(host: Path, folder: Path) -> None:
    """Spares the emulator minutes. A file that does not compile is test data, and no matter."""
    skipped = r"/(tests?|idlelib|site-packages|experimental)/"
    command = [str(host), "-m", "compileall", "-qq", "-x", skipped, str(folder)]
    subprocess.run(command, check=False, stdout=subprocess.DEVNULL)


def main(argv: list[str]) -> None:
    if "--" not in argv or argv[0] not in CPUS:
        raise SystemExit(f"{__doc__}\nCPUs: {', '.join(CPUS)}")
    split = argv.index("--")
    python = interpreter(argv[0], *argv[1:split])
    os.execve(
        python.command[0], [*python.command, *argv[split + 1 :]], {**os.environ, **python.env}
    )


if __name__ == "__main__":
    main(sys.argv[1:])
