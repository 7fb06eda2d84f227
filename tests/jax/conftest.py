import re
from pathlib import Path

import jax
import pytest

from safecast import table
from safecast.adapter import vocabularies


@pytest.fixture
def shipped_text():
    """`shipped_text(id)` is a rule file that holds just that shipped rule."""

    def text_of(name):
        source = Path(table.load(vocabularies()).rules[name].source).read_text()
        head, *rules = re.split(r"(?=\[\[rule\]\])", source)
        return head + next(rule for rule in rules if f'id = "{name}"' in rule)

    return text_of


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
