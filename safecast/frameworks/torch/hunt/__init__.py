"""PyTorch's programs for `hunt`.

A program is written in the language of probes, and each line is run uncompiled as it is drawn, so
it is valid. All but `generator` run in a sandbox.
"""
