"""The installed guard: its switches, its decisions, and its way into child processes."""
