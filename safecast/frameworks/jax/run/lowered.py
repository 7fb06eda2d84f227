"""A program as JAX handed it to the compiler, and what the self-check needs to know of it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import itertools
import types
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager

from safecast.frameworks.jax.ir.dtypes import bits, type_of
from safecast.frameworks.jax.ir.ops import all_ops, attribute, body_ops, clone, name_of, source_line
from safecast.frameworks.jax.private import CompileOptions
from safecast.frameworks.jax.run.roundings import FORMATS, Rounding, coarseness_of, roundings_of
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW

CALLBACK_TARGET = "python_cpu_callback"
_BUILD_OPTIONS = (
    "exec_time_optimization_effort", "memory_fitting_effort", "memory_fitting_level",
    "optimization_level", "use_shardy_partitioner",
)  # fmt: skip
_WITH_SCALAR_BODY = ("reduce", "reduce_window", "scatter", "select_and_scatter", "sort")
_DONATION = ("tf.aliasing_output", "jax.buffer_donor")


def main_of(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"].operation


def bytecode_of(module: ir.Module) -> bytes:
    file = io.BytesIO()
    module.operation.write_bytecode(file)
    return file.getvalue()


class Lowered:
    def __init__(self, module: ir.Module, options: CompileOptions, device: str) -> None:
        with module.context, ir.Location.unknown():
            self.module = clone(module)  # constants are shared, not copied
        self.options, self.device = options, device
        self.name = ir.StringAttr(module.operation.attributes["sym_name"]).value
        self.ops = all_ops(self.module)

    def fingerprint(self) -> str:
        """Of all but its lines, which an edit elsewhere in the file would move."""
        digest = hashlib.sha256()
        with self.module.context, ir.Location.unknown():
            bare = clone(self.module)
            passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(bare.operation)
        bare.operation.write_bytecode(types.SimpleNamespace(write=digest.update))
        build, overrides = self.options.executable_build_options, self.options.env_option_overrides
        settings = []
        for name in _BUILD_OPTIONS:
            with contextlib.suppress(AttributeError, TypeError):  # some releases cannot read one
                settings.append((name, getattr(build, name)))
        level = build.debug_options.xla_backend_optimization_level
        return f"{digest.hexdigest()} {level} {settings} {sorted(overrides)}"

    def work_out_from(self, bytecode: bytes) -> None:
        """What each check needs, in a context of its own: another thread may be using ours."""
        with mlir.make_ir_context():
            twin = Lowered(ir.Module.parse(bytecode), self.options, self.device)
            for name in ("donated", "elements", "names", "roundings", "sizes"):
                setattr(self, name, getattr(twin, name))

    @property
    def line(self) -> str | None:
        """That of its last op, which is in the function that the user compiled."""
        body = main_of(self.module).regions[0].blocks[0].operations
        return source_line(body[len(body) - 2]) if len(body) > 1 else None

    @functools.cached_property
    def donated(self) -> list[bool]:
        """For each tensor parameter."""
        main = main_of(self.module)
        arguments = list(main.regions[0].blocks[0].arguments)
        notes = (
            list(map(str, ir.ArrayAttr(given))) if (given := attribute(main, "arg_attrs")) else []
        )
        return [
            position < len(notes) and any(word in notes[position] for word in _DONATION)
            for position, argument in enumerate(arguments)
            if type_of(argument).dtype
        ]

    @functools.cached_property
    def _types(self) -> dict[Any, Any]:
        by_type = {value.type: value for op in self.ops for value in op.results}
        return {key: type_of(value) for key, value in by_type.items()}

    @functools.cached_property
    def elements(self) -> int:
        """Of all that its ops take and give, with each loop's body once."""
        values = (value for op in self.ops for value in (*op.results, *op.operands))
        return sum((self._types.get(value.type) or type_of(value)).size for value in values)

    @functools.cached_property
    def is_degenerate(self) -> bool:
        """True if it has an empty tensor, a window or scatter on a scalar, or control flow in a
        scalar body."""
        if any(x.dtype and not x.size for x in self._types.values()):
            return True
        return any(
            (name_of(op) != "reduce" and not type_of(op.operands[0]).shape)
            or any(name_of(inner) in CONTROL_FLOW for inner in all_ops(op))
            for op in self.ops
            if name_of(op) in _WITH_SCALAR_BODY
        )

    @functools.cached_property
    def coarsest_float(self) -> str:
        """The format whose rounding any of its values may show."""
        return FORMATS[max([1, *(coarseness_of(x.dtype) for x in self._types.values())])]

    @functools.cached_property
    def roundings(self) -> list[Rounding]:
        return roundings_of(self.module, self.device)

    @functools.cached_property
    def sizes(self) -> tuple[int, int, int]:
        """The bytes of its inputs, of those that it donates, and of its results."""

        def sizes(values: Any) -> list[int]:
            return [x.size * bits(x.dtype) // 8 for x in map(type_of, values) if x.dtype]

        body = main_of(self.module).regions[0]
        inputs, results = sizes(body.blocks[0].arguments), sizes(body_ops(body)[-1].operands)
        return sum(inputs), sum(itertools.compress(inputs, self.donated)), sum(results)

    @functools.cached_property
    def names(self) -> set[str]:
        return {name.partition(".")[2] for name in {op.name for op in self.ops}}

    @functools.cached_property
    def custom_calls(self) -> list[tuple[str, Any]]:
        calls = (op for op in self.ops if name_of(op) == "custom_call")
        return [(ir.StringAttr(op.attributes["call_target_name"]).value, op) for op in calls]

    @property
    def has_foreign_effects(self) -> bool:
        """True if it acts on the world by other means than Python callbacks."""
        return not self.names.isdisjoint(("infeed", "outfeed", "recv", "send")) or any(
            has_side_effect(op) and not target.endswith(CALLBACK_TARGET)
            for target, op in self.custom_calls
        )


def has_side_effect(call: Any) -> bool:
    return str(attribute(call, "has_side_effect")) == "true"
