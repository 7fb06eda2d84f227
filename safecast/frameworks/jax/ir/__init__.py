"""Reads and writes StableHLO, in ways that work on every jaxlib."""
