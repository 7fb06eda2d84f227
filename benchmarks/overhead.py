"""What the guard costs where no fault is met: start-up, memory, compiles and calls.

    python -m benchmarks.overhead [start-up|compile|scaling ...]

A compile varies more from run to run than the guard adds to it. So the guard's own time is
measured inside the compile, and given as (compile) / (compile - guard).
"""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import safecast
from benchmarks.measuring import compiled, guard_share, guarded, interleaved, ratio, transformer
from safecast import table
from safecast.adapter import vocabularies
from safecast.frameworks.jax.guard.remedies.rewrite import rewrite
from safecast.frameworks.jax.ir.graph import Graph
from safecast.frameworks.jax.ir.ops import all_ops
from safecast.guard.children import STARTUP_FOLDER
from safecast.table.match import Matcher
from safecast.table.vocabulary import DTYPES

INSTALL = "import safecast; safecast.install(verify=False); "
# The tanh makes the unguarded run load LLVM too: XLA folds the faulty part to a constant.
WORK = "import jax; jax.jit(lambda x: (abs(x) >= 0, jax.lax.tanh(x)))(jax.numpy.ones(8)); "
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def python(code: str, **variables: str) -> str:
    command = [sys.executable, "-c", code]
    env = {**os.environ, **variables}
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


def start_up() -> None:
    calls = {code: functools.partial(python, code + "import jax") for code in ("", INSTALL)}
    times = interleaved(calls, 30)
    print(f"install() and import jax      {ratio(times[INSTALL], times['']):.3f}x import jax")
    plain, shielded = (
        statistics.median(int(python(code + WORK + PEAK)) for _ in range(5))
        for code in ("", INSTALL)
    )
    print(
        f"peak memory, one rule firing  {(shielded - plain) / 1024:+.1f} MB of {plain / 1024:.0f}"
    )
    calls = {
        path: functools.partial(python, "pass", PYTHONPATH=path) for path in ("", STARTUP_FOLDER)
    }
    times = interleaved(calls, 5)
    extra = statistics.median(np.subtract(times[STARTUP_FOLDER], times[""]))
    print(f"a child with no framework     {extra * 1e3:+.2f} ms")


def many_rules(count: int) -> str:
    """Active rules on common ops, which differ in dtype and size and match nothing here."""
    ops = ("add", "multiply", "convert", "reduce", "dot_general", "reshape", "select", "compare")
    rule = """
        [[rule]]
        id = "made-up-{0}"
        symptom = "None."
        evidence = "reported"
        when = {{ versions = ">=0" }}
        match = {{ op = "{1}", dtype = "{2}", size = {3}, operands = {{ op = "sine" }} }}
        remedy = "operand-barrier"
        probe = {{ program = "", expect = [] }}"""
    dtypes = list(DTYPES)
    rules = (
        rule.format(n, ops[n % 8], dtypes[n // 8 % len(dtypes)], 2 ** (n % 19))
        for n in range(count)
    )
    return 'format = 1\nframework = "jax"\n' + "\n".join(rules)


def compiles() -> None:
    programs = {
        "12-layer transformer": (*transformer(jnp.float32, layers=12), 3),
        "one op": (jnp.negative, [np.ones(8, np.float32)], 100),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "many.toml")
        path.write_text(many_rules(1000))
        for name, program in programs.items():
            with guarded():
                own, total = guard_share(*program)
            with guarded(rules=path):
                longer, _ = guard_share(*program)
            print(
                f"compile, {name:21} {total / (total - own):.4f}x ({own * 1e3:.2f} of "
                f"{total * 1e3:.0f} ms); 1,000 more rules: {longer / own:.2f}x that overhead"
            )
    function, arguments, _ = programs["one op"]
    calls = {"plain": compiled(function, arguments)}
    with guarded():
        calls["guarded"] = compiled(function, arguments)
        x = jax.device_put(arguments[0])
        times = interleaved({name: functools.partial(c, x) for name, c in calls.items()}, 5)
    print(f"call of a compiled function   {ratio(times['guarded'], times['plain']):.3f}x")


def least_seconds(call: Callable[[], Any]) -> float:
    return min(interleaved({"": call}, 0)[""])


def scaling() -> None:
    rules = table.load(vocabularies()).rules.values()
    matcher = Matcher(rule for rule in rules if rule.id.startswith(("nan-", "nested-", "ynn-8")))

    def cure(module: Any) -> None:
        rewrite(module, matcher, matcher.find(Graph(module)))

    def chain(x: Any, steps: int) -> Any:
        for _ in range(steps):
            x = jax.lax.add(x, x)  # each one matches, and is rewritten
        return x.max()

    for steps in (1000, 10_000, 100_000):
        lowered = jax.jit(chain, static_argnums=1).lower(np.ones(4096, np.int8), steps)
        module = lowered.compiler_ir()
        start = time.process_time()
        cure(module)
        each = (time.process_time() - start) / len(all_ops(module))
        print(f"rewrite of {steps:7,} ops       {each * 1e6:.0f} us per op", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for count in (250, 1000, 4000):
            path = Path(folder, f"{count}.toml")
            path.write_text(many_rules(count))
            seconds = least_seconds(functools.partial(table.read_file, path, vocabularies()))
            print(f"load of {count:5,} rules           {seconds / count * 1e6:.0f} us per rule")


if __name__ == "__main__":
    print(f"jax {jax.__version__}, {len(safecast.status())} rules")
    parts = {"start-up": start_up, "compile": compiles, "scaling": scaling}
    for part in sys.argv[1:] or parts:
        parts[part]()
