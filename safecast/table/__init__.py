"""Loads, validates and selects rules. Pure: imports no framework and looks at no host."""

from safecast.table.load import Table, load, read_file
from safecast.table.model import Condition, Facts, Pattern, Remedy, Rule
from safecast.table.ranges import Range, parse_version
from safecast.table.select import why_unaffected
from safecast.table.vocabulary import RemedySpec, Vocabulary

__all__ = [
    "Condition",
    "Facts",
    "Pattern",
    "Range",
    "Remedy",
    "RemedySpec",
    "Rule",
    "Table",
    "Vocabulary",
    "load",
    "parse_version",
    "read_file",
    "why_unaffected",
]
