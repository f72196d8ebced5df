import pytest
import typer.main

from relume_tools._cli import app


def command_lines(command, line=""):
    yield line
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(subcommand, f"{line} {name}".strip())


@pytest.mark.parametrize("line", list(command_lines(typer.main.get_command(app))))
def test_no_flag_is_shown_with_a_value(ok, line):
    text = ok(*line.split(), "--help").out
    assert "Show this message" in text and "<bool>" not in text


def test_only_an_option_that_takes_a_value_shows_one(ok):
    rows = [line.strip("│| ").split() for line in ok("convert", "--help").out.splitlines()]
    after = {row[0]: row[1] for row in rows if len(row) > 1}
    assert (after["--only"], after["--overwrite"]) == ("PREFIX", "Replace")
