"""Writes one of Dynamo's graphs, or one call of a kernel, as a `Program`.

Raises NotImplementedError for what has no such text.
"""

from __future__ import annotations

import builtins
import contextlib
import operator
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.ir.calls import SYMBOLS, dtype_name, flattened, op_name
from safecast.frameworks.torch.ir.fx_view import devices_of, example, line_of, node_name
from safecast.frameworks.torch.ir.source_graph import written_by
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.graph import is_dynamic
from safecast.frameworks.torch.run.program import Operand, Program, Statement, TorchCase, literal
from safecast.frameworks.torch.run.tensors import annotation, packed
from safecast.judge import Case

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_PREFIX = {"neg": "-", "invert": "~"}
_IN_PLACE = {
    "iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "ipow": "pow_",
    "ifloordiv": "floor_divide_", "imod": "remainder_", "iand": "bitwise_and_",
    "ior": "bitwise_or_", "ixor": "bitwise_xor_",
}  # fmt: skip
_HOMES = {
    "F": torch.nn.functional,
    "torch": torch,
    **{f"torch.{name}": getattr(torch, name) for name in ("fft", "linalg", "special")},
}
_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_IDLE = ("_log_api_usage_once",)

Namer = Callable[[Any], str]
"""Of a node or a tensor."""


def _text(value: Any, name: Namer) -> str:
    if isinstance(value, (torch.fx.Node, torch.Tensor)):
        return name(value)
    if isinstance(value, (list, tuple)):
        items = ", ".join(_text(item, name) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{k!r}: {_text(v, name)}' for k, v in value.items())}}}"
    if isinstance(value, slice):
        return f"slice{_text((value.start, value.stop, value.step), name)}"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, (int, float, complex)):
        return literal(value)
    if value is None or isinstance(value, (str, torch.dtype, torch.memory_format, torch.layout)):
        return repr(value)
    if value is Ellipsis:
        return "..."
    raise NotImplementedError(f"it has an argument of the type {type(value).__name__}")


def _index(value: Any, name: Namer) -> str:
    if isinstance(value, tuple) and value:
        items = (_index(x, name) if isinstance(x, slice) else _text(x, name) for x in value)
        return ", ".join(items) + "," * (len(value) == 1)
    if isinstance(value, slice):
        ends = ("" if x is None else _text(x, name) for x in (value.start, value.stop, value.step))
        return ":".join(ends).removesuffix(":")
    return _text(value, name)


def _arguments(arguments: Sequence[Any], options: Mapping[str, Any], name: Namer) -> str:
    named = (f"{key}={_text(x, name)}" for key, x in options.items() if key != "device")
    return ", ".join([*(_text(x, name) for x in arguments), *named])


def _function(target: Any) -> str:
    name = target.overloadpacket.__name__ if private.is_operator(target) else target.__name__
    if space := private.namespace_of(target):
        return f"aten.{name}" if space == "aten" else f"torch.ops.{space}.{name}"
    short = name.partition("_")[2] if name.startswith(("fft_", "linalg_", "special_")) else name
    for prefix, home in _HOMES.items():
        if found := [
            n for n in (name, short, name.replace("_", "")) if getattr(home, n, None) is target
        ]:
            return f"{prefix}.{found[0]}"
    if getattr(builtins, name, None) is target:
        return str(name)
    if isinstance(target, BuiltinFunctionType) and _is_torchs(target) and private.overloads(name):
        return f"aten.{name}"  # Dynamo has looked inside a function such as F.pad
    owner = getattr(target, "__objclass__", None)
    path = f"torch:Tensor.{name}" if owner else f"{target.__module__}:{name}"
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        pkgutil.resolve_name(path)
        return path.replace(":", ".") if path.startswith("torch") else f"resolve_name({path!r})"
    raise NotImplementedError(f"it calls {name}, which cannot be named")


def _is_torchs(function: Any) -> bool:
    return str(function.__module__).startswith("torch.")


def _code(node: Node, name: Namer) -> str:
    op, given = node_name(node), node.args
    is_operator = node.op == "call_function" and getattr(operator, op, None) is node.target
    if is_operator and op in _IN_PLACE and not torch.is_tensor(example(given[0])):
        op = op[1:] + "_" * (op in ("iand", "ior"))
    if node.op == "call_method" or (is_operator and op in _IN_PLACE):
        method = _IN_PLACE[op] if is_operator else op
        return f"{_text(given[0], name)}.{method}({_arguments(given[1:], node.kwargs, name)})"
    if is_operator and op in _INFIX:
        left, right = (_text(x, name) for x in given)
        return f"{f'({left})' if left[0] == '-' else left} {_INFIX[op]} {right}"
    if is_operator and op in _PREFIX:
        return _PREFIX[op] + _text(given[0], name)
    if is_operator and op in ("getitem", "setitem"):
        place = f"{_text(given[0], name)}[{_index(given[1], name)}]"
        return place if op == "getitem" else f"{place} = {_text(given[2], name)}"
    if node.target is getattr:
        return f"{_text(given[0], name)}.{given[1]}"
    if op == "tag_activation_checkpoint":
        arguments = _arguments(given, {"use_reentrant": False}, name)
        return f"torch.utils.checkpoint.checkpoint({arguments})"
    return f"{_function(node.target)}({_arguments(given, node.kwargs, name)})"


def _program(module: GraphModule, letter: str, helpers: list[str]) -> Program:
    names = {node: f"{letter}{n}" for n, node in enumerate(module.graph.nodes)}
    steps, results = [], []
    for node in module.graph.nodes:
        op = node_name(node)
        if node.op == "get_attr":
            part = operator.attrgetter(node.target)(module)
            if not isinstance(part, torch.fx.GraphModule):
                raise NotImplementedError("its graph holds tensors of its own")
            text = _program(part, "w", helpers)
            names[node] = f"part_{len(helpers)}"
            helpers.append(text.function(names[node]))
        elif node.op == "output":
            results = [_text(x, names.__getitem__) for x in flattened(node.args)]
        elif op == "autograd_function_apply":
            raise NotImplementedError("it applies an autograd.Function")
        elif op and op not in _IDLE:
            steps.append(
                Statement(
                    op,
                    _code(node, names.__getitem__),
                    "" if op == "setitem" else names[node],
                    **annotation(example(node), example(node.all_input_nodes)),
                    has_effect=bool(written_by(node)) or op in _SWITCHES,
                    line=line_of(node.meta.get("stack_trace")),
                )
            )
    params = tuple(names[node] for node in module.graph.find_nodes(op="placeholder"))
    return Program(params, tuple(steps), tuple(results))


def program_of(module: GraphModule) -> Program:
    helpers: list[str] = []
    return replace(_program(module, "v", helpers), helpers="\n".join(helpers))


class GraphReader:
    def __init__(self, module: GraphModule, options: Mapping[str, Any]) -> None:
        program = program_of(module)
        nodes = module.graph.find_nodes(op="placeholder")
        self._traced = [example(node) for node in nodes]
        self._floats = {n for n, node in enumerate(nodes) if _is_python_float(node)}
        unwrapped = {f"{program.params[n]}.item()": program.params[n] for n in self._floats}
        steps = [replace(s, code=unwrapped.get(s.code, s.code)) for s in program.steps]
        settings = private.changed_settings(options)["torch._inductor.config"]
        device = devices_of(module)[0]
        autocast = devices.autocasts().get(device.type)
        self.program = replace(
            program,
            steps=(*self._sizes(program.params), *steps),
            is_dynamic=is_dynamic(module),
            autocast=autocast and dtype_name(autocast),
            options=tuple((k, v) for k, v in settings.items() if not isinstance(v, str)),
            memory_budget=private.memory_budget(),
            threads=torch.get_num_threads(),
            uses_tf32=device != devices.CPU and devices.uses_tf32("matmul"),
        )

    def _sizes(self, params: Sequence[str]) -> list[Statement]:
        """Dynamo passes a dynamic size beside its tensor, and a replay must see them as one."""
        axes = {
            str(size): f"{name}.size({axis})"
            for name, x in zip(params, self._traced, strict=True)
            if torch.is_tensor(x)
            for axis, size in enumerate(x.shape)
        }
        pairs = zip(params, self._traced, strict=True)
        sizes = {name: axes.get(str(x)) for name, x in pairs if isinstance(x, torch.SymInt)}
        return [Statement("size", code, name, "number") for name, code in sizes.items() if code]

    def case(self, arguments: Sequence[Any]) -> TorchCase:
        values = [x.node.hint if isinstance(x, SYMBOLS) else x for x in arguments]
        inputs = packed([x.item() if n in self._floats else x for n, x in enumerate(values)])
        for n, x in enumerate(inputs):
            if isinstance(x, Operand) and self.program.is_dynamic:
                sizes = enumerate(self._traced[n].shape)
                static = (axis for axis, size in sizes if str(size).isdigit())
                inputs[n] = replace(x, static_axes=tuple(static))
        computed = {step.name for step in self.program.steps}
        kept = {n: x for n, x in zip(self.program.params, inputs, strict=True) if n not in computed}
        return Case(replace(self.program, params=tuple(kept)), tuple(kept.values()))


def _is_python_float(node: Node) -> bool:
    traced = example(node)
    is_scalar = torch.is_tensor(traced) and traced.dtype == torch.float64 and not traced.dim()
    return is_scalar and bool(node.users) and all(node_name(x) == "item" for x in node.users)


def call_of_kernel(
    op: Operator, arguments: Sequence[Any], options: Mapping[str, Any], line: str | None
) -> TorchCase:
    tensors: list[Any] = []

    def name(tensor: Tensor) -> str:
        tensors.append(tensor)
        return f"v{len(tensors) - 1}"

    code = f"{_function(op)}({_arguments(arguments, options, name)})"
    result, largest = f"v{len(tensors)}", max(tensors, key=torch.numel)
    fields = {**annotation(None, tensors), "shape": tuple(largest.shape)}
    step = Statement(op_name(op), code, result, **fields, line=line)
    params = tuple(f"v{n}" for n in range(len(tensors)))
    program = Program(
        params,
        (step,),
        (result,),
        is_compiled=False,
        threads=torch.get_num_threads(),
        uses_tf32=largest.is_cuda and devices.uses_tf32("matmul"),
    )
    return Case(program, tuple(packed([x.detach() for x in tensors])))
