"""Writes a program as the Python function of `jax.numpy` or `jax.lax` calls that lowers to it."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from safecast.frameworks.jax.diagnose import idioms
from safecast.frameworks.jax.run.literals import Array, as_list
from safecast.frameworks.jax.run.program import GATHER_FIELDS, SCATTER_FIELDS, Block, Op, Value
from safecast.frameworks.jax.run.sharding import Split
from safecast.frameworks.jax.vocabulary import ELEMENTWISE

STYLES = ("numpy", "lax", "raw lax")
"""Most readable first. The last keeps lax from adding its wrap-around of negative indices."""
_LONGEST_INLINE = 48
# The elementwise ops that lax does not have under StableHLO's name.
_RENAMED = {
    "add": "add", "and": "bitwise_and", "cosine": "cos", "count_leading_zeros": "clz",
    "divide": "div", "exponential": "exp", "exponential_minus_one": "expm1",
    "log_plus_one": "log1p", "maximum": "max", "minimum": "min", "multiply": "mul", "negate": "neg",
    "next_after": "nextafter", "not": "bitwise_not", "or": "bitwise_or",
    "popcnt": "population_count", "power": "pow", "remainder": "rem",
    "round_nearest_afz": "round", "sine": "sin", "subtract": "sub", "xor": "bitwise_xor",
}  # fmt: skip
_SCATTERS = ("add", "maximum", "minimum", "multiply", "subtract")


def numbers_source(numbers: Any) -> str:
    """Of a number or a list of them, as `as_list` gives them."""
    if isinstance(numbers, list):
        return f"[{', '.join(map(numbers_source, numbers))}]"
    if isinstance(numbers, str):
        return f"complex({numbers!r})"
    return re.sub(r"inf|nan", r"np.\g<0>", repr(numbers))


def array_source(array: Array) -> str:
    numbers, dtype = as_list(array), array.dtype.name
    if dtype == "float32":  # with no more digits than it needs
        numbers = [float(str(np.float32(number))) for number in numbers]
    if not array.ndim:
        number = numbers_source(numbers[0])
        is_numpys = dtype in np.sctypeDict and hasattr(np, dtype) and dtype != "bool"
        return f"np.{dtype}({number})" if is_numpys else f'np.array({number}, "{dtype}")'
    if len(numbers) == 1:
        return f'np.full({array.shape}, {numbers_source(numbers[0])}, "{dtype}")'
    flat = f'np.array({numbers_source(numbers)}, "{dtype}")'
    return flat if array.shape == (len(numbers),) else f"np.resize({flat}, {array.shape})"


def split_source(split: Split | None) -> str:
    """Calls the script's `on`."""
    names = (own[0] if len(own) == 1 else own or None for own in (split.names if split else ()))
    return re.sub(r"(, )?None(?=(, None)*$)", "", ", ".join(map(repr, names))).join(("on(", ")"))


def _tuple(items: Iterable[Any]) -> str:
    texts = list(map(str, items))
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


class FunctionWriter:
    """For one program, in one of `STYLES`."""

    def __init__(self, style: str) -> None:
        self._raw = ", allow_negative_indices=False" * (style == "raw lax")
        self._is_numpy = style == "numpy"
        self._producers: Mapping[Value, Op] = {}
        self._texts: dict[Value, str] = {}
        self._lines: list[str] = []
        letters = "xyzabcdeghkmnpqrstuvw"
        self._names = itertools.chain(letters, (f"v{n}" for n in itertools.count()))

    def function(self, program: Block) -> tuple[list[str], list[str]]:
        """The lines of `def f`, and its parameters. Raises NotImplementedError."""
        params, self._producers = [next(self._names) for _ in program.params], program.producers()
        lines, results = self._body(program, params)
        returned = results[0] if len(results) == 1 else ", ".join(results)
        return _definition("f", params, lines, returned), params

    def _body(self, block: Block, params: Sequence[str]) -> tuple[list[str], list[str]]:
        outer, self._lines = self._lines, []
        self._texts.update(zip(block.params, params, strict=True))
        uses = Counter([*(value for op in block.ops for value in op.operands), *block.results])
        captured = {value for op in block.ops for r in op.regions for value in r.captured()}
        for op in block.ops:
            text, is_tuple = self._op(op), op.name in _GIVE_TUPLES or len(op.results) > 1
            (first, *_) = op.results
            is_short = len(text) <= _LONGEST_INLINE or block.results == (first,)
            if not is_tuple and is_short and uses[first] == 1 and first not in captured:
                self._texts[first] = text
            else:
                names = [next(self._names) for _ in op.results]
                self._texts.update(zip(op.results, names, strict=True))
                self._lines.append(f"{_tuple(names) if is_tuple else names[0]} = {text}")
        lines, self._lines = self._lines, outer
        return lines, [self._texts[result] for result in block.results]

    def _callable(self, block: Block, groups: int, as_tuples: bool, gives_tuple: bool) -> str:
        """The parameters come in `groups`, each a tuple or a single value."""
        names = [next(self._names) for _ in range(groups)]
        count = len(block.params) // max(groups, 1)
        params = [f"{name}[{n}]" if as_tuples else name for name in names for n in range(count)]
        lines, results = self._body(block, params)
        returned = _tuple(results) if gives_tuple else results[0]
        if not lines:
            short = re.fullmatch(rf"(lax\.\w+)\({re.escape(', '.join(names))}\)", returned)
            return short[1] if short else f"lambda {', '.join(names)}: {returned}"
        self._lines += _definition(name := next(self._names), names, lines, returned)
        return name

    def _op(self, op: Op) -> str:
        if op.literal is not None:
            return array_source(op.literal)
        args = [self._texts[operand] for operand in op.operands]
        if self._is_numpy and (text := idioms.written(op, args, self._producers)):
            return text
        if op.name in ("while", "case", "reduce", "reduce_window"):
            return self._with_regions(op, args)
        if op.name == "dynamic_slice":
            return f"lax.dynamic_slice({args[0]}, {_tuple(args[1:])}, {_shape(op)}{self._raw})"
        if op.name == "dynamic_update_slice":
            return f"lax.dynamic_update_slice({args[0]}, {args[1]}, {_tuple(args[2:])}{self._raw})"
        if op.name == "select_and_scatter":
            return _pool_gradient(op, *args)
        if op.name in _FORMS:
            return f"lax.{_FORMS[op.name](op, *args)}"
        if op.name in ELEMENTWISE:
            return f"lax.{_RENAMED.get(op.name, op.name)}({', '.join(args)})"
        raise NotImplementedError(op.name)

    def _with_regions(self, op: Op, args: list[str]) -> str:
        if op.name == "while":
            condition = self._callable(op.regions[0], 1, True, False)
            body = self._callable(op.regions[1], 1, True, True)
            return f"lax.while_loop({condition}, {body}, {_tuple(args)})"
        half, is_many = len(args) // 2, len(op.results) > 1
        if op.name == "case":
            branches = (self._callable(region, 0, False, is_many) for region in op.regions)
            return f"lax.switch({args[0]}, {_tuple(branches)})"
        xs = f"{_tuple(args[:half])}, {_tuple(args[half:])}" if is_many else ", ".join(args)
        start = f"lax.{op.name}({xs}, {self._callable(op.regions[0], 2, is_many, is_many)}"
        if op.name == "reduce":
            return f"{start}, {_numbers(op, 'dimensions')})"
        rest = _dilations(op, base_dilation="base_dilations", window_dilation="window_dilations")
        return f"{start}, {_numbers(op, 'window_dimensions')}, {_window(op)}{rest})"


def _definition(name: str, params: Sequence[str], lines: Sequence[str], returned: str) -> list[str]:
    body = (f"    {line}" for line in (*lines, f"return {returned}"))
    return [f"def {name}({', '.join(params)}):", *body]


def _shape(op: Op) -> tuple[int, ...]:
    return op.results[0].type.shape


def _dtype(op: Op) -> str:
    return f'"{op.results[0].type.dtype}"'


def _numbers(op: Op, *names: str) -> str:
    return ", ".join(_tuple(op.integers(name)) for name in names)


def _window(op: Op, skipped: int = 0) -> str:
    rank = len(op.operands[0].type.shape) - skipped
    padding = op.integers("padding", [0, 0] * rank)
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return f"{_tuple(op.integers('window_strides', [1] * rank))}, {pairs}"


def _dilations(op: Op, **names: str) -> str:
    unusual = {key: name for key, name in names.items() if set(op.integers(name)) - {1}}
    return "".join(f", {key}={_numbers(op, name)}" for key, name in unusual.items())


def _accumulator(op: Op) -> str:
    is_other = op.results[0].type.dtype != op.operands[0].type.dtype
    return f", preferred_element_type={_dtype(op)}" * is_other


def _dot(op: Op, a: str, b: str) -> str:
    def pair(role: str) -> str:
        names = (f"dot_dimension_numbers.{side}_{role}_dimensions" for side in ("lhs", "rhs"))
        return f"({_numbers(op, *names)})"

    return f"dot_general({a}, {b}, ({pair('contracting')}, {pair('batching')}){_accumulator(op)})"


def _convolution(op: Op, a: str, b: str) -> str:
    letters = str.maketrans("bfio012", "NCIOHWD", ", ")
    layouts = [
        t.translate(letters) for t in re.findall(r"\[(.*?)\]", op.attrs["dimension_numbers"])
    ]
    counts = {name: op.integers(name)[0] for name in ("feature_group_count", "batch_group_count")}
    rest = _dilations(op, lhs_dilation="lhs_dilation", rhs_dilation="rhs_dilation")
    rest += "".join(f", {name}={count}" for name, count in counts.items() if count > 1)
    rest += f", dimension_numbers={tuple(layouts)}{_accumulator(op)}"
    return f"conv_general_dilated({a}, {b}, {_window(op, 2)}{rest})"


def _indexing(op: Op, indices: str, numbers: str, fields: Sequence[str]) -> tuple[str, str]:
    """The indices with their vector axis last, and the dimension numbers that are not empty."""
    (axis,), shape = op.integers(f"{numbers}.index_vector_dim", [0]), op.operands[1].type.shape
    if axis < len(shape) - 1:
        raise NotImplementedError("an index vector that is not last")
    given = fields if op.integers(f"{numbers}.{fields[-1]}") else fields[:3]
    vectors = f"{indices}[..., None]" if axis == len(shape) else indices
    return vectors, _numbers(op, *(f"{numbers}.{name}" for name in given))


def _promises(op: Op) -> str:
    promised = (
        name for name in ("indices_are_sorted", "unique_indices") if op.word(name) == "true"
    )
    return "".join(f", {name}=True" for name in promised) + ', mode="promise_in_bounds"'


def _gather(op: Op, x: str, indices: str) -> str:
    indices, numbers = _indexing(op, indices, "dimension_numbers", GATHER_FIELDS)
    sizes = _numbers(op, "slice_sizes")
    return f"gather({x}, {indices}, lax.GatherDimensionNumbers({numbers}), {sizes}{_promises(op)})"


def _scatter(op: Op, x: str, indices: str, *updates: str) -> str:
    names = [inner.name for inner in op.regions[0].ops]
    if len(updates) > 1 or len(names) > 1 or (names and names[0] not in _SCATTERS):
        raise NotImplementedError("a scatter with a body of its own")
    indices, numbers = _indexing(op, indices, "scatter_dimension_numbers", SCATTER_FIELDS)
    arguments = f"{x}, {indices}, {updates[0]}, lax.ScatterDimensionNumbers({numbers})"
    return f"scatter{'_' + _RENAMED[names[0]] if names else ''}({arguments}{_promises(op)})"


def _pool_gradient(op: Op, x: str, source: str, _: str) -> str:
    is_max = op.regions[0].ops[0].word("comparison_direction").startswith("G")
    reducer = "-np.inf, lax.max" if is_max else "np.inf, lax.min"
    pool = f"lax.reduce_window(i, {reducer}, {_numbers(op, 'window_dimensions')}, {_window(op)})"
    return f"jax.vjp(lambda i: {pool}, {x})[1]({source})[0]"


def _pad(op: Op, x: str, filler: str) -> str:
    edges = map(op.integers, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return f"pad({x}, {filler}, {list(zip(*edges, strict=True))})"


def _sort(op: Op, *xs: str) -> str:
    used = {value for inner in op.regions[0].ops for value in inner.operands}
    keys = max(len(used.intersection(op.regions[0].params[::2])), 1)
    stable = op.word("is_stable") == "true"
    return f"sort({_tuple(xs)}, {op.integers('dimension', [-1])[0]}, {stable}, {keys})"


_GIVE_TUPLES = ("optimization_barrier", "sort", "top_k", "while")
_FORMS: Mapping[str, Callable[..., str]] = {
    "bitcast_convert": lambda op, x: f"bitcast_convert_type({x}, {_dtype(op)})",
    "broadcast_in_dim": lambda op, x: (
        f"broadcast_in_dim({x}, {_shape(op)}, {_numbers(op, 'broadcast_dimensions')})"
    ),
    "compare": lambda op, a, b: f"{op.word('comparison_direction').lower()}({a}, {b})",
    "concatenate": lambda op, *xs: f"concatenate({_tuple(xs)}, {op.integers('dimension')[0]})",
    "convert": lambda op, x: f"convert_element_type({x}, {_dtype(op)})",
    "convolution": _convolution,
    "dot_general": _dot,
    "fft": lambda op, x: f'fft({x}, "{op.word("fft_type")}", {_numbers(op, "fft_length")})',
    "gather": _gather,
    "iota": lambda op: (
        f"broadcasted_iota({_dtype(op)}, {_shape(op)}, {op.integers('iota_dimension')[0]})"
    ),
    "optimization_barrier": lambda op, *xs: f"optimization_barrier({_tuple(xs)})",
    "pad": _pad,
    "reduce_precision": lambda op, x: "reduce_precision({}, {}, {})".format(
        x, *op.integers("exponent_bits"), *op.integers("mantissa_bits")
    ),
    "reshape": lambda op, x: f"reshape({x}, {_shape(op)})",
    "reverse": lambda op, x: f"rev({x}, {_numbers(op, 'dimensions')})",
    "round_nearest_even": lambda op, x: f"round({x}, lax.RoundingMethod.TO_NEAREST_EVEN)",
    "scatter": _scatter,
    "sharding_constraint": lambda op, x: (
        f"with_sharding_constraint({x}, {split_source(op.results[0].split)})"
    ),
    "slice": lambda op, x: (
        f"slice({x}, {_numbers(op, 'start_indices', 'limit_indices', 'strides')})"
    ),
    "sort": _sort,
    "top_k": lambda op, x: f"top_k({x}, {op.integers('k')[0]})",
    "transpose": lambda op, x: f"transpose({x}, {_numbers(op, 'permutation')})",
}
