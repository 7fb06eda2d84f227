"""The second line of defence: which calls are checked, by what, and what follows from a verdict.

For each program that is compiled, an adapter asks `SelfCheck` for a `ProgramCheck`, and asks that
at each call whether a check is due. If so, it hands over its judges, cheapest first, and the
variants in which it can run the program. The check goes through the judges until one has a verdict.
If that is "wrong", it goes through the variants until one is right, tells the adapter to use it,
remembers it for later processes, and warns or raises as the mode says.

The adapter picks the moment. JAX's programs and PyTorch's kernels are judged after the real call.
PyTorch's graphs and traces are judged before it, so that autograd sees one ordinary call.
"""
