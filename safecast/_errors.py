"""What safecast raises and warns. Every layer may import this."""

from __future__ import annotations

from collections.abc import Iterable


class SafecastError(Exception):
    """A bad setting, rule file or request."""


class KnownFaultError(SafecastError):
    """The program would meet a known compiler fault, and it is not being cured."""


class SafecastWarning(RuntimeWarning):
    """A known fault, or a whole framework, is left unguarded."""


class Inconclusive(Exception):
    """A case is neither right nor wrong. The message says why, for the user."""


def printable(text: str) -> str:
    """For text from a rule file, whose control characters would reach the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def unknown(kind: str, word: str, valid: Iterable[str]) -> str:
    """The message for a word outside its vocabulary, with the nearest valid one."""
    import difflib

    choices = sorted(valid)
    completions = [choice for choice in choices if choice.startswith(word)]
    nearest = difflib.get_close_matches(word[:100], completions or choices, n=1, cutoff=0)
    advice = f"the nearest valid one is {nearest[0]!r}" if nearest else "none is valid here"
    return f"unknown {kind} {word[:100]!r}; {advice}"


def first_line(message: object, most: int = 200) -> str:
    return str(message).strip().partition("\n")[0][:most]


def error_summary(error: BaseException) -> str:
    """Its type and first line. Dynamo wraps a compiler's error, and the inner one is meant."""
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {first_line(cause)}"
