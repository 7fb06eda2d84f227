"""From a failing program to a rule: record, judge, shrink, try remedies, write it all down.

Only `recorder` (in the user's process) and `compiler` and `reader` (in a sandbox) import jax.
"""
