"""The second line of defence: which calls are checked, and what follows from a verdict.

An adapter that supports it has a part `self_check` with `check_programs(checker)`. That is called
after the hook's `attach`, and returns what undoes it. For each program that is compiled, it asks
the `Checker` for a `Watch`. Running the program plainly, comparing and judging are its own work.
"""
