"""One of Dynamo's graphs under the self-check.

A sampled call is first rehearsed on copies of its arguments. Then it is made once in earnest, by
the function that was right, so that autograd, hooks and version counters see an ordinary call.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from safecast._errors import SafecastError, SafecastWarning
from safecast.frameworks.torch import private
from safecast.frameworks.torch.self_check import graph, variants
from safecast.frameworks.torch.self_check.backward import BackwardPass, Gradients
from safecast.frameworks.torch.self_check.child import death_of
from safecast.frameworks.torch.self_check.judge import Appraisal, Arbiter, is_compilers, summary
from safecast.frameworks.torch.self_check.moment import (
    Moment,
    is_blank,
    is_large_parameter,
    is_ordinary,
)
from safecast.frameworks.torch.self_check.observing import (
    Cotangents,
    Spot,
    observe,
    spots_of,
    zeros_for,
)
from safecast.guard.self_check.watch import Checker, Watch


class WatchedGraph:
    def __init__(
        self, checker: Checker, module: Any, inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self._checker, self._options = checker, options
        self._module = graph.copy_of(module)
        self._obstacle = graph.obstacle(self._module)
        self._draws_as_inductor = not private.inductor_option("fallback_random", options)
        identity, name = graph.fingerprint(module, inputs, options), private.compiled_name()
        place = graph.last_line(module), sum(1 for _ in graph.operations(module))
        self.watch = checker.watch(identity, name, *place)
        # A watch of its own, since a process may never run the backward pass that the next does.
        self._backward = checker.watch(f"{identity} backward", f"the gradient of {name}", *place)
        self.is_suspect = self.watch.died_in("call")
        """It killed an earlier process, so whatever is compiled of it is first tried in a child."""
        self._is_first = True
        self._lock = threading.RLock()
        self.function = self._variant(self.watch.variant)
        self.failure: str | None = None
        """Why there is no compiled function."""

    def entry(self) -> Callable[..., Any]:
        self._target = self._call_watched

        def call(*arguments: Any) -> Any:
            return self._target(*arguments)

        return call

    def _call_watched(self, *arguments: Any) -> Any:
        if private.has_fake(arguments):  # DDP's optimizer learns the strides of results so
            return (self._module if self.watch.variant else self.function)(*arguments)
        with self._lock:
            moment, is_due, checks_gradients = self._plan(arguments)
            if is_due or self.failure:
                with self._at_risk(), self._or_unchecked(self.watch):
                    self._rehearse(moment)
            function = self.function
            checks_gradients &= self.watch.variant != variants.UNCOMPILED
            if self.watch.is_over and (self._backward.is_over or not moment.needs_gradients):
                self._target = function
        return (
            self._call_for_gradients(function, moment) if checks_gradients else function(*arguments)
        )

    def _plan(self, arguments: Sequence[Any]) -> tuple[Moment, bool, bool]:
        """Whether to check this call, and whether its backward pass."""
        moment, blank = Moment(arguments), functools.cache(lambda n: is_blank(arguments[n]))
        is_first, self._is_first = self._is_first, False
        is_due = self.watch.is_due(len(arguments), blank) or (is_first and self.is_suspect)
        if is_first and not all(map(is_ordinary, arguments)):
            self._obstacle = "its arguments are not all dense tensors and numbers"
        if self._obstacle or self.watch.variant == variants.UNCOMPILED:
            if self.failure:
                failure, self.failure = self.failure, None
                self.watch.convict(failure, variants.UNCOMPILED)
            if self._obstacle:
                self.watch.give_up(self._obstacle)
            self._target = self.function
            return moment, False, False
        checks_gradients = moment.needs_gradients and self._backward.is_due(len(arguments), blank)
        return moment, is_due, checks_gradients

    def _rehearse(self, moment: Moment) -> None:
        cotangents: Cotangents = "made up" if self._checker.is_on_demand else None
        arbiter = self._arbiter(moment, cotangents)
        failure = self.failure or (self.is_suspect and self._death(self.function, moment))
        ruling = Appraisal("wrong", failure) if failure else arbiter.try_out(self.function)
        if ruling.rests_on_draws and not self._is_wrong_with_eager_draws(moment, cotangents):
            self.watch.report("undecided", "it differs, perhaps only in its random draws")
            self._obstacle = "its random draws cannot be repeated without the compiler"
        elif ruling.verdict == "wrong":
            self._heal(ruling.detail, moment, "made up")
        else:
            self.watch.report(ruling.verdict, ruling.detail)

    def _is_wrong_with_eager_draws(self, moment: Moment, cotangents: Cotangents) -> bool:
        """A second witness, since a replay of the draws in another order looks like a fault."""
        options = {**self._options, "fallback_random": True}
        twin = variants.compiled_later(self._module, "eager-draws", options)
        ruling = Arbiter(self._module, moment, cotangents, draws_as_inductor=False).try_out(twin)
        return ruling.verdict == "wrong" and ruling.error is None

    def _heal(self, detail: str, moment: Moment, cotangents: Cotangents) -> None:
        name, function = variants.UNCOMPILED, self._module.forward
        names = list(variants.OPTIONS) if self._checker.heals else []
        if self.watch.variant in names:
            del names[: names.index(self.watch.variant) + 1]
        with contextlib.suppress(Exception):  # a graph need not have a gradient
            name, function = self._first_right(names, moment, cotangents) or (name, function)
        self.failure = None
        if self._checker.heals:
            self.function = function
            if self._target != self._call_watched:
                self._target = function
        else:
            self._target = self._call_watched  # which is where the mode "raise" raises
        self.watch.convict(detail, name)

    def _first_right(
        self, names: Sequence[str], moment: Moment, cotangents: Cotangents
    ) -> tuple[str, Callable[..., Any]] | None:
        arbiter = self._arbiter(moment, cotangents) if names else None
        for name in names if arbiter else ():
            function = self._variant(name)
            if self.is_suspect and self._death(function, moment):
                continue
            if arbiter and arbiter.try_out(function).verdict == "right":
                return name, function
        return None

    def _call_for_gradients(self, function: Callable[..., Any], moment: Moment) -> Any:
        kept = None
        with self._or_unchecked(self._backward):
            backward, kept = BackwardPass(moment.arguments), moment.kept()
        returned = function(*moment.arguments)
        if kept is None:
            return returned
        with self._or_unchecked(self._backward):
            if private.compiles_autograd():
                raise NotImplementedError("compiled autograd runs it")
            results = {}
            if not torch.equal(torch.get_rng_state(), kept.random_state):
                results = {s: x.detach().clone() for s, x in spots_of((), returned).items()}
            review = functools.partial(self._review, function, kept, _sums(kept), results)
            backward.intercept(moment.arguments, returned, review)
        return returned

    def _review(
        self,
        function: Callable[..., Any],
        moment: Moment,
        sums: list[str],
        results: Mapping[Spot, Any],
        cotangents: Gradients,
        run: Callable[[], Gradients],
    ) -> Gradients | None:
        """`results` are those of the forward pass, if it drew random numbers."""
        got, error = {}, None
        with self._at_risk():
            try:
                got = run()
            except Exception as raised:
                if not private.is_compile_error(raised) or not is_compilers(raised):
                    raise
                error = raised
            with self._lock, self._or_unchecked(self._backward):
                if torch.is_grad_enabled():
                    raise NotImplementedError("it is to be differentiated again")
                if _sums(moment) != sums:
                    raise NotImplementedError("a parameter changed after the forward pass")
                if any(spot.kind == "unknown" for spot in cotangents):
                    raise NotImplementedError("it starts from a value that is not returned")
                arbiter = self._arbiter(moment, cotangents)
                ruling = _rule_on_gradients(arbiter, results, got, error)
                if ruling.verdict != "wrong":
                    self._backward.report(ruling.verdict, ruling.detail)
                else:
                    if function is self.function:
                        self._heal(ruling.detail, moment, cotangents)
                    if self._checker.heals:
                        return arbiter.plain.values
        if error:
            raise error
        return None

    def _arbiter(self, moment: Moment, cotangents: Cotangents) -> Arbiter:
        return Arbiter(self._module, moment, cotangents, draws_as_inductor=self._draws_as_inductor)

    def _variant(self, name: str) -> Callable[..., Any]:
        return variants.variant_of(self._module, name, self._options)

    def _death(self, function: Callable[..., Any], moment: Moment) -> str | None:
        death = death_of(lambda: observe(function, moment, "made up"), in_new_thread=True)
        return death and f"running it is fatal: {death}"

    def _at_risk(self) -> contextlib.AbstractContextManager[None]:
        return self.watch.at_risk("call")

    @contextlib.contextmanager
    def _or_unchecked(self, watch: Watch) -> Iterator[None]:
        """The call goes on as it would have. If the error is the user's, it is raised there."""
        try:
            yield
        except (SafecastError, SafecastWarning):
            raise
        except Exception as error:
            is_ours = type(error) is NotImplementedError
            reason = str(error) if is_ours else f"checking it raised {summary(error)}"
            with self._lock:
                watch.report("unchecked", reason)


def _rule_on_gradients(
    arbiter: Arbiter, results: Mapping[Spot, Any], got: Gradients, error: Exception | None
) -> Appraisal:
    if arbiter.is_random and arbiter.compare(results).verdict != "right":
        return Appraisal("undecided", "the draws of its forward pass cannot be repeated")
    if error:
        return Appraisal("wrong", f"compiling its backward pass raises {summary(error)}")
    right = arbiter.plain.values
    return arbiter.compare(
        {spot: zeros_for(right[spot]) if x is None else x.detach() for spot, x in got.items()}
    )


def _sums(moment: Moment) -> list[str]:
    """A write through `.data` moves no version counter."""
    large = [x.detach() for x in moment.arguments if is_large_parameter(x)]
    bits = (x.view(torch.int16 if x.itemsize == 2 else x.dtype) for x in large)
    return [repr(x.sum(dtype=x.dtype).item()) for x in bits]
