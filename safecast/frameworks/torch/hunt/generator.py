"""The `Generator`."""

from __future__ import annotations

import random

from safecast.frameworks.torch.diagnose.backend import TorchBackend
from safecast.frameworks.torch.diagnose.program import Program
from safecast.guard.settings import Settings
from safecast.hunt.generator import Generator, Specimen


class TorchGenerator(Generator[Program]):
    hang_after = 40.0
    incidental_ops = frozenset({"getitem", "view", "reshape", "unsqueeze", "transpose", "permute"})
    cache_variable = "TORCHINDUCTOR_CACHE_DIR"

    def draw(self, source: str, seed: str) -> Specimen[Program]:
        rule_id, probe = "", None
        probes = [(r.id, dict(p)) for r in self.rules for p in r.probes if "program" in p]
        if source == "probes" and probes:
            rule_id, probe = random.Random(f"probe {seed}").choice(probes)
        workshop = TorchBackend(self.session, Settings(disable_all=True)).workshop
        case, name = workshop.run(
            "safecast.frameworks.torch.hunt.sources:draw", source, seed, probe
        )
        return Specimen(case, rule_id or name)
