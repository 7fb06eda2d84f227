"""Healthy models on a GPU under install(cuda=True), against unguarded: verdicts, time and memory.

python -m benchmarks.gpu_models MODEL [--seconds 60] [--way W ...] [--precision P ...] [--small]

Each side is a process of its own, and its time holds all checks but those of the first steps.
Exits with 1 after a "wrong". Needs the package transformers, or flax.
"""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import safecast
from safecast.sandbox import CallFailed, Sandbox

MODELS = ("llama", "gpt2", "resnet", "flax")
WAYS = ("eager", "compiled", "graphs")
PRECISIONS = ("float32", "tf32", "bfloat16", "autocast")
FIRST_STEPS = 3
Run = tuple[Callable[[], Any], Callable[[Any], Any], Callable[[], int]]
"""A step, what waits for its result, and what gives the peak of memory."""


def torch_model(name: str) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers as hf

    if name == "resnet":
        batch = {"pixel_values": torch.randn(64, 3, 224, 224), "labels": torch.arange(64) % 2}
        return hf.ResNetForImageClassification(hf.ResNetConfig()), batch
    widths = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    llama = hf.LlamaConfig(**widths, num_key_value_heads=4, num_hidden_layers=4, use_cache=False)
    config = llama if name == "llama" else hf.GPT2Config(n_layer=4, use_cache=False)
    tokens = torch.randint(3, 30000, (8, 512))
    return hf.AutoModelForCausalLM.from_config(config), {"input_ids": tokens, "labels": tokens}


def torch_run(name: str, way: str, precision: str, trains: bool, is_small: bool) -> Run:
    import torch

    from benchmarks.torch_architectures import ARCHITECTURES

    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model, batch = ARCHITECTURES[name]() if is_small else torch_model(name)
    batch = {k: x.to("cuda", dtype if x.is_floating_point() else None) for k, x in batch.items()}
    optimizer = torch.optim.SGD(model.to("cuda", dtype).train(trains).parameters(), 1e-4)
    mode = "reduce-overhead" if way == "graphs" else None
    forward = model if way == "eager" else torch.compile(model, mode=mode)

    def step() -> Any:
        casting = torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast")
        with torch.set_grad_enabled(trains), casting:
            loss = forward(**batch).loss
        if trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def peak() -> int:
        return torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"]

    return step, torch.Tensor.item, peak


def flax_run(precision: str, trains: bool, is_small: bool) -> Run:
    import jax
    from flax import linen

    width, dtype = 64 if is_small else 768, "bfloat16" if precision == "bfloat16" else "float32"
    jax.config.update("jax_default_matmul_precision", "highest" if precision == "float32" else None)

    class Transformer(linen.Module):
        @linen.compact
        def __call__(self, x: Any) -> Any:
            for _ in range(4):
                x += linen.MultiHeadDotProductAttention(4, dtype=dtype)(linen.LayerNorm()(x))
                hidden = linen.Dense(4 * width, dtype=dtype)(linen.LayerNorm()(x))
                x += linen.Dense(width, dtype=dtype)(linen.gelu(hidden))
            return (x**2).mean()

    x = jax.random.normal(jax.random.key(0), (8, width // 2, width))
    weights = jax.jit(Transformer().init)(jax.random.key(1), x)
    function = jax.jit(jax.grad(Transformer().apply) if trains else Transformer().apply)

    def peak() -> int:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 1)

    return lambda: function(weights, x), jax.block_until_ready, peak


def measure(
    options: argparse.Namespace, way: str, precision: str, trains: bool, is_guarded: bool
) -> tuple[float, int, str, int]:
    """The seconds of a step, the peak of memory, the verdicts, and how many are "wrong"."""
    if is_guarded:
        os.environ["SAFECAST_VERIFY"] = ""  # the sandbox has switched it off
        safecast.install(cuda=True)
    if options.model == "flax":
        step, wait, peak = flax_run(precision, trains, options.small)
    else:
        step, wait, peak = torch_run(options.model, way, precision, trains, options.small)
    for _ in range(FIRST_STEPS):
        wait(step())
    start, count = time.monotonic(), 0
    while (seconds := time.monotonic() - start) < options.seconds:
        wait(step())
        count += 1
    checks = safecast.status().self_check if is_guarded else None
    return seconds / count, peak(), repr(checks), 0 if checks is None else len(checks.findings)


def in_child(*arguments: Any) -> Any:
    with tempfile.TemporaryDirectory() as cache, Sandbox({"SAFECAST_CACHE": cache}) as sandbox:
        return sandbox.call(f"{__spec__.name}:measure", *arguments, timeout=600)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--way", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--small", action="store_true", help="to try the benchmark itself")
    options, has_failed = parser.parse_args(), False
    ways = ["compiled"] if options.model == "flax" else options.way
    for setting in itertools.product(ways, options.precision, (True, False)):
        title = ", ".join([options.model, *setting[:2], "training" if setting[2] else "inference"])
        try:
            bare, guarded = (in_child(options, *setting, is_on) for is_on in (False, True))
        except CallFailed as failure:
            has_failed = True
            print(f"{title}: FAILED: {failure}", flush=True)
            continue
        has_failed |= guarded[3] > 0
        ratios = f"time {guarded[0] / bare[0]:.3f}x, peak memory {guarded[1] / bare[1]:.2f}x"
        print(f"{title}: {ratios}; {guarded[2]}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    raise SystemExit(main())
