"""For each result of a program, the roundings that lead to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from safecast.frameworks.jax.ir.dtypes import bits, is_complex, is_float, may_use_tf32, type_of
from safecast.frameworks.jax.ir.graph import CALLEE_ATTRS
from safecast.frameworks.jax.ir.ops import attribute, body_ops, name_of
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW, ELEMENTWISE, tagged

FORMATS = ("", "float64", "float32", "float16", "bfloat16")
"""From none to the coarsest. Narrower ones round as bfloat16 does."""
_NEVER_ROUND = {*tagged("exact", "predicate", "annotation", "structure"), *CONTROL_FLOW} | {
    "ceil", "floor", "round_nearest_afz", "round_nearest_even", "sign", "optimization_barrier",
}  # fmt: skip
_NEVER_CANCEL = set(ELEMENTWISE) - {"add", "subtract", "fma", "remainder"}


class Rounding(NamedTuple):
    coarseness: int = 0
    """The place in `FORMATS`."""
    may_cancel: bool = False
    """A small element may then bear the error of large ones."""

    @property
    def dtype(self) -> str:
        return FORMATS[self.coarseness]


def coarseness_of(dtype: str) -> int:
    dtype = {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)
    return 0 if not is_float(dtype) else FORMATS.index(dtype if bits(dtype) >= 16 else "bfloat16")


def roundings_of(module: ir.Module, device: str = "cpu") -> list[Rounding]:
    """Of its tensor results."""
    walk = _Walk(module, device)
    region = walk.functions["main"].regions[0]
    found = walk.region(region, [Rounding()] * len(region.blocks[0].arguments), {})
    results = body_ops(region)[-1].operands
    return [own for own, result in zip(found, results, strict=True) if type_of(result).dtype]


def _joined(roundings: Sequence[Rounding]) -> Rounding:
    return (
        Rounding(*map(max, zip(Rounding(), *roundings, strict=True))) if roundings else Rounding()
    )


class _Walk:
    def __init__(self, module: ir.Module, device: str) -> None:
        self._device = device
        functions = (op for op in body_ops(module.operation.regions[0]) if op.name == "func.func")
        self.functions = {ir.StringAttr(op.attributes["sym_name"]).value: op for op in functions}
        self._calls: dict[Any, list[Rounding]] = {}
        self._dtypes: dict[Any, str] = {}

    def region(
        self, region: ir.Region, given: Sequence[Rounding], known: dict[Any, Rounding]
    ) -> list[Rounding]:
        known.update(zip(region.blocks[0].arguments, given, strict=True))
        *ops, end = body_ops(region)
        for op in ops:
            found = self._op(op, [known[x] for x in op.operands], known)
            known.update(zip(op.results, found, strict=True))
        return [known[x] for x in end.operands]

    def _op(self, op: Any, given: list[Rounding], known: dict[Any, Rounding]) -> list[Rounding]:
        name = name_of(op)
        if name in CALLEE_ATTRS:
            callee = ir.FlatSymbolRefAttr(op.attributes[CALLEE_ATTRS[name]]).value
            if (key := (callee, *given)) not in self._calls:
                self._calls[key] = self.region(self.functions[callee].regions[0], given, {})
            return self._calls[key]
        if name == "optimization_barrier":
            return given
        while name == "while":
            (turns,), stepped = (self.region(region, given, known) for region in op.regions)
            if given == (given := [_joined([turns, *x]) for x in zip(given, stepped, strict=True)]):
                return given
        rounding = _joined([*given, self._own(op, name)])
        for region in op.regions:
            inner = [rounding] * len(region.blocks[0].arguments)
            rounding = _joined([rounding, *self.region(region, inner, known)])
        return [rounding] * len(op.results)

    def _own(self, op: Any, name: str) -> Rounding:
        if name in _NEVER_ROUND or (len(op.regions) and name not in ("all_reduce", "scatter")):
            return Rounding()  # its body does the arithmetic
        dtypes = [self._dtype(x) for x in (*op.operands, *op.results)]
        if name == "convert" and (dtypes[0] == "bool" or _holds(*dtypes)):
            return Rounding()
        if name == "reduce_precision":
            return Rounding(len(FORMATS) - 1)
        coarseness = max(map(coarseness_of, dtypes[1:] if name == "convert" else dtypes), default=0)
        if may_use_tf32(self._device, name, dtypes, lambda: str(attribute(op, "precision_config"))):
            coarseness = max(coarseness, FORMATS.index("float16"))  # which has as many digits
        may_cancel = name not in _NEVER_CANCEL or any(map(is_complex, dtypes))
        return Rounding(coarseness, may_cancel and coarseness > 0)

    def _dtype(self, value: Any) -> str:
        if (key := value.type) not in self._dtypes:
            self._dtypes[key] = type_of(value).dtype
        return self._dtypes[key]


def _holds(source: str, target: str) -> bool:
    return is_float(source) and is_float(target) and bits(target) > max(bits(source), 16)
