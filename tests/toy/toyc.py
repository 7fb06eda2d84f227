"""A compiler of chains of ops on a list of integers. It drops a `neg` that follows an `abs`."""

__version__ = "1.0"

OPS = {
    "abs": abs,
    "neg": lambda n: -n,
    "inc": lambda n: n + 1,
    "double": lambda n: 2 * n,
    "fence": lambda n: n,
}


def interpret(ops, numbers):
    for op in ops:
        numbers = list(map(OPS[op], numbers))
    return numbers


def compile(ops):
    kept = [op for n, op in enumerate(ops) if (op, *ops[n - 1 : n]) != ("neg", "abs")]
    return lambda numbers: interpret(kept, numbers)
