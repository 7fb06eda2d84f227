"""Recordings: every call of a run, as data. docs/numbers-changed.md describes the format."""
