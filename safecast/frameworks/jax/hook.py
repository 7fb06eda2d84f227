"""What happens to a program between JAX's lowering and XLA's compiler."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax

from safecast._errors import SafecastError, SafecastWarning
from safecast.frameworks import Guard
from safecast.frameworks.jax import private
from safecast.table import Rule

if TYPE_CHECKING:
    from safecast.frameworks.jax.matcher import Matcher

_HOOK = private.CompileHook()
_DISABLED_PASSES = "xla_disable_hlo_passes"


def attach(guard: Guard) -> Callable[[], None]:
    shield = _Shield(guard)
    _HOOK.set(shield.compile)
    if private.backend_has_started() and shield.matcher.rules:
        _clear_caches()

    def detach() -> None:
        _HOOK.clear()
        if shield.has_cured:
            _clear_caches()

    return detach


def _clear_caches() -> None:
    while True:
        try:
            jax.clear_caches()
            return
        except RuntimeError as error:
            # JAX loops over weak sets that other threads add to while they compile.
            if "during iteration" not in str(error):
                raise


class _Shield:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.has_cured = False

    @functools.cached_property
    def matcher(self) -> Matcher:
        """Made at the first compile, since programs often set XLA_FLAGS after their imports."""
        from safecast.frameworks.jax.matcher import Matcher

        return Matcher(self._guard.active_rules(self._guard.facts()))

    def compile(self, compile_module: private.Compile, module: Any, options: Any) -> Any:
        try:
            cured, rules = self._cure(module)
        except (SafecastError, Warning):
            raise
        except Exception as error:
            # The program may be healthy, so a bug of ours must not stop it.
            _warn_unguarded("a program", error)
            return compile_module(module, options)
        self.has_cured |= bool(rules)
        if overrides := _overrides(rules, options):
            changed = copy.deepcopy(options)
            changed.env_option_overrides = [
                *{**dict(options.env_option_overrides), **overrides}.items()
            ]
            try:
                return compile_module(cured, changed)
            except Exception as error:
                if not any(name in str(error) for name in overrides):
                    raise
                _warn_unguarded("a program, as this jaxlib rejects a rule's option", error)
        return compile_module(cured, options)

    def _cure(self, module: Any) -> tuple[Any, list[Rule]]:
        from safecast.frameworks.jax.ops import source_line
        from safecast.frameworks.jax.rewrite import rewrite

        first_match: dict[Rule, Any] = {}
        for op, rule in self.matcher.find(module):
            first_match.setdefault(rule, op)
        where = {rule: functools.partial(source_line, op) for rule, op in first_match.items()}
        if not [rule for rule in first_match if self._guard.fire(rule, where[rule])]:
            return module, []
        cured, rules = rewrite(module, self.matcher, first_match)
        for rule in rules:
            if rule not in first_match:  # it matched another remedy's output
                self._guard.fire(rule)
            if rule.remedy.name == "refuse":
                self._guard.refuse(rule, rule.remedy.arguments["advice"], where.get(rule))
        return cured, rules


def _overrides(rules: Iterable[Rule], options: Any) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    passes: set[str] = set()
    for rule in rules:
        if rule.remedy.name == "compile-options":
            overrides.update(rule.remedy.arguments["options"])
        elif rule.remedy.name == "disable-passes":
            passes.update(rule.remedy.arguments["passes"])
    if passes:
        # The option replaces the list, so it has to repeat the passes that the user disabled.
        from_flags = options.executable_build_options.debug_options.xla_disable_hlo_passes
        users = dict(options.env_option_overrides).get(_DISABLED_PASSES, "")
        passes.update(f"{from_flags},{users}".replace(",", " ").split())
        overrides[_DISABLED_PASSES] = ",".join(sorted(passes))
    return overrides


def _warn_unguarded(what: str, error: Exception) -> None:
    message = f"safecast is NOT guarding {what}: {type(error).__name__}: {error}"
    warnings.warn(message, SafecastWarning, stacklevel=1)
