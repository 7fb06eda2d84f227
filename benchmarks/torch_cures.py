"""What PyTorch's cures cost the programs that they fire on, or once did: guarded over unguarded.

python -m benchmarks.torch_cures [WORD ...]

Each is the median ratio of interleaved calls, on one thread. Most programs hold the op within a
layer's worth of elementwise work, which is what a graph that runs uncompiled loses.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

import safecast

SECONDS = 2


def layer(x: Any) -> Any:
    return (torch.tanh(x * 2 + 1) * x - x.sigmoid()) * 0.5


def shuffled(x: Any) -> Any:
    return layer(torch.channel_shuffle(x.view(16, 64, -1), 1))


def through_expand(x: Any) -> Any:
    row = x[:1] * 2
    row.expand(3, -1)[1] = x[1]
    return layer(x + row)


def through_unfold(x: Any) -> Any:
    y = layer(x)
    y.unfold(1, 2, 64).add_(1)
    return y


def foreach_on_view(x: Any) -> Any:
    y = layer(x)
    torch._foreach_mul_([y[:8]], [x[8:16]])
    return y


def returns_detached(x: Any, state: Any) -> Any:
    return layer(x), state.detach().add_(x[0])


def updates_detached(x: Any, state: Any) -> Any:
    return layer(x) * state.detach().add_(x[0] * 0)


def without_freedom(x: Any) -> Any:
    return layer(x), x[:2].detach().var(0, correction=2)


def rounding_error(x: Any) -> Any:
    return layer(x - x.bfloat16().float())


GRID, STATE = torch.randn(1024, 1024), torch.zeros(1024)
TRACKED = GRID.clone().requires_grad_()
PROGRAMS: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {
    "x // 0.1": (lambda x: x // 0.1, (GRID,)),
    "x // y in a layer": (lambda x, y: layer(x // y), (GRID, GRID.flip(0))),
    "argmax": (lambda x: (x * 2 + 1).argmax(), (GRID,)),
    "argmax of a transpose": (lambda x: (x.t() * 2 + 1).argmax(), (GRID,)),
    "idle channel_shuffle": (shuffled, (GRID,)),
    "write through expand": (through_expand, (GRID,)),
    "write through unfold": (through_unfold, (GRID,)),
    "foreach on a view": (foreach_on_view, (TRACKED,)),
    "detached input, updated": (updates_detached, (TRACKED, STATE)),
    "detached input, returned": (returns_detached, (TRACKED, STATE)),
    "variance without freedom": (without_freedom, (GRID,)),
    "error of a rounding": (rounding_error, (GRID,)),
    "call of a tiny graph": (lambda x: x + 1, (STATE,)),
    "step of a tiny graph": (lambda x: x * x, (STATE.clone().requires_grad_(),)),
    "eager norm": (torch.linalg.vector_norm, (GRID,)),
    "eager solve": (torch.linalg.inv, (torch.randn(8, 256, 256) + 99 * torch.eye(256),)),
}
FLOORS: dict[str, Callable[..., Any]] = {
    "x // 0.1": lambda x: (x.double() / 0.1).floor().float(),
    "x // y in a layer": lambda x, y: layer((x.double() / y.double()).floor().float()),
}
"""The least that a right result takes, unguarded."""


def caller(name: str, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[[], Any]:
    """Past Dynamo, which `install` and `uninstall` make compile anew."""
    if name.startswith("eager"):
        return functools.partial(function, *inputs)
    found: list[Any] = []

    def backend(module: Any, examples: list[Any]) -> Any:
        compiled = torch._inductor.compile_fx.compile_fx(module, examples)
        return lambda *given: (found.append((compiled, given)), compiled(*given))[1]

    own = types.FunctionType(function.__code__.replace(), function.__globals__)
    torch.compile(own, backend=backend, fullgraph=True)(*inputs)
    compiled, given = found[0]
    if name.startswith("step"):
        return lambda: compiled(*given)[0].sum().backward()
    return functools.partial(compiled, *given)


def seconds(call: Callable[[], Any], repeats: int) -> float:
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def main(words: list[str]) -> None:
    import torch._inductor.compile_fx

    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}")
    for name, program in PROGRAMS.items():
        if words and not any(word in name for word in words):
            continue
        torch.set_num_threads(2 if "solve" in name else 1)
        is_eager = name.startswith("eager")
        bare = caller(name, *program)
        if "solve" in name:  # unguarded, it is right only one matrix at a time or on one thread
            bare = functools.partial(lambda f, x: [f(each) for each in x], program[0], *program[1])
        safecast.install(verify=False)
        guarded = caller(name, *program)
        guarded()
        fired = ", ".join(status.id for status in safecast.status() if status.fired)
        safecast.uninstall()
        floor = caller(name, FLOORS[name], program[1]) if name in FLOORS else None
        repeats, rounds = max(1, int(0.005 / seconds(bare, 3))), []
        deadline = time.perf_counter() + SECONDS
        while time.perf_counter() < deadline or len(rounds) < 9:
            before = seconds(bare, repeats)
            with contextlib.ExitStack() as stack:
                if is_eager:
                    safecast.install(verify=False)
                    stack.callback(safecast.uninstall)
                    guarded()
                rounds.append((seconds(guarded, repeats), before))
        ratio = statistics.median(after / before for after, before in rounds)
        before = statistics.median(before for _, before in rounds) * 1e6
        if floor:
            least = (seconds(floor, repeats) / seconds(bare, repeats) for _ in rounds)
            fired += f"; floor {statistics.median(least):.2f}x"
        print(f"{name:26} {ratio:5.2f}x of {before:6.0f} µs  {fired or 'no rule'}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
