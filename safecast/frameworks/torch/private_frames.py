"""All contact with Dynamo's tracing of a frame: what it has seen, and the bytecode it has made."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

CONVERT = "torch._dynamo.convert_frame:register_bytecode_hook"
CALL_BACKEND = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
REPLAY_EFFECTS = "torch._dynamo.side_effects:SideEffects.codegen_update_mutated"
FOLD_CALL = "torch._dynamo.variables.functions:invoke_and_store_as_constant"
GRAPH_PREFIX = "__compiled_fn"
_HIDDEN_CALLS = ("ignore_logger_methods", "ignore_logging_functions")


@dataclass
class Trace:
    """Of one frame."""

    original: Any = None
    transformed: Any = None
    """These two are code objects."""
    graphs: list[Any] = field(default_factory=list)
    codes: Sequence[CodeType] = ()
    """Of all the functions that were traced."""
    changed: list[tuple[str, str]] = field(default_factory=list)
    """What it changes of Python's state: an expression, and "object", "global" or "cell"."""
    obstacle: str = ""
    """Why the function may have further effects."""
    is_for_torch: bool = False
    """It is exported or saved, and not simply run."""

    def note_effects(self, effects: Any, output: Any) -> None:
        config, reason = torch._dynamo.config, output.compile_subgraph_reason
        self.codes = list(getattr(output.tracing_context, "traced_code", ()))
        self.is_for_torch = bool(output.export or getattr(output, "package", None))
        self.changed = list(_changed(effects))
        if reason.graph_break:
            self.obstacle = "it has a graph break"
        elif effects.tensor_hooks or output.backward_state:
            self.obstacle = "it has backward hooks"
        elif output.root_tx.debug_locals or any(getattr(config, x, ()) for x in _HIDDEN_CALLS):
            self.obstacle = "it may print or log"
        elif not (self.codes and getattr(config, "replay_side_effects", True)):
            self.obstacle = "Dynamo does not tell its effects"


def _changed(effects: Any) -> Iterator[tuple[str, str]]:
    kinds = {"NewGlobalVariable": "global", "CellVariable": "cell"}
    for variable in effects._get_modified_vars():
        if not type(variable.mutation_type).__name__.endswith("New"):
            name = "None"
            with contextlib.suppress(AttributeError, NotImplementedError):
                name = name() if callable(name := variable.source.name) else name
            yield (
                name if isinstance(name, str) else "None",
                kinds.get(type(variable).__name__, "object"),
            )


def can_tap_frames() -> bool:
    """Before 2.8, Dynamo does not list the functions that it has traced."""
    return hasattr(torch._guards.TracingContext, "get_traced_code")


def add_bytecode_hook(hook: Callable[[CodeType, CodeType], CodeType | None]) -> Callable[[], None]:
    frames = sys.modules["torch._dynamo.convert_frame"]  # its package may be half imported
    remove: Callable[[], None] = frames.register_bytecode_hook(hook).remove
    return remove


def resolve(source: str, local: Mapping[str, Any], globals_: Mapping[str, Any]) -> Any:
    """The value of one of Dynamo's own expressions, as its guards read it."""
    helpers = importlib.import_module("torch._dynamo.guards")._get_closure_vars()
    return eval(source, {**helpers, "L": local, "G": globals_})


def with_detour(
    code: CodeType, owner: object, test: Callable[..., bool], detour: Callable[..., Any]
) -> CodeType:
    """The code, but beginning with this, whose first test runs no Python:

    if next(owner.skips, True) and test(*cells): return detour(*cells)
    """
    tools = importlib.import_module("torch._dynamo.bytecode_transformation")
    make = tools.create_instruction
    jump = "POP_JUMP_FORWARD_IF_FALSE" if sys.version_info[:2] == (3, 11) else "POP_JUMP_IF_FALSE"

    def call(function: Callable[..., Any]) -> list[Any]:
        cells = [make("LOAD_CLOSURE", argval=name) for name in code.co_freevars]
        calling = tools.create_call_function(len(cells), True)
        return [make("LOAD_CONST", argval=function), *cells, *calling]

    def insert(instructions: list[Any], options: Any) -> None:
        start = next((n + 1 for n, x in enumerate(instructions) if x.opname == "RESUME"), 0)
        rest = make("NOP")
        added = [make("LOAD_CONST", argval=x) for x in (next, owner)]
        added += [make("LOAD_ATTR", argval="skips"), make("LOAD_CONST", argval=True)]
        added += [*tools.create_call_function(2, True), make(jump, target=rest)]
        added += [*call(test), make(jump, target=rest), *call(detour), make("RETURN_VALUE"), rest]
        instructions[start:start] = added

    changed = tools.transform_code_object(code, insert)
    result: CodeType = changed[0] if isinstance(changed, tuple) else changed
    return result


@contextlib.contextmanager
def nothing_compiles() -> Iterator[None]:
    """In this thread, a compiled function within runs as it was written."""
    frames, thread = torch._dynamo.eval_frame, threading.get_ident()
    with torch._dynamo.convert_frame.compile_lock:
        usual = frames._callback_from_stance
        frames._callback_from_stance = lambda x: (
            None if threading.get_ident() == thread else usual(x)
        )
        try:
            yield
        finally:
            frames._callback_from_stance = usual


def is_compiling_by_thread() -> bool:
    return not hasattr(torch.compiler, "_is_compiling_flag")


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """`torch.compiler.is_compiling()` is true within."""
    if is_compiling_by_thread():
        with torch.compiler._compile_session_context():
            yield
        return
    earlier, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = earlier


def keeping_version(tensor: Any) -> Any:
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks)


def compile_threads() -> set[threading.Thread]:
    """Inductor's pool for building C++, which stays for the life of the process."""
    module = sys.modules.get("torch._inductor.async_compile")
    is_started = module and module.AsyncCompile.pool.cache_info().currsize
    return set(module.AsyncCompile.pool()._threads) if module and is_started else set()
