"""What the matcher sees of a program, whatever the framework."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from safecast.table.model import TensorType

UNKNOWN = "?"
"""For an attribute that cannot be worked out, or the name of an op that the adapter cannot
classify. It passes every test, so that giving up never counts as healthy. Such an op may lie
anywhere within a pattern, but is never the one that a remedy is applied to."""

Attribute = Sequence[float | str]
"""Numbers, or words in lower case; empty if the op has no such attribute."""


class GraphView(Protocol):
    """Ops and values are the framework's own objects, and need only be hashable."""

    @property
    def ops(self) -> Iterable[Any]: ...

    def name(self, op: Any) -> str: ...

    def operands(self, op: Any) -> Sequence[Any]: ...

    def results(self, op: Any) -> Sequence[Any]: ...

    def producer(self, value: Any) -> Any:
        """None for an input."""

    def aliases(self, value: Any) -> Sequence[Any] | None:
        """The values that it may be once the compiler has removed what it can. A pattern looks
        at those too. They have its dtype and size."""

    def type_of(self, value: Any) -> TensorType: ...

    def attribute(self, op: Any, name: str) -> Attribute: ...

    def line(self, op: Any) -> str | None:
        """In the user's source, as "file.py:12"."""


@dataclass(frozen=True)
class SingleOp:
    """The `GraphView` of one call. Its values are the result, 0, and the operands from 1."""

    op: str
    result: TensorType
    inputs: Sequence[TensorType] = ()
    attributes: Mapping[str, Attribute] = field(default_factory=dict)

    @property
    def ops(self) -> Iterable[Any]:
        return (self.op,)

    def name(self, op: Any) -> str:
        return self.op

    def operands(self, op: Any) -> Sequence[Any]:
        return range(1, len(self.inputs) + 1)

    def results(self, op: Any) -> Sequence[Any]:
        return (0,)

    def producer(self, value: Any) -> Any:
        return None if value else self.op

    def aliases(self, value: Any) -> Sequence[Any] | None:
        return None

    def type_of(self, value: Any) -> TensorType:
        found: TensorType = self.inputs[value - 1] if value else self.result
        return found

    def attribute(self, op: Any, name: str) -> Attribute:
        return self.attributes.get(name, ())

    def line(self, op: Any) -> str | None:
        return None
