"""Which failures count as one. Equal keys are one group, and only its first is diagnosed."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Sequence

from safecast.diagnose.backend import OpSummary
from safecast.judge import Verdict

_WORDS_KEPT = 10
# The first that fits. A compiler takes another road for each family, and one road within it.
_FAMILIES = {
    "int2": r"u?int2",
    "int4": r"u?int4",
    "int8": r"u?int8",
    "tiny float": r"float[468]_.*",
    "half": r"b?float16",
    "complex": r"complex.*",
    "float": r"float.*",
    "": r".*",
}


def key_of_message(failure: Verdict) -> str | None:
    """For a failure whose message names its cause, so that it need not be shrunk to be known."""
    is_telling = failure.kind == "error" or (failure.kind == "crash" and ": " in failure.detail)
    if not is_telling:
        return None
    words = [word for word in failure.detail.split() if not re.search(r"[\d%/]", word)]
    return _key(failure.kind, *words[:_WORDS_KEPT])


def key_of_ops(failure: Verdict, outline: Sequence[OpSummary], incidental: Collection[str]) -> str:
    """For a shrunken program."""
    names = {op.name for op in outline}
    families = {_family(dtype) for op in outline for dtype in op.dtypes}
    rarest = min(families, key=list(_FAMILIES).index, default="")
    return _key(failure.kind, rarest, *sorted(names.difference(incidental) or names))


def key_of_harm(kind: str, rules: Collection[str]) -> str:
    return _key("harm", kind, *sorted(rules))


def _family(dtype: str) -> str:
    return next(name for name, pattern in _FAMILIES.items() if re.fullmatch(pattern, dtype))


def _key(*words: str) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]
