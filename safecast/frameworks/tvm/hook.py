"""Puts the guard's pass at the head of each lowering pipeline.

`tvm.tirx.build` looks its pipeline up on every call. So this also reaches a `build` imported
earlier, and the one that Relax's constant folding calls from C++.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi

from safecast._errors import KnownFaultError, SafecastWarning
from safecast.adapter import Guard

_PIPELINE_GETTERS = ("get_tir_pipeline", "get_default_tir_pipeline")


def attach(guard: Guard) -> Callable[[], None]:
    matcher = guard.matcher(guard.active_rules(guard.facts()))
    if not matcher.rules:
        return lambda: None
    from safecast.frameworks.tvm.rewrite import cure_module

    # What a pass raises crosses C++, and comes back as RuntimeError unless its name is known.
    for error in (KnownFaultError, SafecastWarning):
        tvm_ffi.register_error(error.__name__, error)
    attached = True

    def guarding(get_pipeline: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(get_pipeline)
        def get_guarded_pipeline(*arguments: Any, **keywords: Any) -> Any:
            found = get_pipeline(*arguments, **keywords)
            if not attached:
                return found
            pipeline, *finalizers = found

            # Not a Sequential, whose passes a PassContext may skip.
            def lower(module: Any, _context: Any) -> Any:
                return pipeline(cure_module(module, matcher, guard.fire))

            return tvm.transform.module_pass(lower, opt_level=0, name="safecast"), *finalizers

        return get_guarded_pipeline

    originals = {name: getattr(tvm.tirx, name) for name in _PIPELINE_GETTERS}
    ours = {name: guarding(original) for name, original in originals.items()}
    vars(tvm.tirx).update(ours)

    def detach() -> None:
        nonlocal attached
        attached = False
        for name, original in originals.items():
            if getattr(tvm.tirx, name) is ours[name]:  # else another library has wrapped ours
                setattr(tvm.tirx, name, original)

    return detach
