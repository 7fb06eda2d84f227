"""PyTorch: guards what torch.compile compiles, and the eager kernels that rules name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safecast.adapter import Adapter, Detach, Guard, Probes
from safecast.frameworks.torch import facts
from safecast.frameworks.torch.vocabulary import VOCABULARY

if TYPE_CHECKING:
    from safecast.compare.referee import Compares, Referee
    from safecast.conformance.sweep.measure import Sweep, Sweeps
    from safecast.diagnose.backend import Backend
    from safecast.hunt.generator import Generator, Hunts
    from safecast.record.writer import Records, Writer
    from safecast.self_check.check import SelfCheck, SelfChecks


class TorchAdapter(Adapter):
    name, distribution, version_module = "torch", "torch", "torch.version"
    vocabulary = VOCABULARY
    devices = ("cpu", "cuda")
    out_of_reach = "backends other than Inductor; for rules, Dynamo's own tracing"
    describe = staticmethod(facts.describe)

    def attach(self, guard: Guard) -> Detach:
        from safecast.frameworks.torch.guard import hook

        return hook.attach(guard)

    def probes(self) -> Probes:
        from safecast.frameworks.torch.guard import probe

        return probe

    def rank(self) -> int | None:
        from safecast.frameworks.torch import private

        return private.rank()

    def check_programs(self, self_check: SelfCheck) -> Detach:
        from safecast.frameworks.torch.self_check import check_programs

        return check_programs(self_check)

    def backend_type(self) -> type[Backend[Any]]:
        from safecast.frameworks.torch.diagnose.backend import TorchBackend

        return TorchBackend

    def record(self, writer: Writer) -> None:
        from safecast.frameworks.torch.recording.recorder import attach

        attach(self, writer)

    def referee(self) -> Referee:
        from safecast.frameworks.torch.recording import referee

        return referee

    def generator_type(self) -> type[Generator[Any]]:
        from safecast.frameworks.torch.hunt.generator import TorchGenerator

        return TorchGenerator

    def sweep(self) -> Sweep:
        from safecast.frameworks.torch import sweep

        return sweep


ADAPTER = TorchAdapter()
if TYPE_CHECKING:  # mypy holds it to each protocol
    _: tuple[SelfChecks, Hunts, Sweeps, Records, Compares] = (ADAPTER,) * 5
