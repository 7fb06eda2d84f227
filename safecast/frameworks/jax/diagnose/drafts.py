"""The remedies to try on a shrunken program, narrowest first, and the patterns to key them to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from safecast.diagnose.backend import Draft
from safecast.frameworks.jax.diagnose import causes
from safecast.frameworks.jax.ir.dtypes import bits, is_float
from safecast.frameworks.jax.run import switches
from safecast.frameworks.jax.run.program import Block, Op, Value
from safecast.frameworks.jax.run.worker import Worker
from safecast.frameworks.jax.vocabulary import CONTROL_FLOW, ELEMENTWISE, MOVEMENT, VOCABULARY

Keys = dict[str, Any]

# What an attribute holds in an everyday op. Anything else is likely to be part of the fault.
_USUAL = {
    **dict.fromkeys(("edge_padding_high", "edge_padding_low", "interior_padding", "padding"), 0),
    **dict.fromkeys(("base_dilations", "lhs_dilation", "rhs_dilation", "window_dilations"), 1),
}
_FEEDABLE = VOCABULARY.ops.keys() - set(CONTROL_FLOW)
_EVERYDAY_DTYPES = {"bool", "int32", "int64", "float32", "float64"}
_NOTABLE_SIZE, _NOTABLE_RANK, _NOTABLE_OPERANDS, _DEEPEST = 256, 5, 8, 5

GENERIC_REMEDIES = (
    "convert-through-float32", "widen", "operand-barrier", "result-barrier", "operand-fence",
    "round-result", "disguise-operands", "disguise-reducer", "isolate", "compile-options",
    "disable-passes",
)  # fmt: skip
BREADTHS = ("chain", "chain of any size", "chain through other ops", "op", "any such op")


class _Candidate(NamedTuple):
    remedy: Mapping[str, Any]
    anchors: tuple[Op, ...]
    """The ops that the rule is to match."""
    is_plain: bool = False


def drafts(worker: Worker, program: Block, probe: Mapping[str, Any]) -> Iterator[list[Draft]]:
    for remedy, anchors, is_plain in _candidates(worker, program):
        matches = [_patterns(program, anchors, breadth) for breadth in BREADTHS]
        for pattern in (pattern for match in matches for pattern in match):
            needs: Keys = dict(VOCABULARY.remedies[remedy["name"]].preconditions)
            if program.mesh:  # shrinking has tried it on one device
                needs["partitioned"] = True
            if needs:
                pattern["attrs"] = {**pattern.get("attrs", {}), **needs}
        distinct = (match for n, match in enumerate(matches) if match not in matches[:n])
        yield [Draft(remedy, match, probe, is_plain) for match in distinct]


def _candidates(worker: Worker, program: Block) -> Iterator[_Candidate]:
    listed = set(program.walk())
    ops = [op for op in program.walk(bodies=True) if op in listed or op.name in CONTROL_FLOW]
    ops = [op for op in reversed(ops) if op.name in VOCABULARY.ops and op.name != "constant"]
    if not ops:
        return
    narrow = [op for op in ops if op.name in VOCABULARY.remedies["widen"].ops and _is_narrow(op)]
    for op in narrow:
        yield _Candidate(
            {"name": "convert-through-float32" if op.name == "convert" else "widen"}, (op,)
        )
        if op.name == "convert":
            yield _Candidate({"name": "widen"}, (op,))
    if len(narrow) > 1:
        yield _Candidate({"name": "widen"}, tuple(narrow))
    yield from (_Candidate({"name": "round-result"}, (op,)) for op in ops if _may_be_fused(op, ops))
    yield from _on_operands("operand-barrier", ops)
    yield from (_Candidate({"name": "result-barrier"}, (op,)) for op in ops)
    reductions = (op for op in ops if op.name in VOCABULARY.remedies["disguise-reducer"].ops)
    yield from (_Candidate({"name": "disguise-reducer"}, (op,)) for op in reductions)
    yield from _on_operands("operand-fence", ops)
    yield from _on_operands("disguise-operands", ops)
    yield from (_Candidate({"name": "isolate"}, (op,)) for op in ops)
    root = _most_telling(ops)
    yield from _options(worker, switches.SWITCHES, root)
    for name in causes.acting_passes(worker, program):
        if name != "shardy-xla":  # without it, a program that states a sharding within fails
            yield _Candidate({"name": "disable-passes", "passes": [name]}, (root,))
    yield from _options(worker, switches.LAST_RESORTS, root)
    # No flag helps where an op's own lowering is wrong, but another way to write the op may.
    for name, spec in VOCABULARY.remedies.items():
        if name not in GENERIC_REMEDIES and not spec.required:
            yield from (
                _Candidate({"name": name}, (op,))
                for op in ops
                if op.name in (spec.ops or VOCABULARY.ops)
            )
    for options in causes.plain_compiles(worker):
        yield _Candidate({"name": "compile-options", "options": options}, (root,), is_plain=True)


def _may_be_fused(op: Op, ops: Sequence[Op]) -> bool:
    """A product that a later addition may take unrounded."""
    is_product = op.name in ("divide", "multiply", "square") and is_float(op.results[0].type.dtype)
    return is_product and any(other.name in ("add", "subtract") for other in ops)


def _most_telling(ops: Sequence[Op]) -> Op:
    """An option changes a whole program, so it is keyed to an op that few programs hold."""
    if ops[0].name not in CONTROL_FLOW:
        return ops[0]
    unusual = (op for op in ops if op.name not in CONTROL_FLOW and not _is_everyday(op))
    return next(unusual, ops[0])


def _is_everyday(op: Op) -> bool:
    dtypes = {value.type.dtype for value in (*op.operands, *op.results)}
    return op.name in (*ELEMENTWISE, *MOVEMENT) and dtypes <= _EVERYDAY_DTYPES


def _on_operands(name: str, ops: Sequence[Op]) -> Iterator[_Candidate]:
    for op in ops:
        for position in range(len(op.operands)) if 1 < len(op.operands) < 4 else ():
            yield _Candidate({"name": name, "operands": [position]}, (op,))
        if op.operands:
            yield _Candidate({"name": name}, (op,))


def _options(worker: Worker, options: Iterable[switches.Option], root: Op) -> Iterator[_Candidate]:
    for option in options:
        if worker.accepts(option):
            yield _Candidate({"name": "compile-options", "options": dict([option])}, (root,))


def _is_narrow(op: Op) -> bool:
    return any(1 < bits(value.type.dtype) < 32 for value in (*op.operands, *op.results))


def _patterns(program: Block, anchors: Sequence[Op], breadth: str) -> list[Keys]:
    describer = _Describer(program.producers(), BREADTHS.index(breadth))
    found = [describer.op(op, op.results[0], 1) for op in anchors]
    if len(anchors) == 1 and describer.is_narrower_than("op"):
        found[0].update(describer.use(anchors[0], program))
    if breadth != BREADTHS[-1]:
        for op, pattern in zip(anchors, found, strict=True):
            if outer := _enclosing(program, op):
                pattern["attrs"] = {**pattern.get("attrs", {}), "inside": outer.name}
    return found


def _enclosing(program: Block, op: Op) -> Op | None:
    outers = (outer for outer in program.walk() if outer.name in CONTROL_FLOW)
    return next((outer for outer in outers if any(op in r.ops for r in outer.regions)), None)


@dataclass(frozen=True)
class _Describer:
    producers: Mapping[Value, Op]
    breadth: int

    def is_narrower_than(self, breadth: str) -> bool:
        return self.breadth < BREADTHS.index(breadth)

    def op(self, op: Op, result: Value, depth: int) -> Keys:
        pattern = {"op": op.name, **self._type(result)}
        if self.is_narrower_than("any such op"):
            if attrs := _notable_attrs(op):
                pattern["attrs"] = attrs
            operands = [self._operand(value, depth + 1) for value in op.operands[:4]]
            if op.name in CONTROL_FLOW:  # shrinking has changed the positions
                operands = [operand for operand in operands if "op" in operand]
                pattern.update({"any_operand": operands[0]} if operands else {})
            elif operands:
                pattern["operands"] = operands
        return pattern

    def use(self, op: Op, program: Block) -> Keys:
        """The last op that takes its result, without which the rule would fire far more widely."""
        users = (
            other for other in reversed(list(program.walk())) if op.results[0] in other.operands
        )
        user = next((u for u in users if u.name in _FEEDABLE), None)
        if user is None:
            return {}
        # What made the op is in the rule already.
        others = {value: maker for value, maker in self.producers.items() if maker is not op}
        pattern = replace(self, producers=others).op(user, user.results[0], 2)
        if not self.is_narrower_than("chain through other ops"):
            pattern["through"] = ["elementwise", "movement"]
        return {"feeds": pattern}

    def _operand(self, value: Value, depth: int) -> Keys:
        op = self.producers.get(value)
        is_opaque = op is None or op.name in CONTROL_FLOW or op.name not in VOCABULARY.ops
        if op is None or is_opaque or depth > _DEEPEST or not self.is_narrower_than("op"):
            return self._type(value)
        pattern = self.op(op, value, depth)
        if not self.is_narrower_than("chain through other ops"):
            pattern["through"] = ["elementwise", "movement"]
        elif op.name == "constant" and value.type.shape:
            pattern = {"op": "constant", "through": ["reshaping", "convert"]}
        return pattern

    def _type(self, value: Value) -> Keys:
        pattern: Keys = {"dtype": value.type.dtype}
        if self.is_narrower_than("chain of any size"):
            if value.type.size >= _NOTABLE_SIZE:  # shrinking could not get below it
                pattern["size"] = f">={1 << value.type.size.bit_length() - 1}"
            if len(value.type.shape) >= _NOTABLE_RANK:
                pattern["rank"] = f">={_NOTABLE_RANK}"
        return pattern


def _notable_attrs(op: Op) -> Keys:
    attrs: Keys = {}
    for name, usual in _USUAL.items():
        numbers = op.integers(name, [usual]) or [usual]
        if min(numbers) < usual or max(numbers) > usual:
            attrs[name] = f"<{usual}" if min(numbers) < usual else f">{usual}"
    for name in ("comparison_direction", "call_target_name"):
        if op.word(name).isidentifier():
            attrs[name] = op.word(name).lower()
    if op.name.startswith("reduce") and op.regions and len(op.regions[0].ops) == 1:
        attrs["reducer"] = op.regions[0].ops[0].name
    if len(op.operands) >= _NOTABLE_OPERANDS and op.name not in CONTROL_FLOW:
        attrs["operand_count"] = f">={_NOTABLE_OPERANDS}"
    return attrs
