"""Corrects `--help`: typer shows a flag as `--overwrite <bool>`, though it takes no value."""

from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption


def _hide_values_of_flags(command: TyperCommand | TyperGroup, context: Any) -> None:
    # These include `--help` itself, which no function of ours declares.
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""


class Command(TyperCommand):
    """A command whose help shows no value after a flag."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_values_of_flags(self, ctx)
        super().format_help(ctx, formatter)


class Group(TyperGroup):
    """A group of commands whose own help shows no value after a flag."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_values_of_flags(self, ctx)
        super().format_help(ctx, formatter)
