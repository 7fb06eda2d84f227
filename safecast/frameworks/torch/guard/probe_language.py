"""The language of probes: straight-line tensor expressions in Python's syntax.

The text is parsed and never run. It can name only ATen's ops and the functions listed here, none
of which reaches beyond tensors, and it has no loops or definitions.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from safecast._errors import SafecastError, unknown
from safecast.frameworks.torch import private
from safecast.frameworks.torch.vocabulary import OPS

Apply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Calls a function, or a method that is given by its name; or else notes the call in a graph."""

_MORE = """
    _weight_norm adaptive_avg_pool2d avg_pool1d batch_norm bfloat16 bool byte char chunk complex
    contiguous conv1d conv2d conv3d conv_transpose2d double embedding_bag flatten float fold
    full_like group_norm half huber_loss int layer_norm linear log_softmax long matmul max_pool2d
    max_pool3d multilabel_margin_loss narrow nll_loss ones ones_like pad reshape rms_norm
    scaled_dot_product_attention softmax stack take tensor to zero zeros zeros_like
"""
_FUNCTIONS = frozenset(OPS) | frozenset(_MORE.split())
_PYTHON_ONLY = "as_tensor cdouble cfloat dim einsum new_tensor numel short size split type_as"
_BEYOND_TENSORS = ("from_file", "_print", "backward", "_backward", "set", "set_data", "resize")
_HOMES = {
    "F": torch.nn.functional,
    "torch": torch,
    "aten": torch.ops.aten,
    **{f"torch.{name}": getattr(torch, name) for name in ("fft", "linalg", "special")},
}
_MODULES_OF_LAYERS = (torch.nn.functional.__name__, torch.nn.functional.logsigmoid.__module__)
_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag", "shape", "dtype")
_DTYPES = "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64 complex64 complex128"
_LAYOUTS = "channels_last channels_last_3d contiguous_format preserve_format strided"
_CONSTANTS = {
    **{name: getattr(torch, name) for name in (*_DTYPES.split(), *_LAYOUTS.split())},
    "inf": math.inf,
    "nan": math.nan,
}
_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.GtE: operator.ge,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
}


def integers(*shape: int, seed: int = 0) -> Any:
    """From -4 to 4, as float32. Every float holds them, and sums of them are exact."""
    drawn = torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return drawn.to(torch.get_default_device(), torch.float32)


def distinct(*shape: int) -> Any:
    """0, 1, 2 and so on, shuffled, as float32."""
    order = torch.randperm(
        math.prod(shape), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    return order.to(torch.get_default_device(), torch.float32).reshape(shape)


def repeated(*values: Any) -> Any:
    """The values 16 times over, which is long enough for vector code."""
    return torch.tensor(values * 16)


_MAKERS = {maker.__name__: maker for maker in (integers, distinct, repeated)}


def run(text: str, names: dict[str, Any]) -> Any:
    """Gives the value of the last line, and adds the names that the text assigns to `names`."""
    return _ProgramReader(names, _call).read(text)


def trace(text: str, inputs: list[str]) -> Any:
    """The text as a function of the named inputs, which torch.compile can compile."""
    graph = torch.fx.Graph()

    def note(target: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        kind = "call_method" if isinstance(target, str) else "call_function"
        return graph.create_node(kind, target, arguments, options)

    names = {name: graph.placeholder(f"input_{n}") for n, name in enumerate(inputs)}
    graph.output(_ProgramReader(names, note).read(text))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _call(target: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if isinstance(target, str):
        return getattr(torch.Tensor, target)(*arguments, **options)
    return target(*arguments, **options)


def is_within_tensors(name: str) -> bool:
    """False for the ATen ops that reach files, or whatever else is no tensor."""
    return not name.startswith("__") and name.removesuffix("_") not in _BEYOND_TENSORS


def _checked(name: str, home: str = "") -> str:
    plain = name.removesuffix("_")
    is_listed = not _FUNCTIONS.isdisjoint((name, plain)) or name in _PYTHON_ONLY.split()
    source = getattr(getattr(torch.nn.functional, name, None), "__module__", "")
    is_layer = source in _MODULES_OF_LAYERS and not name.startswith("_")
    op = f"{home.partition('.')[2]}_{name}" if "." in home else name
    is_op = is_within_tensors(name) and private.overloads(op)
    if not (is_listed or is_layer or is_op):
        raise SafecastError(f"in a probe: {unknown('function', name, _FUNCTIONS)}")
    return name


def _function(name: str, home: str = "") -> Any:
    if name in _MAKERS and not home:
        return _MAKERS[name]
    for each in [home] if home else ("F", "torch", "aten"):
        found = getattr(_HOMES[each], _checked(name, home), None)
        if callable(found):
            return found
    raise NotImplementedError(f"this torch has no function {name}")


class _ProgramReader:
    def __init__(self, names: dict[str, Any], apply: Apply) -> None:
        self._names, self._apply = names, apply

    def read(self, text: str) -> Any:
        try:
            statements = ast.parse("\n".join(line.strip() for line in text.splitlines())).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise SafecastError(f"a probe cannot be parsed: {error}") from None
        values = [self._statement(statement) for statement in statements]
        return values[-1] if values else None

    def _statement(self, node: ast.stmt) -> Any:
        match node:
            case ast.Expr(value):
                return self._value(value)
            case ast.Assign([ast.Name(name)], value):
                self._names[name] = self._value(value)
            case ast.Assign([ast.Subscript(tensor, index)], value):
                new = self._value(value)
                self._apply(operator.setitem, (self._value(tensor), self._value(index), new), {})
            case _:
                raise _refusal(node)
        return None

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(value) if not isinstance(value, bytes):
                return value
            case ast.Name(name) if name in self._names or name in _CONSTANTS:
                return self._names.get(name, _CONSTANTS.get(name))
            case ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.List(items):
                return list(map(self._value, items))
            case ast.Slice(start, stop, step):
                return slice(*map(self._value, (start, stop, step)))
            case ast.Subscript(tensor, index):
                return self._apply(operator.getitem, (self._value(tensor), self._value(index)), {})
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return -number
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return self._apply(_OPERATORS[type(sign)], (self._value(operand),), {})
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if (
                type(sign) in _OPERATORS
            ):
                operands = self._value(left), self._value(right)
                return self._apply(_OPERATORS[type(sign)], operands, {})
            case ast.Attribute(ast.Name("torch"), name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.Attribute(tensor, name) if name in _PROPERTIES:
                return self._apply(getattr, (self._value(tensor), name), {})
            case ast.Call(ast.Name(name), arguments, keywords):
                return self._call(_function(name), arguments, keywords)
            case ast.Call(ast.Attribute(home, name), arguments, keywords) if self._is_home(home):
                return self._call(_function(name, ast.unparse(home)), arguments, keywords)
            case ast.Call(ast.Attribute(tensor, name), arguments, keywords):
                return self._call(_checked(name), [tensor, *arguments], keywords)
        raise _refusal(node)

    def _is_home(self, node: ast.expr) -> bool:
        return ast.unparse(node) in _HOMES.keys() - self._names.keys()

    def _call(self, target: Any, arguments: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        if stars := [keyword for keyword in keywords if keyword.arg is None]:
            raise _refusal(stars[0])
        values = tuple(map(self._value, arguments))
        return self._apply(target, values, {str(k.arg): self._value(k.value) for k in keywords})


def _refusal(node: ast.AST) -> SafecastError:
    return SafecastError(f"a probe cannot hold {ast.unparse(node)[:80]!r}")
