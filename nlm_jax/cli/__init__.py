"""The `nlm` command: argument parsing and printing, nothing else."""

from nlm_jax.cli.commands import main

__all__ = ["main"]
