"""Brings data from elsewhere into this installation.

`litellm` and `slurm` each read their source into a `Wanted`, and `run` takes that through the `steps`.
"""
