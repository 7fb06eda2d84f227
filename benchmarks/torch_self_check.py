"""The self-check on healthy PyTorch programs, against unguarded: verdicts, bits and costs.

python -m benchmarks.torch_self_check [NAME ...] [--steps 2] [--costs]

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
from collections.abc import Callable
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


def costs(name: str) -> str:
    tag = os.urandom(4).hex()
    with tempfile.TemporaryDirectory() as os.environ["SAFECAST_CACHE"]:
        first, second = (
            [in_child(run, name, 1, is_checked, f"{tag}-{is_checked}") for is_checked in order]
            for order in ((False, True), (True, False))
        )
    return (
        f"first process {first[1].seconds / first[0].seconds:.2f}x of {first[0].seconds:.1f} s, "
        f"memory {first[1].memory / first[0].memory:.2f}x "
        f"({(first[1].memory - first[0].memory) >> 10:+} MB); "
        f"second {second[0].seconds / second[1].seconds:.2f}x of {second[1].seconds:.1f} s"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(PROGRAMS))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--costs", action="store_true")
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
            print(f"{'':20} {costs(name)}", flush=True)
    return int(not is_harmless)


if __name__ == "__main__":
    raise SystemExit(main())
