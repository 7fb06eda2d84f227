"""Enters the dispatcher once a rule is active, which fast math can make it at any time."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from safecast._errors import SafecastError, SafecastWarning
from safecast.frameworks import Guard
from safecast.frameworks.torch.dispatcher import KERNELS
from safecast.frameworks.torch.facts import FAST_MATH


def attach(guard: Guard) -> Callable[[], None]:
    now = guard.facts()
    if not guard.active_rules(dataclasses.replace(now, features=now.features | {FAST_MATH})):
        return lambda: None
    KERNELS.apply(guard.matcher(guard.active_rules(now)), guard.fire)

    # Since 2.9, each `fp32_precision` setting ends in this function.
    set_precision = getattr(torch._C, "_set_fp32_precision_setter", None)
    if set_precision is None:
        return KERNELS.remove
    attached = True

    @functools.wraps(set_precision)
    def set_precision_and_follow(*arguments: Any) -> None:
        set_precision(*arguments)
        if not attached:
            return
        try:
            KERNELS.apply(guard.matcher(guard.active_rules(guard.facts())), guard.fire)
        except SafecastError as error:
            warnings.warn(f"safecast is NOT guarding torch: {error}", SafecastWarning, stacklevel=2)

    def detach() -> None:
        nonlocal attached
        attached = False
        KERNELS.remove()
        if torch._C._set_fp32_precision_setter is set_precision_and_follow:  # else ours is wrapped
            torch._C._set_fp32_precision_setter = set_precision

    torch._C._set_fp32_precision_setter = set_precision_and_follow
    return detach
