"""Holds `safecast compare` to real pairs of runs: python -m tools.pairs OLD NEW [NAME ...]

OLD is a Python with jaxlib 0.10.2 and torch 2.13, and NEW one with the newest. The lab builds the
others. No fault is planted. A comment marks the line that the comparison must name.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from tools import lab

JAX = "import sys, numpy as np, jax, jax.numpy as jnp\nrng = np.random.default_rng(0)\n"
TORCH = "import sys, numpy as np, torch\nnn = torch.nn\ntorch.manual_seed(0)\n"
DESCENT = """
    x, w = rng.normal(size=(64, 32)).astype("f4"), jnp.ones((32, 32)) / 9
    rate = float(sys.argv[1]) if sys.argv[1:] else 0.1
    step = jax.jit(lambda w: w - rate * jax.grad(lambda w: jax.nn.logsumexp(jnp.tanh(x @ w)))(w))
    for _ in range(30):
        w = step(w)  # here
"""
LAYER = """
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu"), torch.rand(9, 4, 32)
    optimizer = torch.optim.AdamW(layer.parameters())
    run = torch.compile(layer) if sys.argv[1:] else layer
    for _ in range(10):
        run(x).sin().mean().backward()  # here
        optimizer.step()
"""


class Side(NamedTuple):
    python: str | tuple[str, ...]
    """"old", "new", or a CPU and packages for the lab."""
    arguments: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    options: tuple[str, ...] = ()


OLD, NEW = Side("old"), Side("new")
FAST_MATH = (("DNNL_DEFAULT_FPMATH_MODE", "BF16"),)
PAIRS = {
    "whole-numbers": (
        "same",
        None,
        OLD,
        NEW,
        JAX,
        "jnp.cumsum(jnp.sort(rng.integers(99, size=50)))",
    ),
    "descent": ("rounding", None, OLD, NEW, JAX, DESCENT),
    "compiled-layer": ("rounding", None, Side("old", ("1",)), Side("new", ("1",)), TORCH, LAYER),
    "other-kernels": (
        "rounding",
        None,
        NEW,
        Side("new", (), (("MKL_CBWR", "COMPATIBLE"),)),
        TORCH,
        LAYER,
    ),
    "other-rate": ("program", None, OLD, Side("new", ("0.11",)), JAX, DESCENT),
    "digests-only": (
        "undecided",
        None,
        *(x._replace(options=("--digests-only",)) for x in (OLD, NEW)),
        JAX,
        DESCENT,
    ),
    "no-seed": (
        "inputs",
        None,
        OLD,
        NEW,
        TORCH,
        """
        torch.seed()
        layer = nn.Linear(4, 4)  # here
        layer(torch.ones(4))
    """,
    ),
    "random-numbers": (
        "setting",
        None,
        Side(("native", "jax==0.4.38")),
        Side(("native", "jax==0.5.0")),
        JAX,
        """
        key = jax.random.key(0)
        print(jax.random.normal(key, (5,)))  # here
    """,
    ),
    "double-precision": (
        "setting",
        None,
        NEW,
        Side("new", (), (("JAX_ENABLE_X64", "1"),)),
        JAX,
        """
        print(jnp.linspace(0, 1, 9).sum())  # here
    """,
    ),
    "shifted-history": (
        "wrong",
        "a",
        OLD,
        NEW,
        JAX,
        """
        @jax.jit
        def push(history):
            history = history.at[1:].set(history[:-1])  # here
            return history[None]
        push(jnp.arange(32.0))
    """,
    ),
    "bag-of-words": (
        "wrong",
        "b",
        NEW,
        OLD,
        TORCH,
        """
        bag = nn.EmbeddingBag(9, 3, scale_grad_by_freq=True)
        total = bag(torch.tensor([[0, 0, 0, 4], [4, 2, 8, 8]])).sum()
        total.backward()  # here
    """,
    ),
    "compiled-expm1": (
        "wrong",
        "a",
        OLD,
        NEW,
        TORCH,
        """
        @torch.compile
        def growth(rate):
            return rate.expm1()  # here
        growth(torch.full((64,), 1e-9))
    """,
    ),
    "arm-convolution": (
        "wrong",
        "b",
        OLD,
        Side(("neoverse-n2", "torch==2.7.1"), (), FAST_MATH),
        TORCH,
        """
        x, w = (torch.from_numpy(np.ones(x, "f4")) for x in ((2, 17, 8, 8), (17, 17, 1, 1)))
        for _ in range(20):
            leftovers = [torch.full((size,), torch.nan) for size in range(100, 20_000, 100)]
            del leftovers
            torch.conv2d(x, w, stride=2)  # here
    """,
    ),
    "arm-bfloat16": (
        "wrong",
        "b",
        Side(("native", "jax==0.5.0")),
        Side(("neoverse-n2", "jax==0.5.0")),
        JAX,
        """
        counts = rng.integers(9, size=(100, 100), dtype="i1")
        jax.jit(lambda x: x.astype(jnp.bfloat16))(counts)  # here
    """,
    ),
}


def record(side: Side, pythons: dict[str, str], script: Path, folder: Path) -> None:
    if isinstance(side.python, str):
        python = lab.Interpreter([pythons[side.python]], {"PYTHONPATH": str(lab.CHECKOUT)})
    else:
        python = lab.interpreter(*side.python, "safetensors", "xxhash")
    command = "-m", "safecast", "record", "--out", folder, *side.options, script, *side.arguments
    python.run(*command, env=dict(side.variables))


def main(old: str, new: str, *names: str) -> int:
    misses = 0
    for name in names or PAIRS:
        verdict, side, a, b, head, body = PAIRS[name]
        lines = (head + textwrap.dedent(body)).splitlines()
        line = next((f"run.py:{n}" for n, x in enumerate(lines, 1) if x.endswith("# here")), None)
        with tempfile.TemporaryDirectory() as scratch:
            (script := Path(scratch, "run.py")).write_text("\n".join(lines))
            for each, folder in ((a, "a"), (b, "b")):
                record(each, {"old": old, "new": new}, script, Path(scratch, folder))
            command = [new, "-m", "safecast", "compare", "--json", "a", "b"]
            variables = {**os.environ, "PYTHONPATH": str(lab.CHECKOUT)}
            done = subprocess.run(
                command, cwd=scratch, env=variables, stdout=subprocess.PIPE, check=False
            )
        found = json.loads(done.stdout)
        got = found["verdict"], found["wrong_side"], found["first"] and found["first"]["line"]
        misses += (is_missed := got != (verdict, side, line))
        words = "MISSED" if is_missed else "right", got, found["rule"] or "", found["reason"]
        print(f"{name}:", *words, flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
