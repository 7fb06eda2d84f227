"""From a failing program to a rule: record, judge, shrink, try remedies, write it all down.

Knows no framework: what it needs of one is a `backend.Backend`.
"""
