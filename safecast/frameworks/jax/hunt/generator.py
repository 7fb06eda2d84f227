"""The `Generator`."""

from __future__ import annotations

import random

from safecast.diagnose.backend import Backend
from safecast.diagnose.model import Failure, Inconclusive
from safecast.frameworks.jax.diagnose.bench import Bench
from safecast.frameworks.jax.diagnose.judge import unconfirmed_count
from safecast.frameworks.jax.diagnose.program import Block, BlockCase
from safecast.frameworks.jax.vocabulary import RESHAPING
from safecast.hunt.generator import Generator, Specimen

_SOURCES = "safecast.frameworks.jax.hunt.sources"
_OPEN_SHARE = 0.5


class JaxGenerator(Generator[Block]):
    hang_after = 15.0
    incidental_ops = frozenset({*RESHAPING, "broadcast_in_dim", "transpose"})

    def draw(self, source: str, seed: str) -> Specimen[Block]:
        rule_id, probe = "", None
        if source == "probes":
            chance = random.Random(f"probe {seed}")
            rule = chance.choice(self.rules)
            rule_id, probe = rule.id, dict(chance.choice(rule.probes))
        case, name = self.session.call(
            f"{_SOURCES}:draw", source, seed, probe, timeout=60, preload=_SOURCES
        )
        return Specimen(case, rule_id or name)

    def test(self, backend: Backend[Block], case: BlockCase) -> Failure | None:
        trial = Bench.of(backend).trial(case)
        if trial.failure and "incompatible with mesh_shape" in trial.failure.detail:
            raise Inconclusive("JAX cannot name the uneven sharding of its result")
        if trial.failure is None and trial.outputs is not None:
            pairs = zip(trial.expected, trial.outputs, strict=True)
            if all(
                unconfirmed_count(b, x, or_bounded=True) > _OPEN_SHARE * x.size for b, x in pairs
            ):
                raise Inconclusive("the judge has no useful bound on most of its results")
        return trial.failure

    def memory(self, backend: Backend[Block], case: BlockCase) -> int:
        return int(Bench.of(backend).with_program("memory", case.program, timeout=self.hang_after))
