"""Runs in the user's process, and writes each program and a sample of its calls to the journal."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import wrapt

from safecast._source import calling_line
from safecast.diagnose import jax_private
from safecast.diagnose.journal import CALLS_VARIABLE, COMPILING, FOLDER_VARIABLE, Compiled, Journal

SAMPLED_CALLS = frozenset({1, 8, 64, 512})
MAX_CALL_BYTES = 512 * 2**20
MAX_TOTAL_BYTES = 2 * 2**30


@dataclass(frozen=True)
class _Program:
    number: int
    process: int
    calls: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @property
    def key(self) -> str:
        return f"{self.process}-{self.number}"


def start_with_jax() -> None:
    if FOLDER_VARIABLE in os.environ:
        wrapt.register_post_import_hook(lambda _: _Recorder().attach(), "jax")


class _Recorder:
    def __init__(self) -> None:
        self._journal = Journal(Path(os.environ[FOLDER_VARIABLE]))
        self._sampled = SAMPLED_CALLS | set(map(int, os.environ.get(CALLS_VARIABLE, "").split()))
        self._programs: weakref.WeakKeyDictionary[Any, _Program] = weakref.WeakKeyDictionary()
        self._not_yet_called: dict[Any, _Program] = {}
        self._first_calls = threading.Lock()
        self._numbers = itertools.count(1)
        self._written = 0

    def attach(self) -> None:
        from safecast.frameworks.jax.private import CompileHook

        try:
            CompileHook().set(self._compile)
            jax_private.intercept_calls(self._call)
        except Exception as error:
            self._skip(
                self._new_program(), 0, f"everything, as this jax cannot be recorded: {error}"
            )

    def _new_program(self) -> _Program:
        return _Program(next(self._numbers), os.getpid())

    def _compile(self, compile_module: Any, module: Any, options: Any) -> Any:
        program, bytecode = self._new_program(), io.BytesIO()
        module.operation.write_bytecode(bytecode)
        if self._has_room(program, COMPILING, bytecode.tell()):
            compiled = Compiled(
                str(module.operation.attributes["sym_name"]).strip('"'),
                calling_line(),
                bytecode.getvalue(),
                dict(options.env_option_overrides),
                os.environ.get("XLA_FLAGS", ""),
            )
            self._journal.write(program.key, COMPILING, "program", [compiled])
        with self._busy(program, COMPILING):
            executable = compile_module(module, options)
        self._not_yet_called[executable] = program
        return executable

    def _call(self, call: jax_private.Call) -> list[Any]:
        program = self._programs.get(call.runner) or self._first_call(call)
        number = next(program.calls)
        is_sampled = number in self._sampled and self._save(
            program, number, "inputs", call.inputs()
        )
        with self._busy(program, number):
            results = call.run()
            try:
                for result in results:  # else a crash would come after the journal has moved on
                    result.block_until_ready()
            except Exception as error:  # the program meets it again when it uses the result
                self._note_error(program, number, error)
                return results
        if is_sampled and (arrays := call.arrays(results)) is not None:
            self._save(program, number, "outputs", arrays)
        return results

    def _first_call(self, call: jax_private.Call) -> _Program:
        with self._first_calls:
            if call.runner not in self._programs:
                if (program := self._not_yet_called.pop(call.executable, None)) is None:
                    program = self._new_program()
                    self._skip(program, 0, "not compiled here for the CPU")
                self._programs[call.runner] = program
            return self._programs[call.runner]

    @contextlib.contextmanager
    def _busy(self, program: _Program, call: int) -> Iterator[None]:
        self._journal.set_status(program.number, call)
        try:
            yield
        except Exception as error:
            self._note_error(program, call, error)
            raise
        finally:
            self._journal.set_status(0)

    def _note_error(self, program: _Program, call: int, error: Exception) -> None:
        if call == COMPILING or call in self._sampled or not self._journal.entries("error"):
            self._journal.write(program.key, call, "error", [type(error).__name__, str(error)])

    def _save(self, program: _Program, call: int, kind: str, arrays: list[Any]) -> bool:
        import jax
        import numpy as np

        try:
            if not self._has_room(program, call, sum(array.nbytes for array in arrays)):
                return False
            with jax.transfer_guard("allow"):
                self._journal.write(program.key, call, kind, map(np.asarray, arrays))
        except Exception as error:  # the user's program must go on as it would have
            self._skip(program, call, f"{kind} not recorded ({type(error).__name__})")
            return False
        return True

    def _has_room(self, program: _Program, call: int, size: int) -> bool:
        if size > MAX_CALL_BYTES:
            self._skip(program, call, f"too large: over {MAX_CALL_BYTES >> 20} MiB")
        elif self._written + size > MAX_TOTAL_BYTES:
            self._skip(program, call, f"not recorded: the {MAX_TOTAL_BYTES >> 30} GiB were used up")
        else:
            self._written += size
            return True
        return False

    def _skip(self, program: _Program, call: int, reason: str) -> None:
        with contextlib.suppress(OSError):
            self._journal.write(program.key, call, "skipped", [reason])
