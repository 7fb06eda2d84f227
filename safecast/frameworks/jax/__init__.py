"""JAX: rewrites the StableHLO that is about to be compiled."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safecast.adapter import Adapter, Detach, Guard, Probes
from safecast.frameworks.jax import facts
from safecast.frameworks.jax.vocabulary import VOCABULARY

if TYPE_CHECKING:
    from safecast.compare.referee import Compares, Referee
    from safecast.conformance.sweep.measure import Sweep, Sweeps
    from safecast.diagnose.backend import Backend
    from safecast.hunt.generator import Generator, Hunts
    from safecast.record.writer import Records, Writer
    from safecast.self_check.check import SelfCheck, SelfChecks


class JaxAdapter(Adapter):
    name, distribution, version_module = "jax", "jaxlib", "jaxlib.version"
    vocabulary = VOCABULARY
    devices = ("cpu", "cuda")
    out_of_reach = "TPU programs; executables compiled before install(), or deserialised"
    preload = f"{__name__}.guard.probe"
    describe = staticmethod(facts.describe)
    gpu_flags = staticmethod(facts.gpu_flags)

    def attach(self, guard: Guard) -> Detach:
        from safecast.frameworks.jax.guard import hook

        return hook.attach(guard)

    def probes(self) -> Probes:
        from safecast.frameworks.jax.guard import probe

        return probe

    def rank(self) -> int | None:
        from safecast.frameworks.jax import private

        return private.rank()

    def check_programs(self, self_check: SelfCheck) -> Detach:
        from safecast.frameworks.jax.self_check import check_programs

        return check_programs(self_check)

    def backend_type(self) -> type[Backend[Any]]:
        from safecast.frameworks.jax.diagnose.backend import JaxBackend

        return JaxBackend

    def record(self, writer: Writer) -> None:
        from safecast.frameworks.jax.recording.recorder import attach

        attach(self, writer)

    def referee(self) -> Referee:
        from safecast.frameworks.jax.recording import referee

        return referee

    def generator_type(self) -> type[Generator[Any]]:
        from safecast.frameworks.jax.hunt.generator import JaxGenerator

        return JaxGenerator

    def sweep(self) -> Sweep:
        from safecast.frameworks.jax import sweep

        return sweep


ADAPTER = JaxAdapter()
if TYPE_CHECKING:  # mypy holds it to each protocol
    _: tuple[SelfChecks, Hunts, Sweeps, Records, Compares] = (ADAPTER,) * 5
