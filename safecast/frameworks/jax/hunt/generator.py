"""The `Generator`."""

from __future__ import annotations

import random

from safecast._errors import Inconclusive
from safecast.frameworks.jax.diagnose.backend import JaxBackend
from safecast.frameworks.jax.run.judge import unconfirmed_count
from safecast.frameworks.jax.run.program import BlockCase
from safecast.frameworks.jax.vocabulary import RESHAPING
from safecast.hunt.generator import GeneratedCase, Generator
from safecast.judge import Verdict

_SOURCES = "safecast.frameworks.jax.hunt.sources"
_OPEN_SHARE = 0.5


class JaxGenerator(Generator[JaxBackend]):
    hang_after = 15.0
    incidental_ops = frozenset({*RESHAPING, "broadcast_in_dim", "transpose"})

    def draw(self, source: str, seed: str) -> GeneratedCase:
        rule_id, probe = "", None
        if source == "probes":
            chance = random.Random(f"probe {seed}")
            rule = chance.choice(self.rules)
            rule_id, probe = rule.id, dict(chance.choice(rule.probes))
        case, name = self.session.call(
            f"{_SOURCES}:draw", source, seed, probe, timeout=60, preload=_SOURCES
        )
        return GeneratedCase(case, rule_id or name)

    def test(self, backend: JaxBackend, case: BlockCase) -> Verdict:
        trial = backend.worker.trial(case)
        if trial.verdict.kind == "error" and "incompatible with mesh_shape" in trial.verdict.detail:
            raise Inconclusive("JAX cannot name the uneven sharding of its result")
        if not trial.verdict.is_wrong and trial.outputs is not None:
            pairs = zip(trial.expected, trial.outputs, strict=True)
            if all(
                unconfirmed_count(b, x, or_bounded=True) > _OPEN_SHARE * x.size for b, x in pairs
            ):
                raise Inconclusive("the judge has no useful bound on most of its results")
        return trial.verdict

    def memory(self, backend: JaxBackend, case: BlockCase) -> int:
        return int(backend.worker.with_program("memory", case.program, timeout=self.hang_after))
