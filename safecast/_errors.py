"""What safecast raises and warns. Every layer may import this."""

from __future__ import annotations

from collections.abc import Iterable


class SafecastError(Exception):
    """A bad setting, rule file or request."""


class KnownFaultError(SafecastError):
    """The program would meet a known compiler fault, and it is not being cured."""


class SafecastWarning(RuntimeWarning):
    """A known fault, or a whole framework, is left unguarded."""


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
