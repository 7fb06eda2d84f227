"""Time and memory of a 200-step training run under `safecast verify`, over those of a plain run.

    python -m benchmarks.verify_overhead [ROUNDS]

Memory is the peak of the resident sizes summed over all of a command's processes. Linux only.
"""

from __future__ import annotations

import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
TARGETS = {"wall time": 3, "CPU time": 3, "memory": 2}
SCRIPT = f"""
import sys
sys.path.insert(0, {str(CHECKOUT)!r})
from tools.verify_programs import flax_transformer
flax_transformer("float32", steps=200, layers=2, width=64, tokens=(8, 64))
"""


def resident_bytes(process: int) -> int:
    total = 0
    with contextlib.suppress(OSError):
        total = int(Path(f"/proc/{process}/statm").read_text().split()[1]) * resource.getpagesize()
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        total += sum(resident_bytes(int(child)) for child in children)
    return total


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(*arguments: str) -> dict[str, float]:
    started, cpu_before, peak = time.monotonic(), cpu_seconds(), 0
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{arguments} exited with {process.returncode}")
    seconds = time.monotonic() - started
    return {"wall time": seconds, "CPU time": cpu_seconds() - cpu_before, "memory": peak / 2**20}


def main(rounds: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder) / "train.py"
        script.write_text(SCRIPT)
        commands = [(str(script),), ("-m", "safecast", "verify", str(script))]
        runs = [[measure(*command) for command in commands] for _ in range(rounds)]
    missed = 0
    for name, target in TARGETS.items():
        plain, verified = (min(run[side][name] for run in runs) for side in (0, 1))
        unit = "MiB" if name == "memory" else "s"
        print(f"{name}: {plain:.1f} -> {verified:.1f} {unit}, {verified / plain:.2f}x of {target}x")
        missed += verified > target * plain
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main(int(sys.argv[1]) if sys.argv[1:] else 3))
