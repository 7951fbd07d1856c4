"""The `forge` command. It parses, calls the public functions, and prints."""

from forge.cli.commands import main

__all__ = ["main"]
