"""The sweep: small programs, compiled unguarded and guarded, and judged by the reference."""
