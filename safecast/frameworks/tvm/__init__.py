"""Apache TVM: rewrites each PrimFunc before the lowering pipeline sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safecast.adapter import Adapter, Detach, Guard, Probes
from safecast.frameworks.tvm import facts
from safecast.table import AttributeSpec, OpSpec, RemedySpec, Vocabulary

if TYPE_CHECKING:
    from safecast.conformance.sweep.measure import Sweep, Sweeps

_OPS = frozenset({"shift_left", "shift_right"})
_INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


class TvmAdapter(Adapter):
    name, distribution, version_module = "tvm", "apache-tvm", "tvm"
    vocabulary = Vocabulary(
        ops=dict.fromkeys(_OPS, OpSpec(operands=2, gives=tuple(_INTEGERS))),
        attrs={"target": AttributeSpec(words=None)},
        pattern_keys=("op", "dtype", "attrs"),
        remedies={"bound-shift-amount": RemedySpec("bound_shift_amount", "a few instructions")},
        probe_required={
            "op": _OPS,
            "dtype": _INTEGERS,
            "values": list[int],
            "amounts": list[int],
            "expect": list[int],
        },
    )
    out_of_reach = "targets other than llvm and c; modules built before install()"
    describe = staticmethod(facts.describe)

    def attach(self, guard: Guard) -> Detach:
        from safecast.frameworks.tvm import hook

        return hook.attach(guard)

    def probes(self) -> Probes:
        from safecast.frameworks.tvm import probe

        return probe

    def sweep(self) -> Sweep:
        from safecast.frameworks.tvm import sweep

        return sweep


ADAPTER = TvmAdapter()
if TYPE_CHECKING:  # mypy holds it to each protocol
    _: Sweeps = ADAPTER
