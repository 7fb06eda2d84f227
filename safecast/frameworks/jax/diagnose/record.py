"""Shows the recorder each program that JAX compiles for the CPU, and each of its calls."""

from __future__ import annotations

import io
import threading
import weakref
from typing import Any

import jax
import numpy as np

from safecast.diagnose.recorder import Entry, Recorder
from safecast.diagnose.recording import COMPILING
from safecast.frameworks.jax import private
from safecast.frameworks.jax.facts import xla_flags


class Tap:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._entries: weakref.WeakKeyDictionary[Any, Entry] = weakref.WeakKeyDictionary()
        self._not_yet_called: dict[Any, Entry] = {}
        self._first_calls = threading.Lock()

    def attach(self) -> None:
        private.CompileHook().set(self._compile)
        private.intercept_calls(self._call)

    def _compile(self, compile_module: private.Compile, module: Any, options: Any) -> Any:
        bytecode = io.BytesIO()
        module.operation.write_bytecode(bytecode)
        name = str(module.operation.attributes["sym_name"]).strip('"')
        setup = {"options": dict(options.env_option_overrides), "flags": " ".join(xla_flags())}
        entry = self._recorder.program(name, bytecode.getvalue(), setup)
        with self._recorder.busy(entry, COMPILING):
            executable = compile_module(module, options)
        self._not_yet_called[executable] = entry
        return executable

    def _call(self, call: private.Invocation) -> list[Any]:
        recorder = self._recorder
        entry = self._entries.get(call.runner) or self._first_call(call)
        number = next(entry.calls)
        is_saved = recorder.is_sampled(number) and recorder.save(
            entry, number, "inputs", call.inputs(), _on_host
        )
        with recorder.busy(entry, number):
            results = call.run()
            try:
                for result in results:  # else a crash would come after the journal has moved on
                    result.block_until_ready()
            except Exception as error:  # the program meets it again when it uses the result
                recorder.note_error(entry, number, error)
                return results
        if is_saved and (arrays := call.arrays(results)) is not None:
            recorder.save(entry, number, "outputs", arrays, _on_host)
        return results

    def _first_call(self, call: private.Invocation) -> Entry:
        with self._first_calls:
            if call.runner not in self._entries:
                if (entry := self._not_yet_called.pop(call.executable, None)) is None:
                    entry = Entry()
                    self._recorder.skip(entry, COMPILING, "not compiled here for the CPU")
                self._entries[call.runner] = entry
            return self._entries[call.runner]


def _on_host(array: Any) -> Any:
    with jax.transfer_guard("allow"):
        return np.asarray(array)
