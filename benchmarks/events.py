"""What events cost with no callback and no file: python -m benchmarks.events

The share is that of the events' own time in the cheapest work that gives one. A compiled call that
is not being checked gives none. Start it under `safecast run` to add the cost of the job's summary.
"""

import timeit
from collections.abc import Callable

import jax
import numpy as np
import torch

import safecast
from safecast._events import emit


def microseconds(call: Callable[[], object], number: int) -> float:
    return min(timeit.repeat(call, number=number, repeat=9)) / number * 1e6


def fired() -> int:
    return sum(rule.fired for rule in safecast.status())


def main() -> None:
    torch.set_num_threads(1)
    safecast.install(verify=False)
    event = microseconds(lambda: emit("fired", lambda: None, framework="jax", rule="a-b"), 20_000)
    print(f"one event: {event:.2f} us")
    long, huge = torch.rand(1 << 20), torch.full((16,), 89.0)
    work: dict[str, tuple[Callable[[], object], int]] = {
        "a compile of two ops": (lambda: jax.jit(lambda x: abs(x) >= 0)(np.float32(1)), 3),
        "a cured eager norm": (long.norm, 100),
        "a cured eager sinh of 16 numbers": (huge.sinh, 500),
    }
    for name, (call, number) in work.items():
        before = fired()
        call()
        events, time = fired() - before, microseconds(call, number)
        print(f"{name}: {time:.0f} us, {events} event, {events * event / time:.2%}")


if __name__ == "__main__":
    main()
