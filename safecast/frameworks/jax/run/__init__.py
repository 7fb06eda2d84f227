"""Runs a program in other ways, and judges it. The self-check, verify and hunt share this."""
