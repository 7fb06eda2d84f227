"""Shows the recorder each program that JAX compiles, and each of its calls."""

from __future__ import annotations

import functools

import jax
import numpy as np
from jaxlib.mlir import ir

from safecast.diagnose.recorder import Recorder
from safecast.diagnose.recording import COMPILING
from safecast.frameworks.jax import private, tap
from safecast.frameworks.jax.facts import xla_flags
from safecast.frameworks.jax.private import CompileOptions
from safecast.frameworks.jax.run.literals import Array
from safecast.frameworks.jax.run.lowered import bytecode_of


def attach(recorder: Recorder) -> None:
    tap.attach(
        functools.partial(RecordedExecutable, recorder), recorder.skip_program, recorder.devices
    )


class RecordedExecutable:
    def __init__(
        self,
        recorder: Recorder,
        request: private.CompileRequest,
        module: ir.Module,
        options: CompileOptions,
    ) -> None:
        name = str(module.operation.attributes["sym_name"]).strip('"')
        setup = {
            "options": dict(options.env_option_overrides),
            "flags": " ".join(xla_flags()),
            "device": request.device,
        }
        self._recorder, self._handle = recorder, recorder.program(name, bytecode_of(module), setup)
        with recorder.busy(self._handle, COMPILING):
            self.executable = request(module, options)

    def for_fast_path(self) -> None:
        return None

    def call(self, call: private.Invocation) -> list[jax.Array]:
        recorder, handle, number = self._recorder, self._handle, next(self._handle.calls)
        is_saved = recorder.is_sampled(number) and recorder.save(
            handle, number, "inputs", call.inputs(), _on_host
        )
        with recorder.busy(handle, number):
            results = call.run()
            try:
                for result in results:  # else a crash would come after the recording has moved on
                    result.block_until_ready()
            except Exception as error:  # the program meets it again when it uses the result
                recorder.note_error(handle, number, error)
                return results
        if is_saved and (arrays := call.arrays(results)) is not None:
            recorder.save(handle, number, "outputs", arrays, _on_host)
        return results


def _on_host(array: jax.Array) -> Array:
    with jax.transfer_guard("allow"):
        return np.asarray(array)
