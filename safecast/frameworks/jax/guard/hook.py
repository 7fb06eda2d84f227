"""What happens to a program between JAX's lowering and XLA's compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import jax
from jaxlib.mlir import ir

from safecast._errors import SafecastError
from safecast._events import warn_unguarded
from safecast.adapter import Guard, Where
from safecast.frameworks.jax import facts, private
from safecast.frameworks.jax.private import CompileOptions
from safecast.frameworks.jax.vocabulary import VOCABULARY
from safecast.table import Rule

if TYPE_CHECKING:
    from safecast.frameworks.jax.guard.remedies.program import Options
    from safecast.table.match import Matcher

_HOOK = private.CompileHook()
IS_RECOMPILE = ContextVar("safecast.jax", default=False)
"""True while a program is compiled again in another form: rules cure it, and report nothing."""


def attach(guard: Guard) -> Callable[[], None]:
    shield = RuleRewriter(guard)
    _HOOK.set(shield.compile, guard.devices)
    private.at_backend_start(facts.keep_flags)
    if private.backend_has_started():
        clear_caches()

    def detach() -> None:
        _HOOK.clear()
        if shield.has_cured:
            clear_caches()

    return detach


def clear_caches() -> None:
    while True:
        try:
            jax.clear_caches()
            return
        except RuntimeError as error:
            # JAX loops over weak sets that other threads add to while they compile.
            if "during iteration" not in str(error):
                raise


class RuleRewriter:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.has_cured = False
        # Made at the first compile, since programs often set XLA_FLAGS after their imports.
        self._matcher: Callable[[str], Matcher] = functools.cache(
            lambda device: guard.matcher(guard.active_rules(guard.facts(device)))
        )

    def compile(
        self,
        compile_module: private.CompileRequest,
        module: ir.Module,
        users_options: CompileOptions,
    ) -> Any:
        try:
            cured, options, rules = self._cure(module, users_options, compile_module.device)
        except (SafecastError, Warning):
            raise
        except Exception as error:
            # The program may be healthy, so a bug of ours must not stop it.
            _warn_unguarded((), f"{type(error).__name__}: {error}")
            return compile_module(module, users_options)
        self.has_cured |= bool(rules)
        if options and options.added:
            try:
                return compile_module(cured, options.merged())
            except Exception as error:
                setters = [rule for rule in rules if _scope(rule) == "program"]
                _warn_unguarded(setters, f"it does not compile with {options.added}: {error}")
        if cured is not module:
            try:
                return compile_module(cured, users_options)
            except Exception as error:
                _warn_unguarded(rules, f"its cured form does not compile: {error}")
        return compile_module(module, users_options)

    def _fire(self, device: str, rule: Rule, *sites: Where) -> bool:
        guard = self._guard
        return guard.cures if IS_RECOMPILE.get() else guard.fire(rule, *sites, device=device)

    def _cure(
        self, module: ir.Module, users_options: CompileOptions, device: str
    ) -> tuple[Any, Options | None, list[Rule]]:
        from safecast.frameworks.jax.ir.graph import Graph, uncured_matches

        if not (matcher := self._matcher(device)).rules:
            return module, None, []
        graph = Graph(module)
        sites: dict[Rule, list[Where]] = {}
        matches = uncured_matches(graph, matcher)
        for op, rule in matches:
            sites.setdefault(rule, []).append(functools.partial(graph.line, op))
        if not [rule for rule in sites if self._fire(device, rule, *sites[rule])]:
            return module, None, []
        from safecast.frameworks.jax.guard.remedies.program import OptionConflict, Options, Refusal
        from safecast.frameworks.jax.guard.remedies.rewrite import rewrite

        cured, rules = rewrite(module, matcher, matches)
        options = Options(users_options)
        for rule in rules:
            where = sites[rule][0] if rule in sites else None
            if where is None:  # it matched another remedy's output
                self._fire(device, rule, *(site for own in sites.values() for site in own))
            if _scope(rule) == "program":
                try:
                    remedy = VOCABULARY.remedy(f"{__package__}.remedies", rule.remedy.name)
                    remedy(options, **rule.remedy.arguments)
                except Refusal as advice:
                    self._guard.refuse(rule, str(advice), where)
                except OptionConflict as conflict:
                    _warn_unguarded([rule], str(conflict))
        return cured, options, rules


def _scope(rule: Rule) -> str:
    return VOCABULARY.remedies[rule.remedy.name].scope


def _warn_unguarded(rules: Iterable[Rule], problem: str) -> None:
    if IS_RECOMPILE.get():
        return
    against = ", ".join(rule.id for rule in rules)
    warn_unguarded(f"a program{against and f' against {against}'}", problem[:500])
