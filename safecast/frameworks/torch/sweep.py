"""A cell's program in PyTorch, run eagerly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from safecast.conformance.reference.elementwise import ATOL, RTOL
from safecast.conformance.reference.formats import FORMATS, Array
from safecast.conformance.sweep.cells import SweepCase
from safecast.conformance.sweep.measure import Unsupported
from safecast.conformance.sweep.trials import SweepInputs, trial_for
from safecast.frameworks.torch import devices

_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "shift_left": torch.bitwise_left_shift,
    "shift_right_arithmetic": torch.bitwise_right_shift,
    "shift_right_logical": torch.bitwise_right_shift,
    "isclose": functools.partial(torch.isclose, rtol=RTOL, atol=ATOL),
}


def version() -> str:
    return f"torch {torch.__version__}"


def build(cell: SweepCase) -> tuple[Callable[..., Array], SweepInputs]:
    trial = trial_for(cell)
    if not hasattr(torch, cell.dtype):
        raise Unsupported(f"this torch has no {cell.dtype}")
    op, dtype = _OPS[cell.op], getattr(torch, cell.dtype)

    def tensor(stored: Array) -> Any:
        return torch.tensor(
            FORMATS[cell.dtype].widen(stored).tolist(), dtype=dtype, device=devices.target()
        )

    def with_constants(x: Array, which: Array) -> Array:
        variable = tensor(x)
        results = [
            op(variable, tensor(value)) if right else op(tensor(value), variable)
            for right, value in trial.constants
        ]
        picked: Array = torch.stack(results).cpu().numpy()[which, range(len(which))]
        return picked

    def program(a: Array, b: Array) -> Array:
        try:
            return (
                with_constants(a, b) if trial.constants else op(tensor(a), tensor(b)).cpu().numpy()
            )
        except RuntimeError as error:  # NotImplementedError in later releases, a subclass
            if "not implemented for" in str(error):
                raise Unsupported(error) from error
            raise

    return program, trial
