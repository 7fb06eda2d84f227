"""Makes a failing program's tensors small, and swaps the user's numbers for made-up ones."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from safecast.diagnose.shrink import Shrinker
from safecast.frameworks.jax.run.judge import is_inexact
from safecast.frameworks.jax.run.judge.bounded import working_dtype
from safecast.frameworks.jax.run.literals import (
    Array,
    is_splat,
    numpy_dtype,
    period,
    repeated_to,
    type_of_array,
)
from safecast.frameworks.jax.run.program import BlockCase, Op, Value
from safecast.judge import Case
from safecast.table import TensorType

_SIZE_ATTRS = (
    "fft_length",
    "k",
    "limit_indices",
    "slice_sizes",
    "start_indices",
    "window_dimensions",
)
_NEARBY = 3
"""Slices and paddings make sizes that differ by this little, and must shrink together."""
_RANDOM_TRIES = 100


def holds_users_data(case: BlockCase) -> bool:
    literals = [op.literal for op in case.program.walk(bodies=True) if op.literal is not None]
    return not all(map(_is_made_up, [*case.inputs, *literals]))


@functools.cache
def _patterns(dtype: str) -> list[Array]:
    """Short lists to fill tensors with, plainest first. Odd lengths make rows differ."""
    lists: list[Sequence[complex]] = [
        [1, 2, 3],
        range(7),
        [1],
        [0],
        [2],
        [3],
        [-1],
        [3, -2, 1, 0, -5],
    ]
    if is_inexact(dtype):
        info = ml_dtypes.finfo(numpy_dtype(dtype))
        top, least = float(info.max), float(info.smallest_subnormal)
        lists += [
            [1.75],
            [0.5, 1.75, -2.25],
            [1, np.nan, 2],
            [np.nan],
            [1, np.inf, -np.inf],
            [top],
            [-top],
            [100, 200, 300],
            [least],
            [-least],
            [float(info.tiny)],
            [-float(info.tiny)],
            [-(2.0**-20), 2.0**-20],  # no subnormals, yet too small for a narrower format
            [0.3],
            [float(f"{1.7 / float(info.eps) ** 1.4:.3g}"), 1, 2],  # its products round by over 1
        ]
        if dtype.startswith("complex"):
            lists += [[3 + 4j], [1 + 2j, -2 + 1j, -1 - 3j]]
    elif dtype == "bool":
        lists = [[1, 0, 0], [1], [0], [0, 1, 1]]
    else:
        limits = ml_dtypes.iinfo(numpy_dtype(dtype))
        lists += [[limits.max], [limits.min], [limits.max, limits.max // 2, limits.min], [8], [100]]
    wide = working_dtype(dtype) if is_inexact(dtype) else object
    with np.errstate(all="ignore"):
        return [_cast(np.array(numbers, wide), dtype) for numbers in lists]


def _cast(numbers: Array, dtype: str) -> Array:
    if numbers.dtype == object:
        numbers = (numbers % 2**64).astype(np.uint64).view(np.int64)
    return numbers.astype(numpy_dtype(dtype))


def _counting(tensor: TensorType) -> Array:
    return _cast(np.arange(min(tensor.size, 2**16)), tensor.dtype)


def _fillings(tensor: TensorType) -> Iterator[Array]:
    for pattern in [*_patterns(tensor.dtype), _counting(tensor)]:
        yield repeated_to(pattern, tensor.shape)


def _is_made_up(array: Array) -> bool:
    """Also true of an integer scalar, which is a bound or an index, and so part of the program."""
    dtype = array.dtype.name
    if not array.size or (dtype != "bool" and not is_inexact(dtype) and is_splat(array)):
        return True
    repeated, plain = period(array), np.concatenate(_patterns(dtype))
    if repeated.size <= 7 and all(x.tobytes() in plain.tobytes() for x in repeated):
        return True
    return array.tobytes() == repeated_to(_counting(type_of_array(array)), array.shape).tobytes()


def make_up_values(shrinker: Shrinker) -> None:
    with np.errstate(all="ignore"):
        _make_up_constants(shrinker)
        if not all(map(_is_made_up, shrinker.case.inputs)):
            _make_up_inputs(shrinker)
            _make_up_constants(shrinker)


def _make_up_constants(shrinker: Shrinker) -> None:
    for position in range(len(_constants(shrinker.case))):
        case, op = shrinker.case, _constants(shrinker.case)[position]
        if op.literal is not None and not _is_made_up(op.literal):
            for filling in _fillings(op.results[0].type):
                program = case.program.spliced(op, [replace(op, literal=filling)], op.results)
                if shrinker.attempt(replace(case, program=program)):
                    break


def _constants(case: BlockCase) -> list[Op]:
    return [op for op in case.program.walk(bodies=True) if op.name == "constant"]


def _make_up_inputs(shrinker: Shrinker) -> None:
    def attempt(inputs: Sequence[Array]) -> bool:
        return shrinker.attempt(replace(shrinker.case, inputs=tuple(inputs)))

    choices = [_fillings(param.type) for param in shrinker.case.program.params]
    if attempt([next(_fillings(param.type)) for param in shrinker.case.program.params]):
        return
    for position, fillings in enumerate(choices):
        inputs = shrinker.case.inputs
        any(attempt([*inputs[:position], filling, *inputs[position + 1 :]]) for filling in fillings)
    random = np.random.default_rng(0)
    for _ in range(_RANDOM_TRIES):
        if all(map(_is_made_up, shrinker.case.inputs)):
            return
        pools = [(np.concatenate(_patterns(x.dtype.name)), x.shape) for x in shrinker.case.inputs]
        attempt(
            [
                repeated_to(random.choice(pool, random.choice([1, 3, 7])), shape)
                for pool, shape in pools
            ]
        )


def _sizes(case: BlockCase) -> list[int]:
    values = [*case.program.params, *(r for op in case.program.walk() for r in op.results)]
    return sorted({n for value in values for n in value.type.shape if n > 1}, reverse=True)


def shrink_shapes(shrinker: Shrinker) -> None:
    done: set[int] = set()
    while sizes := [n for n in _sizes(shrinker.case) if n not in done]:
        size, too_small = sizes[0], 0
        # Try tiny sizes first. A fault that needs more has a threshold, which bisection finds.
        for target in itertools.chain((1, 2, 4), itertools.repeat(0)):
            target = target or _between(too_small, size)
            if not too_small < target < size:
                break
            if any(map(shrinker.attempt, _resized(shrinker.case, size, target))):
                size = target
            else:
                too_small = target
        done.add(size)


def _between(low: int, high: int) -> int:
    """Thresholds tend to be powers of two, so this stops at one, or just past one."""
    if 2 * low < high - 1:
        return 1 << (low.bit_length() + (high - 1).bit_length() - 1) // 2
    return low + 1 if low & (low - 1) == 0 else 0


def _resized(case: BlockCase, size: int, target: int) -> Iterator[BlockCase]:
    """Guesses at how other sizes depend on this one. MLIR's verifier rejects the wrong guesses."""
    cut = size - target
    changes: list[Callable[[int], int]] = [
        lambda n: n - cut if abs(n - size) <= _NEARBY and n > cut + (n != size and cut == 1) else n,
        lambda n: target if n == size else n,
        lambda n: n // size * target if n % size == 0 else n,
        lambda n: n * target // size if n > _NEARBY and n * target % size == 0 else n,
    ]
    for change in changes:
        yield _with_sizes(case, change)


def _with_sizes(case: BlockCase, change: Callable[[int], int]) -> BlockCase:
    @functools.cache
    def resized(value: Value) -> Value:
        return replace(
            value, type=TensorType(value.type.dtype, tuple(map(change, value.type.shape)))
        )

    def cropped(array: Array) -> Array:
        shape = tuple(map(change, array.shape))
        if _is_made_up(array):
            return repeated_to(array, shape)
        return np.asarray(array[tuple(map(slice, shape))])

    def edit(op: Op) -> Op:
        attrs = {
            name: re.sub(r"(?<!\w)\d+", lambda n: str(change(int(n[0]))), text)
            if name in _SIZE_ATTRS
            else text
            for name, text in op.attrs.items()
        }
        return replace(op, attrs=attrs, literal=None if op.literal is None else cropped(op.literal))

    return Case(case.program.mapped(resized, edit), tuple(map(cropped, case.inputs)))
