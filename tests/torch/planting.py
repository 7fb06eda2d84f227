"""Faults that no release has and no rule knows, put into the real Inductor."""

import contextlib
import uuid

import torch
from torch._inductor import lowering


@contextlib.contextmanager
def lowered(op, change, tag=None):
    """Inductor computes `change(right, *operands)` for the op, under cache keys of its own."""
    right = lowering.lowerings[op]
    lowering.lowerings[op] = lambda *operands, **options: change(right, *operands, **options)
    try:
        with torch.compiler.config.patch(cache_key_tag=tag or uuid.uuid4().hex):
            yield
    finally:
        lowering.lowerings[op] = right


def scaled(op, factor=2.0, tag=None):
    def scale(right, *operands, **options):
        return lowering.mul(right(*operands, **options), factor)

    return lowered(op, scale, tag)


def failing(op):
    def fail(right, *operands, **options):
        raise KeyError("planted")

    return lowered(op, fail)


def returning_its_operand(op):
    return lowered(op, lambda right, operand, *others: operand)
