"""Commands and flags."""

from keepwarm.cli.app import main

__all__ = ["main"]
