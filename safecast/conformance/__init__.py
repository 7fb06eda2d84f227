"""Measures compilers: probes, the exact reference and the sweep. The guard never imports this."""
