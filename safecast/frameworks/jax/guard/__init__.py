"""JAX's rules at work: the hook, the remedies and the probes."""
