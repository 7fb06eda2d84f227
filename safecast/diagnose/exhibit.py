"""A shrunken fault, with all that its documents need, so that writing them takes no compiler."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from typing import Any

from safecast.diagnose.bench import Bench, Fault
from safecast.diagnose.examiner import second_opinions
from safecast.diagnose.judge import Bounded
from safecast.diagnose.literals import Array, period
from safecast.diagnose.shrink_data import holds_users_data

_VERBS = {
    "wrong result": "gives a wrong result",
    "crash": "kills the process",
    "hang": "hangs",
    "error": "raises an error in XLA",
}


@dataclass(frozen=True)
class Exhibit:
    fault: Fault
    text: str
    expected: list[Bounded]
    opinions: dict[str, str]
    is_private: bool
    """It fails only on numbers of the user's."""
    flags: str
    options: dict[str, Any]

    @classmethod
    def of(cls, bench: Bench, fault: Fault) -> Exhibit:
        case, is_wrong = fault.case, fault.failure.kind == "wrong result"
        return cls(
            fault,
            bench.call("pretty", case.program.text()),
            bench.judge(case).expected,
            second_opinions(bench, case) if is_wrong else {},
            holds_users_data(case),
            " ".join(
                flag for flag in bench.flags.split() if os.sep not in flag and "dump" not in flag
            ),
            {
                name: value
                for name, value in bench.options
                if os.sep not in str(value) and "dump" not in name
            },
        )

    @property
    def op_names(self) -> list[str]:
        return [op.name for op in self.fault.case.program.walk() if op.name != "constant"]

    @property
    def rule_id(self) -> str:
        names = "-".join(dict.fromkeys(self.op_names[-3:])).replace("_", "-")
        return f"local-{names or 'constant'}-{hashlib.sha256(self.text.encode()).hexdigest()[:4]}"

    @property
    def symptom(self) -> str:
        ops = self.fault.case.program.walk()
        dtypes = dict.fromkeys(v.type.dtype for op in ops for v in (*op.operands[:1], *op.results))
        chain = " then ".join(self.op_names[-5:]) or "a constant"
        return f"{chain} on {', '.join(dtypes)} {_VERBS[self.fault.failure.kind]}."

    @property
    def detail(self) -> str:
        """XLA's messages may name files."""
        return re.sub(r"(?<![\w)>])/[^\s\"']+/[^\s\"']+", "<path>", self.fault.failure.detail)


def as_list(array: Array) -> list[Any]:
    """Python values that fill the array when repeated. Complex numbers become strings."""
    repeated, dtype = period(array), array.dtype.name
    kind: Any = bool if dtype == "bool" else int if "int" in dtype else float
    return [str(complex(x)) if dtype.startswith("complex") else kind(x) for x in repeated] or [0]
