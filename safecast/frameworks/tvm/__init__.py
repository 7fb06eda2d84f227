"""Apache TVM: rewrites each PrimFunc before the lowering pipeline sees it."""

from safecast.frameworks import Framework
from safecast.table import AttributeSpec, OpSpec, RemedySpec, Vocabulary

_OPS = frozenset({"shift_left", "shift_right"})
_INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

FRAMEWORK = Framework(
    name="tvm",
    distribution="apache-tvm",
    version_module="tvm",
    vocabulary=Vocabulary(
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
    ),
)
