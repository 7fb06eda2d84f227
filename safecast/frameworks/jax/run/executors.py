"""Runs a program again, in another variant, on the inputs of one call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxlib.mlir import ir

from safecast import _clock
from safecast._errors import error_summary
from safecast.frameworks.jax import private
from safecast.frameworks.jax.private import Executable
from safecast.frameworks.jax.run import module_edits, variants
from safecast.frameworks.jax.run.callbacks import CallbackReplay
from safecast.frameworks.jax.run.lowered import Lowered, bytecode_of
from safecast.frameworks.jax.run.switches import SIMPLIFIER
from safecast.frameworks.jax.run.variants import INTERPRETED, USUAL, WIDE_LAPACK, Variant
from safecast.self_check.budget import BUDGET
from safecast.self_check.check import SelfCheck, Uncheckable
from safecast.self_check.limits import Limits, Usage, memory_of

if TYPE_CHECKING:
    from safecast.frameworks.jax.run.comparison import Arrays
    from safecast.frameworks.jax.run.lapack_check import LapackCheck, LapackRun
    from safecast.frameworks.jax.run.numpy_runner import NumpyRunner

_SPARE_BYTES = 2**26
_FEW_OPS, _FEW_ELEMENTS = 150, 2**18
_UNOPTIMISED = 30
"""How many times as long a loop may take without LLVM's optimiser."""


def on_host(array: Any) -> Any:
    """A view where it can be. `np.asarray` would leave a copy of a sharded array behind in it."""
    shards = array.addressable_shards
    if len(shards) == 1 or array.is_fully_replicated:
        return np.asarray(shards[0].data)
    whole = np.empty(array.shape, array.dtype)
    for shard in shards:
        whole[shard.index] = shard.data
    return whole


def _numpy_runner(lowered: Lowered, bytecode: bytes) -> NumpyRunner:
    from safecast.frameworks.jax.run.numpy_runner import NumpyRunner

    return NumpyRunner(lowered, bytecode)


def _usage(device: Any) -> Usage:
    if not (counts := device.memory_stats()):
        raise Uncheckable("its device does not tell how much memory is free")
    in_use = counts["bytes_in_use"]
    return Usage(in_use, counts["peak_bytes_in_use"], counts["bytes_limit"] - in_use)


class Snapshot:
    """The inputs of a call that is about to happen, safe from its donations."""

    def __init__(self, call: private.Invocation, arrays: list[Any], lowered: Lowered) -> None:
        self.call, self._arrays, self._donated = call, arrays, lowered.donated
        pairs = zip(arrays, self._donated, strict=True)
        self.inputs = [on_host(x).copy() if is_donated else on_host(x) for x, is_donated in pairs]

    def on_devices(self, inputs: Arrays) -> list[Any]:
        rows = zip(inputs, self.inputs, self._arrays, self._donated, strict=True)
        return [
            array if x is own and not is_donated else private.placed(x, array.sharding)
            for x, own, array, is_donated in rows
        ]

    def outputs(self, results: list[Any]) -> list[Any]:
        return list(map(on_host, self.call.arrays(results) or ()))


@dataclass(frozen=True, eq=False)
class Executor:
    variant: Variant
    executable: Executable = None
    numpy_runner: NumpyRunner | None = None

    @property
    def is_native(self) -> bool:
        """True if JAX can call the executable in the place of the usual one."""
        return self.executable is not None and not self.variant.is_alone

    def call(self, call: private.Invocation) -> list[Any]:
        """As the user's own call, with its donations and effects."""
        if self.is_native:
            return call.run(self.executable)
        with jax.transfer_guard("allow"):
            return call.results_from(self._run_on_host(list(map(on_host, call.inputs()))))

    def repeat(self, snapshot: Snapshot, inputs: Arrays | None = None) -> list[Any]:
        inputs = snapshot.inputs if inputs is None else inputs
        if self.is_native:
            results = snapshot.call.run_on(self.executable, snapshot.on_devices(inputs))
        else:
            results = snapshot.call.results_from(self._run_on_host(inputs))
        return list(jax.block_until_ready(results))

    def _run_on_host(self, inputs: Arrays) -> list[Any]:
        if self.numpy_runner:
            return self.numpy_runner.run(inputs)
        return private.run_alone(self.executable, inputs)


class Executors:
    """Builds each way to run one program when it is first needed."""

    def __init__(
        self, request: private.CompileRequest, lowered: Lowered, self_check: SelfCheck
    ) -> None:
        self._self_check = self_check
        self.lowered, self.callbacks = lowered, CallbackReplay(request.callbacks, lowered)
        is_replayed = request.callbacks and self.callbacks.can_replay
        self.request = request.with_callbacks(self.callbacks.wrapped()) if is_replayed else request
        self._built: dict[Variant, Executor] = {}
        self._lapack_checks: dict[Variant, LapackCheck] = {}
        self.sandbox_seconds = 0.0
        """Spent there without a conviction."""
        self.setup_seconds = 0.0
        """Spent on compiling references, and not yet accounted for."""
        self.compile_seconds = 0.0
        """Of the usual compile."""
        self.is_numpy_slow, self._is_brief = False, True

    @property
    def is_thorough(self) -> bool:
        return self._self_check.is_thorough

    @functools.cached_property
    def cures(self) -> list[Variant]:
        return variants.cures(self.request, self.lowered)

    @functools.cached_property
    def why_unchecked(self) -> str:
        """Why the program cannot be run twice, or ""."""
        if len({device.process_index for device in self.request.devices}) > 1:
            return "it spans processes, which must not go different ways"
        if self.lowered.has_foreign_effects or not self.callbacks.can_replay:
            return "it has effects that cannot be held back"
        return "it draws from XLA's own random state" if "rng" in self.lowered.names else ""

    def usual(self, module: ir.Module) -> Executor:
        start = _clock.now()
        with self._reading_meanwhile():
            self._built[USUAL] = Executor(USUAL, self.request(module, self.lowered.options))
        self.compile_seconds = _clock.now() - start
        return self._built[USUAL]

    @contextlib.contextmanager
    def _reading_meanwhile(self) -> Iterator[None]:
        """XLA lets go of the GIL, and leaves a core idle for most of a compile."""

        def read(bytecode: bytes) -> None:
            starting.wait()  # else it would hold up the rules
            with contextlib.suppress(Exception):  # the check meets it again
                self.numpy_runner = _numpy_runner(self.lowered, bytecode)
                self.lowered.work_out_from(bytecode)
                importlib.import_module(f"{__package__}.call_judge")

        with contextlib.ExitStack() as stack:
            starting = threading.Event()
            stack.callback(private.XLA_STARTS.reset, private.XLA_STARTS.set(starting))
            if len(self.lowered.ops) > _FEW_OPS and not BUDGET.is_paused:
                with contextlib.suppress(Exception):
                    reader = threading.Thread(
                        None, read, "safecast", [bytecode_of(self.lowered.module)]
                    )
                    reader.start()
                    stack.callback(reader.join)
                    stack.callback(starting.set)
            yield

    def get(self, variant: Variant) -> Executor:
        if variant not in self._built:
            lowered = self.lowered
            is_plain = variant is INTERPRETED or set(SIMPLIFIER) <= set(variant.passes_off)
            edits = [module_edits.select_by_masks] if is_plain and self.has_masks else []
            if variant is INTERPRETED:
                module = module_edits.edited(lowered.module, *edits)
                runner = _numpy_runner(lowered, bytecode_of(module)) if edits else self.numpy_runner
                self._built[variant] = Executor(variant, numpy_runner=runner)
            else:
                executable = variant.compile(self.request, lowered, *edits)
                self._built[variant] = Executor(variant, executable)
        return self._built[variant]

    @functools.cached_property
    def has_masks(self) -> bool:
        lowered = self.lowered
        return "multiply" in lowered.names and bool(module_edits.masked_products(lowered.module))

    @functools.cached_property
    def numpy_runner(self) -> NumpyRunner:
        start, runner = (
            _clock.now(),
            _numpy_runner(self.lowered, bytecode_of(self.lowered.module)),
        )
        self.setup_seconds += _clock.now() - start
        return runner

    @functools.cached_property
    def calls_lapack(self) -> bool:
        return any(target.startswith("lapack_") for target, _ in self.lowered.custom_calls)

    def run_lapack(self, variant: Variant, inputs: Arrays, seconds: float) -> LapackRun:
        """Counts the routines that are right, and names those that it cannot check."""
        from safecast.frameworks.jax.run.lapack_check import LapackCheck

        key, start = WIDE_LAPACK if variant.widens_lapack else USUAL, _clock.now()
        if key not in self._lapack_checks:
            self._lapack_checks[key] = LapackCheck(self.request, self.lowered, key)
            self.setup_seconds += _clock.now() - start
        run = self._lapack_checks[key].run(inputs, seconds, Limits(self.is_thorough))
        for routine, verdict in run.verdicts.items():
            if not verdict.is_wrong:
                self._self_check.count_kernel(f"LAPACK's {routine}", verdict)
        return run

    @property
    def can_interpret(self) -> bool:
        return not self.request.callbacks and self.numpy_runner.knows_every_op

    @functools.cached_property
    def is_small(self) -> bool:
        """The judge then costs less than a second compile, and sees what all compiles share."""
        return len(self.lowered.ops) <= _FEW_OPS and self.lowered.elements <= _FEW_ELEMENTS

    @functools.cached_property
    def references(self) -> list[Variant]:
        return variants.references(self.request, self.lowered, self.is_thorough, self._is_brief)

    def note_call(self, seconds: float) -> None:
        """A loop may be short while a program warms up, and too long for its reference later."""
        is_long = "while" in self.lowered.names and seconds * _UNOPTIMISED > self.compile_seconds
        if is_long and self._is_brief:
            self._is_brief = False
            for name in ("references", "reference", "lenient"):
                vars(self).pop(name, None)

    def need_room_for_check(self) -> None:
        """Donated inputs are saved, and then given to the reference, whose results replace them.
        Runs on a GPU are compared on the host, which holds a copy of all."""
        inputs, donated, results = self.lowered.sizes
        if self.lowered.device == "cpu":
            return self._limits.need_bytes(donated + max(donated, results))
        self._limits.need_bytes(max(donated, results))
        return Limits(self.is_thorough).need_bytes(inputs + donated + 2 * results)

    @property
    def _limits(self) -> Limits:
        """Where the program runs."""
        if self.lowered.device == "cpu":
            return Limits(self.is_thorough)
        device = self.request.devices[0]
        return Limits(self.is_thorough, memory_of(device, functools.partial(_usage, device)))

    @functools.cached_property
    def reference(self) -> Executor:
        """The most independent variant that compiles, and takes little more memory."""
        room = _SPARE_BYTES
        if usual := next((r.executable for r in self._built.values() if r.executable), None):
            own = usual.get_compiled_memory_stats()
            taken = own.temp_size_in_bytes + own.argument_size_in_bytes + own.output_size_in_bytes
            # Without its libraries, XLA makes float32 copies of narrower weights.
            taken *= 2 if self.lowered.coarsest_float in ("bfloat16", "float16") else 1
            room += own.temp_size_in_bytes + taken * len(self.request.devices)
        room = min(room, int(self._limits.spare_bytes) - self.lowered.sizes[2])
        problem: Exception = MemoryError("a plain run would take too much memory")
        for variant in self.references:
            try:
                executor = self.for_comparing(variant)
            except Exception as error:
                problem = error
                continue
            if executor.executable.get_compiled_memory_stats().temp_size_in_bytes <= room:
                return executor
        raise Uncheckable(f"it has no plain run ({error_summary(problem)})")

    @functools.cached_property
    def lenient(self) -> Executor:
        """The reference, in which a false mask gives 0 whatever it multiplies."""
        if not self.has_masks:
            return self.reference
        return self.for_comparing(self.reference.variant, module_edits.select_by_masks)

    def for_comparing(self, variant: Variant, *edits: module_edits.Edit) -> Executor:
        start = _clock.now()
        try:
            edits = (module_edits.bound_loops, *edits) if "while" in self.lowered.names else edits
            return Executor(variant, variant.compile(self.request, self.lowered, *edits))
        finally:
            self.setup_seconds += _clock.now() - start
