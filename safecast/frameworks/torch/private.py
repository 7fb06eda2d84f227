"""Contact with torch's private API, but for `private_frames`.

Importing this loads neither Dynamo nor Inductor."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import itertools
import operator
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
import wrapt

from safecast.frameworks.torch import devices

Function = Callable[..., Any]
Operator: TypeAlias = Any
"""One overload of an op, such as `torch.ops.aten.add.Tensor`."""

# The functions that the guard wraps, as "module:name".
COMPILE = "torch._inductor.compile_fx:compile_fx"
JOINT_PASSES = "torch._inductor.compile_fx:_recursive_joint_graph_passes"
POST_GRAD_PASSES = "torch._inductor.compile_fx:_recursive_post_grad_passes"
CHOOSE_SAVED = "torch._functorch.partitioners:choose_saved_values_set"
GENERATE_CODE = "torch._inductor.compile_fx:fx_codegen_and_compile"
FINISH_CODE = "torch._inductor.output_code:CompiledFxGraph.post_compile"
DECOMPOSE = "torch.fx.experimental.proxy_tensor:maybe_handle_decomp"
SPLIT_LOOP = "torch._inductor.codegen.cpp:CppScheduling.try_loop_split"
TILE_LOOPS = "torch._inductor.codegen.cpp:TilingSelect.select_tiling"
FUSE_LOOPS = "torch._inductor.codegen.cpp:CppScheduling.codegen_outer_loop_node"
SHARE_BUFFER = (
    "torch._inductor.codegen.cpp:OuterLoopFusedSchedulerNode.check_outer_fusion_loop_level_attr"
)
SAVE_CODE = (
    "torch._inductor.codecache:FxGraphCache._save_graph",
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save",
)
PACKAGE_KEY = "torch._dynamo.package:CompilePackage.source_id_from_fn"
LOAD_PACKAGE = "torch._dynamo.package:DiskDynamoCache.load"
LOAD_SAVED = "torch._functorch._aot_autograd.aot_autograd_result:deserialize_bundled_cache_entry"
DIFFERENTIATE = "torch.autograd:grad"
SET_PRECISION = "torch._C:_set_fp32_precision_setter"


def exists(place: str) -> bool:
    module, _, path = place.partition(":")
    found: object = sys.modules[module]
    for name in path.split("."):
        found = getattr(found, name, None)
    return found is not None


def after_import(place: str, step: Callable[[], None]) -> None:
    """Takes the step once the program has imported the module of `place`, and imports nothing."""
    wrapt.register_post_import_hook(lambda _: step(), place.partition(":")[0])


def wrap(place: str, wrapper: Function) -> Callable[[], None]:
    """Makes `place` call `wrapper(original, ...)`, and gives what undoes that."""
    module, _, path = place.partition(":")
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, sys.modules[module])
    original, is_on = getattr(owner, name), True
    stored = inspect.getattr_static(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return (
            wrapper(original, *arguments, **options) if is_on else original(*arguments, **options)
        )

    def undo() -> None:
        nonlocal is_on
        is_on = False
        if getattr(owner, name) is wrapped:  # else another library has wrapped ours
            setattr(owner, name, stored)

    setattr(owner, name, staticmethod(wrapped) if isinstance(stored, staticmethod) else wrapped)
    return undo


def wrap_in_place(place: str, wrapper: Function) -> Callable[[], None]:
    """As `wrap`, for a function that others may have imported by name: its own code is replaced."""
    module, _, name = place.partition(":")
    function = inspect.unwrap(getattr(sys.modules[module], name))
    code, keywords, is_on = function.__code__, function.__kwdefaults__, True
    original = types.FunctionType(code, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = keywords
    vars(original).update(vars(function))

    def call(*arguments: Any, **options: Any) -> Any:
        return (
            wrapper(original, *arguments, **options) if is_on else original(*arguments, **options)
        )

    def forward(*arguments: Any, _safecast: Function, **options: Any) -> Any:
        return _safecast(*arguments, **options)

    def undo() -> None:
        nonlocal is_on
        is_on = False
        if (function.__kwdefaults__ or {}).get("_safecast") is call:  # else it is wrapped again
            function.__code__, function.__kwdefaults__ = code, keywords

    function.__signature__ = inspect.signature(function)
    function.__kwdefaults__ = {**(keywords or {}), "_safecast": call}
    function.__code__ = forward.__code__
    return undo


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def rank() -> int | None:
    distributed = torch.distributed
    is_joined = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_rank()) if is_joined else None


def schema(op: Operator) -> Any:
    return op._schema


def parameter_types(op: Operator) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in op._schema.arguments]


def overloads(name: str) -> list[Any]:
    """Those of an ATen op that the dispatcher knows; TorchScript adds others."""
    packet = getattr(torch.ops.aten, name, None)
    is_op = isinstance(packet, torch._ops.OpOverloadPacket)
    ops = [getattr(packet, overload) for overload in packet.overloads()] if packet and is_op else []
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name())]


def has_kernel(op: Operator, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def has_own_kernel(op: Operator) -> bool:
    """False if autograd sees the op's parts, which a kernel for the CPU would hide from it."""
    return not has_kernel(op, "CompositeImplicitAutograd")


CPU_KEY = "CPU" if hasattr(torch.library, "get_kernel") else "BackendSelect"
"""Before 2.9, a kernel that is replaced cannot be called. This key comes just before it."""


def key_of(device: str) -> str | None:
    """For a kernel that stands in front of the device's. None if this torch can have none."""
    if device == "cpu":
        return CPU_KEY
    return "CUDA" if CPU_KEY == "CPU" and torch.backends.cuda.is_built() else None


def can_run_on(op: Operator, key: str) -> bool:
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key))


def at_cuda_start(callback: Callable[[], None]) -> None:
    """At once, if CUDA has started."""
    if torch.backends.cuda.is_built():
        torch.cuda._lazy_call(callback)


def kernel_behind(op: Operator, key: str) -> Function:
    """What a kernel that is about to be registered for `key` calls to go on: f(keys, ...)."""
    if key == "BackendSelect":
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        redispatch = op._handle.redispatch_boxed
        return lambda keys, *arguments, **options: redispatch(keys & below, *arguments, **options)
    call: Function = torch.library.get_kernel(op, key).call_boxed
    return call


def is_for_dense_cpu(keys: Any) -> bool:
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return bool((keys & below).highestPriorityTypeId() == torch._C.DispatchKey.CPU)


_overridden: list[Operator] = []


def register_kernel(op: Operator, key: str, kernel: Function) -> Callable[[], None]:
    """Not by `torch.library.Library`, which would then refuse a kernel of the program's own."""
    library = torch._C._dispatch_library("IMPL", op.namespace, "", __file__, 0)
    never_compile(kernel)  # else torch.compile would, when code that it skips calls the op
    if _overridden and not torch.is_warn_always_enabled():
        library.impl(op.name(), key, kernel, True)
    else:
        # torch warns once. To catch warnings each time would make Python repeat all others.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _overridden.extend([op] * has_kernel(op, key))
            library.impl(op.name(), key, kernel, True)
    reset: Callable[[], None] = library.reset
    return reset


def _inductor(name: str) -> Any:
    return importlib.import_module(f"torch._inductor.{name}")


def forget_compiled_code() -> None:
    """Makes Dynamo compile each function anew. The caches on disk stay."""
    if frames := sys.modules.get("torch._dynamo.convert_frame"):
        with frames.compile_lock:
            torch._dynamo.reset_code_caches()
            if getattr(torch._dynamo.config, "caching_precompile", False):
                _forget_loaded_code()


def _forget_loaded_code() -> None:
    """Dynamo keeps no list of the functions for which it has loaded code from a package."""
    codes = [each.__code__ for each in gc.get_objects() if type(each) is types.FunctionType]
    for code in codes:
        torch._C._dynamo.eval_frame._reset_precompile_entries(code)
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    # It has left globals with another process's numbers, and a compile may draw one again.
    names = torch._dynamo.bytecode_transformation
    names._unique_id_counter = itertools.count(next(names._unique_id_counter) + 10**6)


def is_restart(error: BaseException) -> bool:
    """Dynamo raises some errors only to trace the function again, or to leave it alone."""
    errors = torch._dynamo.exc
    return isinstance(error, (errors.RestartAnalysis, errors.SkipFrame))


def is_called_by_dynamo() -> bool:
    has_id = torch._guards.CompileContext.current_compile_id() is not None
    return has_id and not is_ahead_of_time()


def compile_attempt() -> object:
    return torch._guards.CompileContext.current_trace_id()


def is_called_as_by_dynamo(module: Any) -> bool:
    """Whether the graph's code will be a Python function of flat inputs, as `aot_compile`'s too."""
    return is_called_by_dynamo() or (hasattr(module, "_backend_id") and not is_ahead_of_time())


def is_ahead_of_time() -> bool:
    return _inductor("virtualized").V.aot_compilation is True  # in 2.6, unset is a true object


def in_place_of(compiled: Function, stand_in: Function) -> Function:
    """With what `aot_compile` asks of compiled code. `functools.wraps` would copy marks by which
    Dynamo unwraps the stand-in again."""
    if hasattr(compiled, "serialize"):
        vars(stand_in)["serialize"] = compiled.serialize
    return stand_in


def cache_tag(tag: str) -> Any:
    """A context in which Inductor's and AOTAutograd's caches have keys of their own."""
    return torch.compiler.config.patch(cache_key_tag=tag)


def decomposes(mode: Any, op: Operator) -> bool:
    """True if tracing under this proxy mode replaces the op by others."""
    table = getattr(mode, "decomposition_table", None)
    if table is None:  # older releases keep it in a global
        table = torch.fx.experimental.proxy_tensor.CURRENT_DECOMPOSITION_TABLE
    return op in (table.get() if isinstance(table, ContextVar) else table)


def autograd_settings(**settings: Any) -> Any:
    return importlib.import_module("torch._functorch.config").patch(settings)


def no_autograd_cache() -> Any:
    return autograd_settings(enable_autograd_cache=False, enable_remote_autograd_cache=False)


@contextlib.contextmanager
def no_donation() -> Iterator[None]:
    """A backward pass compiled within may run twice. With `donated_buffer` off only for the
    compile, torch would take the missing list of donations for a full one."""
    name = "graph_compile" if torch.__version__ >= "2.9.0a0" else "jit_compile_runtime_wrappers"
    module = f"torch._functorch._aot_autograd.{name}"
    importlib.import_module(module)
    with importlib.import_module("torch._dynamo.convert_frame").compile_lock, no_autograd_cache():
        undo = wrap(f"{module}:collect_bw_donated_buffer_idxs", lambda *_: [])
        try:
            yield
        finally:
            undo()


def inductor_settings(settings: Mapping[str, Any]) -> Any:
    return _inductor("config").patch(dict(settings))


def memory_budget(nodes: Iterable[Any] = ()) -> float:
    """The least that may apply to the graph of these nodes: a region can set its own."""
    of_region = getattr(torch.fx.traceback, "_get_memory_budget_annotation", lambda _: None)
    marks = (x for node in nodes for x in (node.meta.get("memory_budget"), of_region(node)))
    own = [mark for mark in marks if isinstance(mark, float)]
    return min([float(torch._functorch.config.activation_memory_budget), *own])


def trace_to_aten(function: Function, examples: Sequence[Any]) -> Any:
    """The graph that Inductor would be given for the function."""
    mode = torch._guards.detect_fake_mode(examples)
    dispatcher = importlib.import_module("torch._dispatch.python").enable_python_dispatcher()
    tracing = importlib.import_module("torch.fx.experimental.proxy_tensor")
    table = _inductor("decomposition").select_decomp_table()
    with mode, dispatcher, torch.no_grad(), devices.casting({}):
        graph = tracing.make_fx(function, table, tracing_mode="real")(*examples).graph
    graph.eliminate_dead_code()
    return graph


def is_erased(node: Any) -> bool:
    return bool(node._erased)


def layers_of(value: Any) -> list[Any]:
    """A tensor, and each that lies within it: in the wrappers of vmap and grad, or a subclass."""
    subclasses, layers = importlib.import_module("torch.utils._python_dispatch"), [value]
    for x in filter(torch.is_tensor, layers):
        if torch._C._functorch.is_functorch_wrapped_tensor(x):
            layers.append(torch._C._functorch.get_unwrapped(x))
        elif subclasses.is_traceable_wrapper_subclass(x):
            layers.append(getattr(x, x.__tensor_flatten__()[0][0]))
    return layers


def usual_memory_format(tensor: Any) -> Any:
    return torch._prims_common.suggest_memory_format(tensor)


def lower_to_kernel(opaque: Any, op: Operator) -> None:
    lowering, ir = _inductor("lowering"), _inductor("ir")
    call = lowering.fallback_handler(op, add_to_fallback_set=False)

    def has_layout(x: Any) -> bool:
        return isinstance(x, ir.TensorBox) and len(x.get_size()) > 1

    def lower(*arguments: Any, **options: Any) -> Any:
        # Of operands in different layouts, a kernel and its meta function may follow different
        # ones, and the generated code asserts the latter's strides.
        tensors = [x for x in arguments if isinstance(x, ir.TensorBox)]
        if torch.Tag.pointwise in op.tags and len(tensors) > 1:
            plain = ir.ExternKernel.require_contiguous
            arguments = tuple(plain(x) if has_layout(x) else x for x in arguments)
        return call(*arguments, **options)

    lowering.lowerings[opaque] = lower


@contextlib.contextmanager
def undecomposed(op: Operator) -> Iterator[None]:
    """Takes away the decompositions that tracing applies even before autograd sees the op."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    taken = {key: op.py_kernels.pop(key) for key in keys if key in op.py_kernels}
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.update(taken)
        op._dispatch_cache.clear()


def retarget(node: Any, op: Operator) -> None:
    """FX finds nodes through a table by target, which assigning one does not update."""
    table = node.graph._find_nodes_lookup_table
    table.remove(node)
    node.target = op
    table.insert(node)


def loop_nodes(node: Any) -> Iterator[Any]:
    """The FX nodes that a scheduler's node computes."""
    for part in node.get_nodes():
        yield from part.node.get_origins()


def loop_divisions(nodes: list[Any]) -> set[tuple[Any, int]]:
    """(length, divisor) for each loop whose counter an index divides, if Inductor may split it."""
    functions = importlib.import_module("torch.utils._sympy.functions")
    indices = [index for node in nodes for index in node._body.indexing_exprs.values()]
    if any(node.is_reduction() for node in nodes):
        return set()
    if any(index.has(functions.ModularIndexing) for index in indices):
        return set()
    if not any(index.has(functions.FloorDiv) for index in indices):
        return set()
    bodies = [node.node.get_default_sizes_body()[1] for node in nodes]
    return {
        (body.var_ranges[division.args[0]], int(division.args[1]))
        for body in bodies
        for index in body.indexing_exprs.values()
        for division in index.find(functions.FloorDiv)
        if division.args[0] in body.iter_vars and division.args[1].is_Integer
    }


def loop_accumulates(node: Any) -> bool:
    """True if it adds to memory, as a scatter does."""
    stores = node._body.root_block.graph.find_nodes(op="call_method", target="store")
    return any("atomic_add" in (*store.args, *store.kwargs.values()) for store in stores)


def loop_finds_index(node: Any) -> bool:
    """True if it holds a reduction such as argmax."""
    reductions = node._body.root_block.graph.find_nodes(op="call_method", target="reduction")
    return any(str(word).startswith("argm") for each in reductions for word in each.args[1:4])


def loop_of(function: Any) -> Any:
    """The scheduler's node for which `function` generates code; None in a template."""
    arguments = getattr(getattr(function, "original_fn", function), "args", ())
    return arguments[0] if arguments and hasattr(arguments[0], "_body") else None


def has_renamed_buffer(fused: Any) -> bool:
    """True if a buffer that only these loops use is known to one of them by another name, which
    is so if it was written in place."""
    parts = fused.get_nodes()
    return any(
        all(user.node in parts for user in buffer.users)
        and not all(_loads(user.node._body, buffer.get_name()) for user in buffer.users)
        for part in parts
        if not part.is_reduction()
        for buffer in part.get_outputs()
    )


def _loads(body: Any, name: str) -> bool:
    try:
        body.get_read_expr(name)
    except KeyError:
        return False
    return True


def generate_apart(scheduling: Any, fused: Any) -> None:
    with inductor_settings({"inplace_buffers": False}):
        for node in fused.get_outer_nodes():
            scheduling.codegen_node(node)


def has_local_buffer() -> bool:
    return bool(getattr(_inductor("virtualized").V.local_buffer_context, "local_buffers", None))


def restore_local_buffers() -> None:
    """For when their loops are generated again without them. From 2.7 on, Inductor does this."""
    state = _inductor("virtualized").V
    if not hasattr(scope := state.local_buffer_context, "removed_buffers"):
        state.graph.removed_buffers.difference_update(scope.global_buffers)


def loop_steps(kernels: list[Any], depth: int) -> list[int]:
    return [int(loop.steps) for kernel in kernels for loop in kernel.loop_nest.loops[:depth]]


def namespace_of(target: Any) -> str | None:
    """Of an op, a packet of overloads or a higher-order op. None for a Python function."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return "higher_order"
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target._qualified_op_name).partition("::")[0]
    if isinstance(target, torch._ops.OpOverload):
        return str(target.namespace)
    return None


DispatchMode: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode


def tree_map(function: Function, tree: Any) -> Any:
    return torch.utils._pytree.tree_map(function, tree)


def base_of(view: Any) -> Any:
    return view._base


def copy_lazy_signs(tensor: Any, like: Any) -> None:
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())


def has_fake(values: Any) -> bool:
    return any(isinstance(value, torch._subclasses.FakeTensor) for value in values)


def is_under_mode_or_transform() -> bool:
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return bool(has_modes or is_in_dual_level() or torch.jit.is_tracing())


def is_traced(tensors: Any) -> bool:
    return any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tensors)


def has_saved_tensor_hooks() -> bool:
    """Before 2.8 that cannot be asked, but hooks cannot be switched off while one is set."""
    autograd = torch._C._autograd
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        return autograd._top_saved_tensors_default_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


_FORWARD_AD = torch.autograd.forward_ad
version_of = operator.attrgetter("_version")


def is_in_dual_level() -> bool:
    return _FORWARD_AD._current_level >= 0  # type: ignore[no-any-return]


def next_autograd_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_edge(tensor: Any) -> tuple[Any, int]:
    """As `next_functions` names it."""
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def compile_graph(module: Any, inputs: Any, **options: Any) -> Function:
    with importlib.import_module("torch._dynamo.convert_frame").compile_lock:
        compiled: Function = _inductor("compile_fx").compile_fx(module, inputs, **options)
    return compiled


def compile_aten_graph(*arguments: Any, **options: Any) -> Any:
    return _inductor("compile_fx").compile_fx_inner(*arguments, **options)


def trace_with_any_size(function: Function, example: Any) -> tuple[Any, list[Any]]:
    """The graph, and the inputs with which to compile it."""
    tracing = importlib.import_module("torch.fx.experimental.proxy_tensor")
    module = tracing.make_fx(function, tracing_mode="symbolic")(example)
    return module, [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]


def inductor_decomposition(op: Operator) -> Function | None:
    found: Function | None = _inductor("decomposition").fast_random_decomps().get(op)
    return found


def inductor_option(name: str, options: Mapping[str, Any]) -> Any:
    group, _, last = name.rpartition(".")
    config = getattr(_inductor("config"), group) if group else _inductor("config")
    return options.get(name, getattr(config, last, None))


def known_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in _inductor("config")._config}


def changed_settings(options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By module, the plain settings of Inductor and AOTAutograd that are not at their defaults."""
    found: dict[str, dict[str, Any]] = {}
    for name in ("torch._inductor.config", "torch._functorch.config"):
        config = importlib.import_module(name)
        given = options if "inductor" in name else {}
        found[name] = {}
        for key, entry in config._config.items():
            value = given.get(key, entry.user_override)
            is_plain = isinstance(value, (bool, int, float, str)) and not key.startswith("_")
            if is_plain and value != entry.default and key != "compile_threads":
                found[name][key] = value
    return found


_PARTS_OF_A_SETTING = ("default", "env_value_default", "env_value_force", "user_override")


def _is_plain(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (bool, int, float, str))


def compiler_settings(options: Mapping[str, Any]) -> str:
    """All that is set and may change the code, in words that are the same in every process."""
    config = _inductor("config")
    passes = [key for key in config._config if "custom" in key and inductor_option(key, options)]
    # A variable of the environment changes a setting's default, so those count too.
    settings = [
        [getattr(entry, part, None) for part in _PARTS_OF_A_SETTING] + [options.get(key)]
        for module in (config, torch._functorch.config)
        for key, entry in module._config.items()
        if not key.startswith("_") and key != "compile_threads"
    ]
    words = [[x if _is_plain(x) else None for x in parts] for parts in settings]
    return repr([words, passes, torch.compiler.config.cache_key_tag])


def compiled_name() -> str:
    """Of the function that Dynamo is compiling."""
    context = torch._guards.TracingContext.try_get()
    codes = getattr(context, "traced_code", None)
    return str(codes[0].co_name).removeprefix("torch_dynamo_resume_in_") if codes else "a graph"


def is_meant_for_dynamo(error: BaseException) -> bool:
    """Dynamo answers these by tracing again, or by breaking the graph."""
    return is_restart(error) or isinstance(
        error, torch._dynamo.exc.exceptions_allowed_to_be_fallback
    )


def is_compile_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.BackendCompilerFailed)


def is_exporting_code() -> bool:
    return bool(getattr(torch._functorch.config, "bundled_autograd_cache", False))  # from 2.8 on


def compiles_autograd() -> bool:
    state = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(
        torch._dynamo.config.compiled_autograd or (state and state.compiled_autograd_enabled)
    )


def is_compiled_backward(node: Any) -> bool:
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def has_own_history(gradient: Any) -> bool:
    """False if it has none, or only the node that refuses a second derivative."""
    node = getattr(gradient, "grad_fn", None)
    return node is not None and "CompiledFunction" not in node.name()


def wrap_backward(node: Any, wrapper: Function) -> None:
    """Makes one node of an autograd graph call `wrapper(run_original, cotangents)`."""
    import weakref

    kind, reference = type(node), weakref.ref(node)  # a cycle would keep its saved tensors

    def apply(*cotangents: Any) -> Any:
        return wrapper(lambda: kind.apply(reference(), *cotangents), cotangents)

    def apply_boxed(cotangents: list[Any]) -> Any:
        return wrapper(lambda: kind.apply_boxed(reference(), cotangents), cotangents)

    node.apply, node.apply_boxed = map(torch.compiler.disable, (apply, apply_boxed))


def wrap_backward_class(node: Any, wrapper: Function) -> None:
    """Makes each backward pass of that compiled graph call `wrapper(original, node, ...)`."""
    function = node._forward_cls
    original = function.backward
    function.backward = staticmethod(torch.compiler.disable(lambda *x: wrapper(original, *x)))


def without_modes() -> Any:
    """A context in which no dispatch mode sees what is computed."""
    return importlib.import_module("torch.utils._python_dispatch")._disable_current_modes()


def push_mode(mode: Any) -> None:
    """For this thread alone. Entering a mode also sets flags of the whole process."""
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


_thread = threading.local()


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """No profiler counts this thread's ops within."""
    if is_profiled := torch.autograd._profiler_enabled() and not hasattr(_thread, "is_unprofiled"):
        torch.autograd._enable_record_function(False)
        _thread.is_unprofiled = True
    try:
        yield
    finally:
        if is_profiled:
            torch.autograd._enable_record_function(True)
            del _thread.is_unprofiled


@contextlib.contextmanager
def as_part_of_compile() -> Iterator[None]:
    """Unprofiled, and a full garbage collection that Dynamo has put off stays put off. A check
    follows a compile, and would spend half a minute's budget on that garbage."""
    put_off = getattr(torch._dynamo.utils, "deferred_full_gc", contextlib.nullcontext)
    with put_off(), unprofiled():
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Ops within go straight to their kernels, past autograd, modes, autocast and profilers."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch._C._AutoDispatchBelowAutograd(),
        torch.no_grad(),
        unprofiled(),
    ):
        yield


def has_memory(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return bool(is_plain and torch._C._has_storage(tensor) and not tensor._is_zerotensor())


def differentiates_within(module: Any) -> bool:
    return any(
        "functorch" in str(getattr(x.target, "__module__", ""))
        or "grad" in str(x.target).rpartition(".")[2]
        for x in module.graph.nodes
        if x.op == "call_function"
    )


def never_compile(function: Function) -> None:
    """Neither it, nor what it calls."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # since 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def mark_static(tensor: Any, axis: int) -> None:
    torch._dynamo.mark_static(tensor, axis)


_REFUSED_WRITES = ("being mutated that has internal overlap", "as_strided() is non-compositional")


def is_dynamos_refusal(error: BaseException) -> bool:
    """Or AOTAutograd's, of a write that it cannot make functional."""
    is_dynamos = isinstance(error, (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError))
    return is_dynamos or any(words in str(error) for words in _REFUSED_WRITES)


def reference_decomposition(op: Operator) -> Function | None:
    found: Function | None = importlib.import_module("torch._decomp").decomposition_table.get(op)
    return found


def bisect_compiler(is_right: Callable[[], bool]) -> tuple[str, str, str] | None:
    """What PyTorch's own bisector blames: a backend, its subsystem, and one use of that."""
    bisector = _inductor("compiler_bisector").CompilerBisector
    try:
        found = bisector.do_bisect(is_right)
    finally:
        bisector.bisection_enabled = False
    return found and (found.backend, found.subsystem or "", str(found.debug_info or ""))


WRITE_CODE = "torch._inductor.graph:GraphLowering._compile_to_module_lines"
"""Inductor has made all its choices by then, and has not yet called the C++ compiler."""
