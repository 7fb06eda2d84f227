"""One progress bar on a terminal, and nothing in a log."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from safecast._errors import printable


class Progress(contextlib.ExitStack):
    def __init__(self, unit: str = "") -> None:
        """Without a unit there is nothing to count, and it shows the time and the latest step."""
        super().__init__()
        self._bar: Any = None
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            # The delay keeps it off the line on which the user's program is about to print.
            form: dict[str, Any] = {
                "bar_format": "[{elapsed}] {desc}",
                "mininterval": 0,
                "delay": 1e-3,
            }
            form = {"unit": f" {unit}"} if unit else form
            self._bar = self.enter_context(
                tqdm(leave=False, dynamic_ncols=True, miniters=0, **form)
            )

    def step(self, words: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(printable(words.strip()), refresh=False)
            self._bar.update(0)

    def count(self, done: int, total: int | None, words: str = "") -> None:
        if self._bar is not None:
            if done > self._bar.n + 1:  # an earlier run's are no part of the rate
                self._bar.initial += done - self._bar.n - 1
            self._bar.total = total
            self._bar.set_postfix_str(printable(words), refresh=False)
            self._bar.update(done - self._bar.n)

    def say(self, words: str) -> None:
        """A line that stays, in a log too."""
        (print if self._bar is None else self._bar.write)(printable(words), file=sys.stderr)
