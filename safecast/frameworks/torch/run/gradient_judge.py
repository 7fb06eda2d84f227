"""Decides whether the real backward pass of one compiled call is right."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from safecast._errors import error_summary
from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.private import Function
from safecast.frameworks.torch.run.backward import Gradients
from safecast.frameworks.torch.run.call_judge import CallJudge
from safecast.frameworks.torch.run.observing import made_up, outputs_of, zeros_for
from safecast.frameworks.torch.run.own_work import own_work
from safecast.frameworks.torch.run.snapshot import Snapshot, is_large_parameter
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict, undecided_in

_COPIES = 5
"""Of a gradient, while autograd adds up its parts and it is compared."""
_OTHER_DRAWS = Verdict("undecided", "the draws of its forward pass cannot be repeated")


class GradientJudge:
    """Made after the forward pass. As a context, it lets go of its tensors at the end.

    `live` are the call's own inputs, with their history, if the graph may run on them again.
    """

    def __init__(
        self,
        module: GraphModule,
        snapshot: Snapshot,
        returned: Any,
        live: Sequence[Any] | None,
        draws_as_inductor: bool,
    ) -> None:
        self._module, self.snapshot, self._draws_as_inductor = module, snapshot, draws_as_inductor
        self._live, self._versions, self._sums = live, _versions(live or ()), _sums(snapshot)
        self._results = {}
        if not torch.equal(
            devices.generator_of(snapshot.device).get_state(), snapshot.random_state
        ):
            self._results = {s: x.detach().clone() for s, x in outputs_of((), returned).items()}
        self.plain: CallJudge
        self.right: Gradients
        """These two are there after a verdict of "wrong"."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._live, self.right = None, {}
        vars(self).pop("plain", None)

    def verdict(self, cotangents: Gradients, got: Gradients, error: Exception | None) -> Verdict:
        """`error` is what compiling the backward pass raised."""
        if any(key.kind == "unknown" for key in cotangents):
            raise NotImplementedError("it starts from a value that is not returned")
        if torch.is_grad_enabled():
            return self._by_history(cotangents, got)
        if _sums(self.snapshot) != self._sums:
            raise NotImplementedError("a parameter changed after the forward pass")
        spare = self.snapshot.limits().spare_bytes
        if left_out := [key for key, x in got.items() if getattr(x, "nbytes", 0) * _COPIES > spare]:
            arguments = list(self.snapshot.arguments)
            for key in left_out:
                arguments[key.number] = arguments[key.number].detach()
            rest = {key: x for key, x in got.items() if key not in left_out}
            verdict = self._by_plain_run(
                replace(self.snapshot, arguments=arguments), cotangents, rest
            )
            if verdict == RIGHT:
                return undecided_in(left_out, len(got), "{} would take too much memory to check")
            if not verdict.is_wrong:
                return verdict
        snapshot = replace(self.snapshot, is_thorough=True) if left_out or error else self.snapshot
        verdict = self._by_plain_run(snapshot, cotangents, got)
        if error and verdict == RIGHT:
            return Verdict("error", f"compiling its backward pass raises {error_summary(error)}")
        return verdict

    def _by_plain_run(self, snapshot: Snapshot, cotangents: Gradients, got: Gradients) -> Verdict:
        draws = self._draws_as_inductor
        judge = CallJudge(
            self._module, snapshot, cotangents, draws_as_inductor=draws, gradients=got
        )
        self.plain, self.right = judge, judge.plain.values
        drew_alike = functools.cache(
            lambda: not judge.is_random or judge.compare(self._results).kind == "right"
        )
        # That may take a further run, which gradients that agree make needless.
        if not (judge.is_near(self._results) or drew_alike()):
            return _OTHER_DRAWS
        found = {
            key: zeros_for(self.right[key]) if x is None else x.detach() for key, x in got.items()
        }
        verdict = judge.unless_harmful(judge.compare(found))
        return verdict if verdict == RIGHT or drew_alike() else _OTHER_DRAWS

    def _by_history(self, cotangents: Gradients, got: Gradients) -> Verdict:
        """It is to be differentiated again, so its gradients must have a history."""
        if self._live and _versions(self._live) == self._versions:
            self.right = differentiable_gradients(
                self._module, self.snapshot, self._live, cotangents
            )
            if verdict := lost_history(self.right, got):
                return verdict
        raise NotImplementedError("it is to be differentiated again")


def lost_history(right: Gradients, got: Gradients) -> Verdict | None:
    for key, gradient in right.items():
        if gradient.requires_grad and not private.has_own_history(got.get(key)):
            detail = f"{key} cannot be differentiated again"
            return Verdict("wrong result", detail, (Mismatch(key, "differentiability"),))
    return None


def differentiable_gradients(
    function: Function,
    snapshot: Snapshot,
    inputs: Sequence[Any],
    cotangents: Gradients | Literal["made up"],
) -> Gradients:
    """It runs on these very inputs."""
    if cotangents != "made up" and any(key.kind != "result" for key in cotangents):
        raise NotImplementedError("it starts from a value that is not returned")
    # Through views, so that the gradient by one input leaves out the way through another.
    views = [x.view_as(x) if getattr(x, "requires_grad", False) else x for x in inputs]
    with snapshot.casting():
        results = outputs_of((), function(*views))
    if cotangents == "made up":
        cotangents = {key: made_up(x, key.number).to(x.dtype) for key, x in results.items()}
    wanted = {OutputKey("gradient", n): x for n, x in enumerate(views) if x is not inputs[n]}
    roots = {key: results[key] for key in cotangents if results[key].requires_grad}
    seeds = [cotangents[key] for key in roots]
    found = torch.autograd.grad(
        [*roots.values()], [*wanted.values()], seeds, create_graph=True, allow_unused=True
    )
    return {
        key: zeros_for(wanted[key]) if x is None else x
        for key, x in zip(wanted, found, strict=True)
    }


def _versions(values: Sequence[Any]) -> list[int]:
    return [private.version_of(x) for x in values if torch.is_tensor(x) and not x.is_inference()]


def _sums(snapshot: Snapshot) -> list[str]:
    """A write through `.data` moves no version counter."""
    large = [x.detach() for x in snapshot.arguments if is_large_parameter(x)]
    bits = (x.view(torch.int16 if x.itemsize == 2 else x.dtype) for x in large)
    with private.unobserved(), own_work():
        return [repr(x.sum(dtype=x.dtype).item()) for x in bits]
