"""All contact with JAX's private modules. Tested on every release by tools/matrix.py."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import wrapt
from jaxlib.mlir import ir

from safecast._errors import SafecastError
from safecast._events import warn_unguarded
from safecast._signals import handlers_errors_pass

_MODULE = "jax._src.compiler"
_FUNCTION = "compile_or_get_cached"
_BRIDGE = "jax._src.xla_bridge"
_CONFIG = "jax._src.config"
_PXLA = "jax._src.interpreters.pxla"
_CACHE_MISS = "cache_miss"
"""The function by which C++ dispatch calls Python."""

# jaxlib's types move between releases, so they are named here and not imported.
Executable: TypeAlias = Any
CompileOptions: TypeAlias = Any
XLA_STARTS = ContextVar[threading.Event | None]("safecast.jax.xla", default=None)
"""Set once a compile has passed the last of our hooks."""


@dataclass(frozen=True)
class CompileRequest:
    """One request to compile, which can be repeated with another module and options.

    It finds the arguments by what they are, since releases rename and reorder them.
    """

    _wrapped: Callable[..., Any]
    _given: dict[Any, Any]
    """By position or keyword, with None for the module and the options."""
    _places: tuple[Any, Any]
    device: str

    def __call__(self, module: ir.Module, options: CompileOptions) -> Any:
        given = {**self._given, **dict(zip(self._places, (module, options), strict=True))}
        positions = [key for key in given if isinstance(key, int)]
        if (starting := XLA_STARTS.get()) and not isinstance(self._wrapped, _Wrapper):
            starting.set()
        return self._wrapped(*[given.pop(position) for position in positions], **given)

    @property
    def callbacks(self) -> list[Any]:
        """The host callbacks, which ops name by their positions."""
        return [item for value in self._given.values() if _is_callbacks(value) for item in value]

    @property
    def devices(self) -> list[Any]:
        found = (value for value in self._given.values() if _is_devices(value))
        return [device for value in found for device in getattr(value, "flat", value)]

    def with_callbacks(self, callbacks: list[Any]) -> CompileRequest:
        return self._with(_is_callbacks, lambda old: type(old)(callbacks))

    def on_first_device(self, options: CompileOptions) -> tuple[CompileRequest, Any]:
        """Gives the options for that too."""
        from jax._src.lib import xla_client

        device, alone = self.devices[0], copy.deepcopy(options)
        build = alone.executable_build_options
        alone.num_partitions = alone.num_replicas = 1
        alone.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
        build.use_spmd_partitioning = False
        if hasattr(build, "use_shardy_partitioner"):  # jaxlib 0.4.30 has no Shardy
            build.use_shardy_partitioner = False
        build.allow_spmd_sharding_propagation_to_parameters = [False]
        build.allow_spmd_sharding_propagation_to_output = [False]

        def first(old: Any) -> Any:
            return np.array([device]) if isinstance(old, np.ndarray) else type(old)((device,))

        return self._with(_is_devices, first), alone

    def _with(self, is_meant: Callable[[Any], bool], new: Callable[[Any], Any]) -> CompileRequest:
        given = {key: new(old) if is_meant(old) else old for key, old in self._given.items()}
        return replace(self, _given=given)


Handler = Callable[[CompileRequest, Any, Any], Any]


def device_of(client: Any) -> str:
    """CUDA's and ROCm's clients both call their platform "gpu"."""
    is_cuda = client.platform == "gpu" and "cuda" in client.platform_version.lower()
    return "cuda" if is_cuda else str(client.platform)


def _is_callbacks(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_devices(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "addressable_device_list")


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[misc]
    def __reduce_ex__(self, protocol: object) -> str:
        """Pickles by name, as the function itself does."""
        return _FUNCTION


class CompileHook:
    """Sends each compile for some devices through a handler, above the persistent cache.

    Another library may wrap the same function after us. We cannot leave its chain then, so the
    wrapper stays there and does nothing until the next `set`.
    """

    def __init__(self, before_each: Callable[[], None] = lambda: None) -> None:
        """`before_each` is called for any device."""
        self._before_each = before_each
        self._handler: Handler | None = None
        self._wrapper: Any = None

    def set(self, handler: Handler, devices: Collection[str] = ("cpu",)) -> None:
        compiler = importlib.import_module(_MODULE)
        current = getattr(compiler, _FUNCTION, None)
        _check_signature(current)
        self._handler, self._devices = handler, devices
        if self._wrapper is None or current is self._wrapper.__wrapped__:
            self._wrapper = _Wrapper(current, self._call)
            setattr(compiler, _FUNCTION, self._wrapper)

    def clear(self) -> None:
        self._handler = None
        compiler = importlib.import_module(_MODULE)
        if self._wrapper is not None and getattr(compiler, _FUNCTION) is self._wrapper:
            setattr(compiler, _FUNCTION, self._wrapper.__wrapped__)
            self._wrapper = None

    def _call(self, wrapped: Any, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if handler := self._handler:
            self._before_each()
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        devices = [device_of(value) for value in given.values() if hasattr(value, "platform")]
        if handler is None or (devices and devices[0] not in self._devices):
            return wrapped(*args, **kwargs)
        modules = [key for key, value in given.items() if isinstance(value, ir.Module)]
        options = [key for key, value in given.items() if hasattr(value, "env_option_overrides")]
        if not devices or len(modules) != 1 or len(options) != 1:
            problem = f"{_FUNCTION} got no client, module and options; upgrade safecast"
            warn_unguarded("jax", problem)
            return wrapped(*args, **kwargs)
        places = modules[0], options[0]
        request = CompileRequest(wrapped, {**given, **dict.fromkeys(places)}, places, devices[0])
        with handlers_errors_pass():
            return handler(request, *(given[place] for place in places))


def _check_signature(function: Any) -> None:
    if callable(function):
        parameters = inspect.signature(function).parameters.values()
        # Another library's wrapper may hide them behind *args.
        if len(parameters) >= 3 or any(p.kind is p.VAR_POSITIONAL for p in parameters):
            return
    raise SafecastError(f"this jax has no {_MODULE}.{_FUNCTION} of a known form; upgrade safecast")


def backend_has_started() -> bool:
    """True if anything may have been compiled. Starts no backend."""
    return bool(getattr(importlib.import_module(_BRIDGE), "_backends", True))


def rank() -> int | None:
    """Starts no backend, as `jax.process_index` would."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return int(state.process_id) if state and getattr(state, "client", None) is not None else None


@functools.cache
def at_backend_start(callback: Callable[[], None]) -> None:
    """Calls back once, and at once if a backend has started. Never, if JAX has moved the place."""
    bridge: Any = importlib.import_module(_BRIDGE)
    if getattr(bridge, "_backends", None):
        callback()
    elif start := getattr(bridge, "_init_backend", None):

        def start_once(*args: Any, **kwargs: Any) -> Any:
            if bridge._init_backend is start_once:
                bridge._init_backend = start
            callback()
            return start(*args, **kwargs)

        bridge._init_backend = start_once


@functools.cache
def jit_key_setter() -> Callable[[int], None] | None:
    """Sets a number that is in the key of C++ dispatch, and in no key of tracing or compiling."""
    module = getattr(importlib.import_module(_CONFIG), "config_ext", None)
    for name in (["safecast_epoch"], []) if module else ():  # early releases take no name
        with contextlib.suppress(TypeError):
            part: Any = module.Config(*name, 0, include_in_jit_key=True)  # type: ignore[union-attr]
            return part.set_global  # type: ignore[no-any-return]
    return None


def is_profiling() -> bool:
    state = getattr(sys.modules.get("jax._src.profiler"), "_profile_state", None)
    return any(getattr(state, name, None) is not None for name in ("session", "profile_session"))


class _NoTracing(wrapt.CallableObjectProxy):  # type: ignore[misc]
    """`jax.no_tracing` takes each call that misses C++ dispatch for a trace, and the tap makes
    calls miss it. JAX asks again where it really traces."""

    @property
    def value(self) -> bool:
        return bool(self.__wrapped__.value) and sys._getframe(1).f_code.co_name != _CACHE_MISS


def refuse_compile_under_no_tracing() -> None:
    """As JAX would have, of a call that needs no trace but a new executable."""
    setting = getattr(importlib.import_module(_CONFIG), "no_tracing", None)
    frames = traceback.walk_stack(sys._getframe()) if setting is not None and setting.value else ()
    if any(frame.f_code.co_name == _CACHE_MISS for frame, _ in frames):
        raise RuntimeError("re-tracing a function for `jit`, but 'no_tracing' is set")


class Invocation:
    """One call of an executable, about to happen."""

    def __init__(self, runner: Any, args: tuple[Any, ...], proceed: Callable[..., Any]) -> None:
        self.executable = runner.xla_executable
        self.runner = runner
        """Lives as long as the executable, and unlike it can be referred to weakly."""
        self._args, self._proceed = args, proceed

    @property
    def name(self) -> str:
        return str(self.runner.name)

    @property
    def device(self) -> str:
        return device_of(self.runner.backend)

    @property
    def argument_count(self) -> int:
        return len(self._args)

    @property
    def has_refs(self) -> bool:
        return bool(self.runner.mut)

    def given(self) -> list[Any]:
        """What the caller passed for each of `inputs`, without the wrappers of random keys."""
        kept = (x for n, x in enumerate(self._args) if n in self.runner.kept_var_idx)
        return [getattr(x, "_base_array", x) for x in kept]

    def inputs(self) -> list[Any]:
        """One array for each tensor parameter of the module."""
        runner = self.runner
        kept = [arg for position, arg in enumerate(self._args) if position in runner.kept_var_idx]
        return list(runner.in_handler(kept + list(runner.mut.in_mut if runner.mut else ())))

    def run(self, executable: Executable = None) -> list[Any]:
        """With another executable of the same signature, if one is given."""
        runner = self.runner
        if executable is not None and executable is not self.executable:
            runner = copy.copy(runner)
            runner.xla_executable = executable
        return list(self._proceed(runner, *self._args))

    def run_on(self, executable: Executable, inputs: list[Any]) -> list[Any]:
        """Like `run`, on other arrays like those of `inputs`."""
        twin = copy.copy(self.runner)
        twin.xla_executable, twin.in_handler = executable, list
        twin.kept_var_idx = range(len(inputs))
        return list(self._proceed(twin, *inputs))

    def results_from(self, arrays: Sequence[Any]) -> list[Any]:
        """The call's results, from NumPy arrays that hold the module's."""
        handler = self.runner.out_handler
        results = map(placed, arrays, handler.out_shardings)
        return list(handler([[shard.data for shard in x.addressable_shards] for x in results]))

    def arrays(self, results: list[Any]) -> list[Any] | None:
        """The module's results, without the wrappers of random keys; None if refs took some."""
        return None if self.runner.mut else [getattr(r, "_base_array", r) for r in results]


def placed(array: Any, sharding: Any) -> Any:
    """As `jax.device_put`, which may compile a program to cut the shards."""
    import jax

    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[(*index, ...)])


def run_alone(executable: Executable, inputs: Sequence[Any]) -> list[Any]:
    """Runs an executable of one device and without effects on NumPy arrays."""
    import jax

    with importlib.import_module(_CONFIG).enable_x64(True):  # else JAX would narrow them
        arrays = [jax.device_put(x, executable.local_devices()[0]) for x in inputs]
    results = executable.execute_sharded(arrays).disassemble_into_single_device_arrays()
    return [np.asarray(shard) for (shard,) in results]


def tap_calls(
    handler: Callable[[Invocation], list[Any]],
    for_fast_path: Callable[[Any], Any],
    companion_of: Callable[[Any], object],
) -> Callable[[], None]:
    """Sends calls through `handler`, and gives what undoes that.

    `for_fast_path(executable)` gives what C++ dispatch is to run from then on, or None to stay on
    this path. `companion_of(executable)` is kept alive as long as JAX can call that executable. If
    it `is_hollow`, the executable is never saved, and its calls go to `handler` for good.
    """
    pxla: Any = importlib.import_module(_PXLA)
    runner, owner = pxla.ExecuteReplicated, pxla.MeshExecutable
    proceed, initialise, fast_path = (
        runner.__call__,
        owner.__init__,
        pxla.MeshExecutableFastpathData,
    )
    config: Any = importlib.import_module(_CONFIG)
    no_tracing = getattr(config, "no_tracing", None)  # early releases lack it
    lenient = None if no_tracing is None else _NoTracing(no_tracing)

    def initialise_and_keep(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        build, companion = self.build_unsafe_call, companion_of(self.xla_executable)
        self.build_unsafe_call = functools.partial(build)
        if getattr(companion, "is_hollow", False):
            self._unloaded_executable = None
            self.build_unsafe_call = functools.partial(lambda: functools.partial(show, build()))
        self.build_unsafe_call.companion = companion

    def show(self: Any, *args: Any) -> list[Any]:
        return handler(Invocation(self, args, proceed))

    def fast_path_if_allowed(executable: Executable, *args: Any, **kwargs: Any) -> Any:
        chosen = for_fast_path(executable)
        return None if chosen is None else fast_path(chosen, *args, **kwargs)

    def patch(*parts: Any) -> None:
        runner.__call__, owner.__init__, pxla.MeshExecutableFastpathData, config.no_tracing = parts

    patch(show, initialise_and_keep, fast_path_if_allowed, lenient)
    return functools.partial(patch, proceed, initialise, fast_path, no_tracing)
