"""Puts the commands together, and turns their errors into one line and an exit code."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import relume
from relume_tools._cli import terminal
from relume_tools._cli.commands import lora
from relume_tools._cli.help import Command, Group

_COMMANDS = (
    "inspect",
    "ls",
    "verify",
    "stats",
    "diff",
    "convert",
    "export",
    "average",
    "clean",
    "copy",
    "rewind",
    "prune",
    "rehearse",
    "backends",
    "conformance",
)
"""In the order of `--help`. Each is the function NAME of the module `commands/NAME.py`.

A command returns its exit code, or None for 0.
"""

app = typer.Typer(
    cls=Group,
    help="Look into checkpoints of any format, convert them, and look after runs.",
    epilog="Exit codes: 0 for success, 1 for a finding or a bad file, 2 for wrong usage.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in _COMMANDS:
    _module = import_module(f"relume_tools._cli.commands.{_name}")
    app.command(cls=Command)(getattr(_module, _name))
app.add_typer(lora.group, name="lora")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        terminal.say(f"relume {version('relume')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    terminal.complain("warning", message)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and give its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    names_no_command = words in ([], ["lora"])
    if names_no_command:
        words.append("--help")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            code = app(words, prog_name="relume", standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "relume"
        terminal.complain("error", f"{error.format_message().rstrip('.')}. See `{command} --help`.")
        return 2
    except (relume.Error, OSError) as error:
        terminal.complain("error", error)
        return 1
    except MemoryError as error:
        terminal.complain("error", f"out of memory: {error}")
        return 1
    return 2 if names_no_command else int(code or 0)
