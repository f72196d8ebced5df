"""The `relume` command. Only this package knows of typer and of the terminal."""

from relume_tools._cli.application import app, main

__all__ = ["app", "main"]
