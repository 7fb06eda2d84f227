"""All that needs a GPU: its tests, every probe, the benchmarks and the hunts.

    python -m tools.gpu --out DIR              all parts, most telling first, and then --store
    python -m tools.gpu --out DIR PART ...     only these; --list names them
    python -m tools.gpu --out DIR --store      needs no GPU: adds DIR's probes to rules/measured/

A part is stopped after nine and a half minutes, and what it has done by then is kept in DIR. Exits
with 1 if a part failed or was stopped.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_models import MODELS, WAYS
from safecast.adapter import adapters
from safecast.host import TARGET_VARIABLE, nvidia
from safecast.sandbox.session import OutOfTime, Session
from safecast.table.measurements import Record
from tools import lab, matrix

SECONDS, RULES_A_PROCESS, JOBS = 570, 6, 4
FRAMEWORKS = ("torch", "jax")
PARTS = {
    "tests": ["pytest", "-q", "tests/torch/test_cuda.py", "tests/jax/test_cuda.py"],
    **{f"probes-{name}": [] for name in FRAMEWORKS},
    **{
        f"{model}-{way}": ["benchmarks.gpu_models", model, "--way", way, "--seconds", "{seconds}"]
        for way in WAYS
        for model in MODELS
        if model != "flax" or way == "compiled"
    },
    **{
        f"hunt-{name}": [
            *("safecast", "hunt", "--framework", name, "--device", "cuda", "--jobs", str(JOBS)),
            *("--budget", "480", "--out", f"{{out}}/hunt-{name}"),
        ]
        for name in FRAMEWORKS
    },
}


def run(arguments: list[str], seconds: float, **variables: str) -> tuple[bool, str]:
    environment = {**os.environ, "PYTHONPATH": _path(), **variables}
    with Session(seconds + 60, seconds) as session:
        status, output = session.run([sys.executable, "-m", *arguments], seconds, environment)
    return status == 0, output + "\nSTOPPED\n" * (status is None)


def _path() -> str:
    return os.pathsep.join(filter(None, [str(lab.CHECKOUT), os.environ.get("PYTHONPATH")]))


def probe(framework: str, ids: list[str], path: Path) -> tuple[bool, str]:
    """Goes on with the rules that `path` lacks, those of the GPU first."""
    if (version := adapters()[framework].installed_version()) is None:
        return False, f"{framework} is not installed"
    about = {"card": nvidia.gpus()[0].name, "release": version.partition("+")[0], "marks": {}}
    cell, log = json.loads(path.read_bytes()) if path.exists() else about, []
    rules = sorted(matrix.rules_for(framework, "cuda"), key=lambda r: r.can_be_probed_on("cpu"))
    due = [r.id for r in rules if r.id not in cell["marks"] and (r.id in ids or not ids)]
    batches = [due[n : n + RULES_A_PROCESS] for n in range(0, len(due), RULES_A_PROCESS)]

    def measure(batch: list[str]) -> str:
        with contextlib.suppress(OutOfTime):
            command = ["tools.matrix_cell", *batch]
            return run(command, clock.time_left(), **{TARGET_VARIABLE: "cuda"})[1]
        return "STOPPED"

    with Session(SECONDS, SECONDS) as clock, ThreadPoolExecutor(JOBS) as pool:
        for output in pool.map(measure, batches):
            log.append(output)
            for found in (json.loads(x) for x in output.splitlines() if x.startswith('{"arch"')):
                cell |= {"arch": found["arch"], "marks": cell["marks"] | found["marks"]}
                cell["features"] = [f"{k}={x[0]}" for k, x in nvidia.installed_versions().items()]
                path.write_text(json.dumps(cell))
    return cell["marks"].keys() >= set(due), "\n".join(log)


def store(folder: Path) -> None:
    for framework in FRAMEWORKS:
        if (path := folder / f"probes-{framework}.json").exists():
            cell, record = json.loads(path.read_bytes()), Record.read(framework, "cuda")
            matrix.merge(record, cell["card"], cell["release"], cell)
            matrix.write(record, Record.path(framework, "cuda"))
            print(f"{len(cell['marks'])} outcomes are in {Record.path(framework, 'cuda')}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--out", type=Path, default="gpu-evidence")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--seconds", default="15", help="of each side of a benchmark")
    parser.add_argument("--rule", nargs="+", default=[], choices=matrix.TABLE.rules, metavar="ID")
    args, has_failed = parser.parse_args(), False
    if args.list or not PARTS.keys() >= set(args.parts):
        print(*PARTS, sep="\n")
        return 0 if args.list else 2
    parts, out = args.parts or ([] if args.store else PARTS), args.out.resolve()
    if parts and not nvidia.gpus():
        parser.error("nvidia-smi lists no GPU on this host")
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(lab.CHECKOUT)
    for part in parts:
        if command := [word.format(out=out, seconds=args.seconds) for word in PARTS[part]]:
            is_done, output = run(command, SECONDS)
        else:
            is_done, output = probe(part.removeprefix("probes-"), args.rule, out / f"{part}.json")
        (out / f"{part}.log").write_text(f"{nvidia.gpus()} {nvidia.installed_versions()}\n{output}")
        has_failed |= not is_done
        print(f"{part}: {'done' if is_done else 'FAILED'}; see {out / part}.log", flush=True)
    if args.store or not args.parts:
        store(out)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
