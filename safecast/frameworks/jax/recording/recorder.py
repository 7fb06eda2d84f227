"""Writes down each program that JAX compiles for the CPU, and each of its calls."""

from __future__ import annotations

import contextlib
import functools
import weakref
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir

from safecast.adapter import Adapter
from safecast.frameworks.jax import private, tap
from safecast.frameworks.jax.facts import xla_flags
from safecast.frameworks.jax.private import CompileOptions
from safecast.frameworks.jax.recording import forms
from safecast.frameworks.jax.run import reader
from safecast.frameworks.jax.run.executors import on_host
from safecast.frameworks.jax.run.literals import Array, is_splat
from safecast.frameworks.jax.run.lowered import bytecode_of
from safecast.frameworks.jax.run.roundings import roundings_of
from safecast.record.format import OUTSIDE, Program
from safecast.record.writer import Described, Stream, Writer, short_place

_EXPLAINS = {
    "jax_threefry_partitionable": "draws",
    "jax_default_prng_impl": "draws",
    "jax_random_seed_offset": "draws",
    "jax_high_dynamic_range_gumbel": "draws",
    "jax_default_matmul_precision": "precision",
    "jax_enable_x64": "anything",
    "jax_disable_jit": "anything",
    "fast math": "anything",
}
_LEAST_DATA = 16
"""A constant of so many elements counts as an input, since some releases pass it as one."""
_known: dict[int, tuple[Stream, Described, int]] = {}
"""By the id of a live array, which never changes."""


def attach(adapter: Adapter, writer: Writer) -> None:
    tap.attach(functools.partial(RecordedProgram, adapter, writer), writer.skip)


class RecordedProgram:
    def __init__(
        self,
        adapter: Adapter,
        writer: Writer,
        request: private.CompileRequest,
        module: ir.Module,
        options: CompileOptions,
    ) -> None:
        self._adapter, self._writer, stream = adapter, writer, writer.stream
        self._name = name = ir.StringAttr(module.operation.attributes["sym_name"]).value
        self._block, self._constants, self._described = None, list[Array](), list[Described]()
        stream.note_settings(adapter, _settings(), _EXPLAINS)
        with contextlib.suppress(Exception):  # its calls are recorded all the same
            block, self._roundings = reader.read(bytecode_of(module), None), roundings_of(module)
            data = {
                op: op.literal
                for op in block.ops
                if op.literal is not None and _is_data(op.literal)
            }
            params = (*block.params, *(op.results[0] for op in data))
            self._block = replace(
                block, params=params, ops=tuple(op for op in block.ops if op not in data)
            )
            self._constants = list(data.values())
        with stream.within("jax", f"the compile of {name}"):
            self.executable = request(module, options)

    def for_fast_path(self) -> None:
        return None

    def call(self, call: private.Invocation) -> list[jax.Array]:
        writer, stream, inputs = self._writer, self._writer.stream, None
        with writer.or_skipped(self._name), jax.transfer_guard("allow"):
            if call.has_refs:
                raise NotImplementedError("it changes mutable arrays")
            stream.note_settings(self._adapter, _settings(), _EXPLAINS)
            pairs = zip(call.given(), call.inputs(), strict=True)
            inputs = [_input(stream, *pair) for pair in pairs] + self._constant_inputs(stream)
        with stream.within("jax", self._name):
            results = call.run()
            with contextlib.suppress(Exception):  # the program meets it when it uses a result
                jax.block_until_ready(results)
        with writer.or_skipped(self._name), jax.transfer_guard("allow"):
            if inputs is not None:
                arrays = call.arrays(results) or []
                outputs = [""] * len(arrays)
                for n in sorted(range(len(arrays)), key=lambda n: arrays[n].size):  # near the cap
                    outputs[n] = _output(stream, arrays[n])
                stream.call(stream.program(self, lambda: self._program(stream)), inputs, outputs)
        return results

    def _constant_inputs(self, stream: Stream) -> list[str]:
        self._described = self._described or [_describe(stream, x) for x in self._constants]
        for described, array in zip(self._described, self._constants, strict=True):
            stream.keep(described.digest, functools.partial(_bytes, array))
        return [each.entry(OUTSIDE) for each in self._described]

    def _program(self, stream: Stream) -> Program:
        if self._block is None:
            return Program("jax", self._name, None, True)

        def literal_of(array: Array) -> Any:
            """Its bytes, or the digest of a large one, which is the user's data."""
            if _is_data(array):
                return {"digest": _describe(stream, array).digest}
            return _bytes(array.flat[:1] if is_splat(array) else array).tobytes().hex()

        form, lines = forms.written(self._block, literal_of)
        names = {op.name for op in self._block.walk()}
        draws = "rng_bit_generator" in names or {"xor", "shift_right_logical"} <= names
        form = {"block": form, "roundings": self._roundings}
        return Program("jax", self._name, form, True, draws, list(map(short_place, lines)))


def _is_data(literal: Array) -> bool:
    return literal.size >= _LEAST_DATA and not is_splat(literal)


def _settings() -> dict[str, Any]:
    values, flags = jax.config, " ".join(xla_flags())
    found = {name: getattr(values, name) for name in _EXPLAINS if hasattr(values, name)}
    is_fast = "enable_fast_math" in flags and "enable_fast_math=false" not in flags.lower()
    return {**found, "XLA_FLAGS": flags, "fast math": is_fast}


def _bytes(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _describe(stream: Stream, array: Array) -> Described:
    return stream.describe(_bytes(array), _name_of(array.dtype), array.itemsize, array.shape)


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype.name)


def _input(stream: Stream, given: Any, placed: Any) -> str:
    owner, described, origin = _known.get(id(given), (None, None, OUTSIDE))
    if described is None:
        described = _describe(stream, on_host(placed))
        if isinstance(given, jax.Array):
            _remember(given, stream, described, OUTSIDE)
    stream.keep(described.digest, lambda: _bytes(on_host(placed)))
    origin = origin if owner is stream else OUTSIDE
    return described.entry(origin, has_samples=origin == OUTSIDE)


def _output(stream: Stream, array: Any) -> str:
    described = _describe(stream, on_host(array))
    _remember(array, stream, described, stream.number)
    return described.entry(stream.number)


def _remember(array: Any, stream: Stream, described: Described, origin: int) -> None:
    if id(array) not in _known:
        weakref.finalize(array, _known.pop, id(array), None).atexit = False
    _known[id(array)] = stream, described, origin
