"""The `Generator`."""

from __future__ import annotations

import random

from safecast.frameworks.torch.diagnose.backend import TorchBackend
from safecast.frameworks.torch.run.worker import Worker
from safecast.guard.settings import Settings
from safecast.hunt.generator import GeneratedCase, Generator


class TorchGenerator(Generator[TorchBackend]):
    hang_after = 40.0
    incidental_ops = frozenset({"getitem", "view", "reshape", "unsqueeze", "transpose", "permute"})
    cache_variable = "TORCHINDUCTOR_CACHE_DIR"

    def draw(self, source: str, seed: str) -> GeneratedCase:
        rule_id, probe = "", None
        probes = [(r.id, dict(p)) for r in self.rules for p in r.probes if "program" in p]
        if source == "probes" and probes:
            rule_id, probe = random.Random(f"probe {seed}").choice(probes)
        worker = Worker(self.session, Settings(disable_all=True))
        case, name = worker.call("hunt.sources:draw", source, seed, probe)
        return GeneratedCase(case, rule_id or name)
