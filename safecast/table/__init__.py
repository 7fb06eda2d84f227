"""Loads, validates, selects and matches rules. Imports no framework and looks at no host."""

from safecast.table.load import Table, load, read_file
from safecast.table.model import DYNAMIC, Condition, Facts, Pattern, Remedy, Rule, TensorType
from safecast.table.ranges import Range, parse_version
from safecast.table.select import why_unaffected
from safecast.table.vocabulary import AttributeSpec, OpSpec, RemedySpec, Vocabulary

__all__ = [
    "DYNAMIC",
    "AttributeSpec",
    "Condition",
    "Facts",
    "OpSpec",
    "Pattern",
    "Range",
    "Remedy",
    "RemedySpec",
    "Rule",
    "Table",
    "TensorType",
    "Vocabulary",
    "load",
    "parse_version",
    "read_file",
    "why_unaffected",
]
