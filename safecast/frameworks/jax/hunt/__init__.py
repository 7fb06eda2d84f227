"""JAX's programs for `hunt`.

A program is drawn while JAX traces it, so it is valid and has the forms that users' programs
have. It is kept as the `Block` that was lowered. All but `generator` run in a sandbox.
"""
