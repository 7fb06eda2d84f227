"""The self-check on healthy PyTorch programs, against unguarded: verdicts, bits and costs.

python -m benchmarks.torch_self_check [NAME ...] [--steps 2] [--costs] [--rounds 3]

No rule is on. Times are wall time on one thread. With --costs, a first process misses the caches of
AOTAutograd and Inductor but finds its C++ built, which leaves out a cost that both sides share.
Needs the package transformers. Exits 1 after a false alarm or a changed bit.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import hashlib
import multiprocessing
import os
import resource
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

import safecast
from benchmarks.torch_programs import PROGRAMS


class Run(NamedTuple):
    digest: str
    seconds: float
    """Of the compile and the first step."""
    memory: int
    verdicts: str
    alarms: int


def run(name: str, steps: int, is_checked: bool, tag: str) -> Run:
    torch.compiler.config.cache_key_tag = tag
    if is_checked:
        safecast.install()
    torch.manual_seed(0)
    step, digest, times = PROGRAMS[name](), hashlib.sha256(), []
    for _ in range(steps):
        start = time.monotonic()
        results = step()
        times.append(time.monotonic() - start)
        for tensor in (*results, torch.get_rng_state()):
            digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy())
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tally = safecast.status().self_check if is_checked else None
    alarms = 0 if tally is None else len(tally.findings)
    return Run(digest.hexdigest(), times[0], memory, repr(tally), alarms)


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    fork = multiprocessing.get_context("fork")
    # Remakes torch's thread pool, which two threads of a forked child would race to do.
    with concurrent.futures.ProcessPoolExecutor(1, fork, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()


def first_and_second(name: str) -> tuple[Run, Run, Run, Run]:
    """A first process, bare and checked, and then a second one."""
    tag = os.urandom(4).hex()
    with tempfile.TemporaryDirectory() as os.environ["SAFECAST_CACHE"]:
        bare, checked, warm_checked, warm_bare = (
            in_child(run, name, 1, is_checked, f"{tag}-{is_checked}")
            for is_checked in (False, True, True, False)
        )
    return bare, checked, warm_bare, warm_checked


def costs(name: str, rounds: int) -> str:
    bare, checked, *warm = zip(*(first_and_second(name) for _ in range(rounds)), strict=True)

    def times(bare: Sequence[Run], checked: Sequence[Run]) -> str:
        ratios = [one.seconds / other.seconds for one, other in zip(checked, bare, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return f"{median(ratios):.2f}x ({spread}) of {median(x.seconds for x in bare):.1f} s"

    memory, bare_memory = (max(x.memory for x in runs) for runs in (checked, bare))
    return (
        f"first process {times(bare, checked)}, memory {memory / bare_memory:.2f}x "
        f"({(memory - bare_memory) >> 10:+} MB); second {times(*warm)}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(PROGRAMS))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--costs", action="store_true")
    parser.add_argument("--rounds", type=int, default=3, help="of --costs, which gives the median")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.environ["SAFECAST_IGNORE_TABLE"] = "1"
    torch.set_num_threads(1)
    # Children inherit the start-up work. They would wait forever on a pool of compile threads.
    torch.compile(lambda x: x.softmax(0) + 1, options={"compile_threads": 1})(torch.ones(9))
    is_harmless = True
    for name in options.names:
        with tempfile.TemporaryDirectory() as os.environ["SAFECAST_CACHE"]:
            bare, checked = (in_child(run, name, options.steps, on, "") for on in (False, True))
        is_same = bare.digest == checked.digest
        is_harmless &= is_same and not checked.alarms
        print(f"{name:20} {'same bits' if is_same else 'CHANGED'}; {checked.verdicts}", flush=True)
        if options.costs:
            print(f"{'':20} {costs(name, options.rounds)}", flush=True)
    return int(not is_harmless)


if __name__ == "__main__":
    raise SystemExit(main())
