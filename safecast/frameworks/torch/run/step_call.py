"""One parameter's share of a fused optimizer's step: its verdict, and the routes that heal it.

It is judged on copies, before the real step. An update is far smaller than its parameter, so the
allowance is a share of the largest change, and not of the largest value.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from safecast.frameworks.torch.guard.eager import call_by_name
from safecast.frameworks.torch.guard.remedies.kernels import Arguments, step_contiguously
from safecast.frameworks.torch.ir.calls import op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.kernel_call import CONTIGUOUS, EXACT
from safecast.frameworks.torch.run.kernels import widened
from safecast.frameworks.torch.run.snapshot import copies
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict
from safecast.judge.tolerance import TOLERANCES

ROUTES = (CONTIGUOUS, EXACT)
MOST_ELEMENTS = 2**16
"""Of a larger parameter, the last rows are checked."""
_TOLERANCE = TOLERANCES["cpu"]["optimizer's step"]
Stepped = dict[str, Any]
"""The new values in float64, by the name of their operand."""


def _adam(given: Arguments, gradient: Any, decay: float = 0) -> Stepped:
    first, second, count = given["beta1"], given["beta2"], float(given["state_steps"])
    mean = first * given["exp_avgs"] + (1 - first) * gradient
    scale = square = second * given["exp_avg_sqs"] + (1 - second) * gradient**2
    state = {"exp_avgs": mean, "exp_avg_sqs": square}
    if given["amsgrad"]:
        scale = state["max_exp_avg_sqs"] = square.maximum(given["max_exp_avg_sqs"])
    direction = mean / (1 - first**count) / ((scale / (1 - second**count)).sqrt() + given["eps"])
    return {"self": given["self"] - given["lr"] * (direction + decay * given["self"]), **state}


def _sgd(given: Arguments, gradient: Any) -> Stepped:
    if not (momentum := given["momentum"]):
        return {"self": given["self"] - given["lr"] * gradient}
    speed = momentum * given["momentum_buffer_list"] + (1 - given["dampening"]) * gradient
    speed = gradient if given["is_first_step"] else speed
    direction = gradient + momentum * speed if given["nesterov"] else speed
    return {"self": given["self"] - given["lr"] * direction, "momentum_buffer_list": speed}


def _adagrad(given: Arguments, gradient: Any) -> Stepped:
    total = given["state_sums"] + gradient**2
    rate = given["lr"] / (1 + (float(given["state_steps"]) - 1) * given["lr_decay"])
    direction = gradient / (total.sqrt() + given["eps"])
    return {"self": given["self"] - rate * direction, "state_sums": total}


def share_of(given: Arguments, places: list[int]) -> Arguments:
    """The call for only those parameters."""
    return {k: [x[n] for n in places] if type(x) is list and x else x for k, x in given.items()}


def _changed(change: Callable[[Any], Any], given: Arguments) -> Arguments:
    return {k: list(map(change, x)) if type(x) is list else x for k, x in given.items()}


class StepCall:
    """Each list in `given` has one entry, or none."""

    def __init__(self, op: Operator, given: Arguments) -> None:
        self._op, self._given = op, given

    def judge(self, route: str = "") -> Verdict:
        before = self._last_rows()
        after = StepCall(self._op, _changed(lambda x: copies([x])[0][0], before._given))
        after.run(route)
        exact, eps = before._exact(), torch.finfo(self._given["self"][0].dtype).eps
        nudged = [before._exact(1 + sign * _TOLERANCE.last_places * eps) for sign in (1, -1)]
        in_range = before._in_range(exact)
        if not in_range.any():
            return Verdict(
                "unchecked", "its gradient is not finite, or its square leaves the range"
            )
        for n, (name, right) in enumerate(exact.items()):
            old = widened(before._given[name][0]).nan_to_num_(0, 0, 0)
            if name != "self" and self._given.get("is_first_step"):
                old.zero_()  # the buffer is still unset
            got, largest = after._given[name][0], (right - old)[in_range].abs().max()
            allowed = _TOLERANCE.last_places * eps * old.abs().maximum(right.abs())
            allowed += _TOLERANCE.least_share * largest + torch.finfo(got.dtype).tiny
            allowed += sum((each[name] - right).abs() for each in nudged)
            if (wrong := ~((got - right).abs() <= allowed) & in_range).any():
                numbers = got[wrong][0].item(), right[wrong][0].item()
                what = "a parameter" if name == "self" else name
                detail = f"{what} gets {numbers[0]} where its formula gives {numbers[1]}"
                mismatch = Mismatch(OutputKey("result", n), "value", int(wrong.sum()), *numbers)
                return Verdict("wrong result", detail, (mismatch,))
        return RIGHT

    def run(self, route: str) -> None:
        """Without a route, as the kernel was called."""
        if route == EXACT:
            for name, right in self._exact().items():
                self._given[name][0].data.copy_(right)
        elif route:
            step_contiguously(lambda given: call_by_name(self._op, self._op, given), self._given)
        else:
            call_by_name(self._op, self._op, self._given)

    def _exact(self, nudge: float = 1) -> Stepped:
        given = {k: widened(x[0] if type(x) is list and x else x) for k, x in self._given.items()}
        if given["found_inf"] is not None and given["found_inf"] == 1:
            return {"self": given["self"]}
        unscaled = {}
        if (scale := given["grad_scale"]) is not None:
            unscaled["grads"] = given["grads"].div_(scale.squeeze())
        gradient, decay = (
            given["grads"] * (-nudge if given["maximize"] else nudge),
            given["weight_decay"],
        )
        given["lr"] = float(given["lr"])
        if (name := op_name(self._op)) == "_fused_adamw_":
            return _adam(given, gradient, decay) | unscaled
        formula = {"_fused_adam_": _adam, "_fused_sgd_": _sgd, "_fused_adagrad_": _adagrad}[name]
        return formula(given, gradient + decay * given["self"] if decay else gradient) | unscaled

    def _in_range(self, exact: Stepped) -> Any:
        """The elements whose results fit their dtype, and so do their gradients' squares."""
        dtype, size = (
            self._given["self"][0].dtype,
            exact.get("grads", self._given["grads"][0]).abs(),
        )
        most = torch.finfo(torch.promote_types(dtype, torch.float32)).max ** 0.4
        fits = [(2 * x).to(dtype).isfinite() for x in exact.values()]
        return torch.stack([*fits, (size == 0) | (size.double().log().abs() < math.log(most))]).all(
            0
        )

    def _last_rows(self) -> StepCall:
        """Along the outermost axis in memory, so that it gets no gaps."""
        first = self._given["self"][0]
        if first.numel() <= MOST_ELEMENTS:
            return StepCall(self._op, _changed(torch.detach, self._given))
        axis = max((n for n in range(first.dim()) if first.shape[n] > 1), key=first.stride)
        count = max(first.shape[axis] * MOST_ELEMENTS // first.numel(), 1)

        def last(x: Any) -> Any:
            return x.detach().narrow(axis, -count, count) if x.dim() else x

        return StepCall(self._op, _changed(last, self._given))
