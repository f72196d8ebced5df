"""`relume rehearse`: proves that a script resumes exactly."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from relume_tools._cli import terminal
from relume_tools._cli.options import Json, checked_number
from relume_tools._state.wording import listed

_KILLED_BY_SIGNAL = 128


def _checked_run(path: str) -> str:
    if not path or "://" in path:
        raise typer.BadParameter(f"{path!r} is not a local folder; point the script at a new one")
    run = Path(path)
    if run.is_dir() and (held := sorted(entry.name for entry in run.iterdir())):
        raise typer.BadParameter(
            f"{path} is not empty: it already holds {listed(held)}. A rehearsal removes what is "
            "in its folder, so point the script at a new one"
        )
    if not run.is_dir() and (run.exists() or run.is_symlink()):
        raise typer.BadParameter(f"{path} exists and is not a folder; name a new or an empty one")
    return path


def _checked_command(command: list[str]) -> list[str]:
    if shutil.which(command[0]) is None:
        raise typer.BadParameter(
            f"{command[0]!r} is not a program; write the command as in `-- python train.py`"
        )
    return command


def rehearse(
    run: Annotated[
        str,
        typer.Argument(
            metavar="RUN", callback=_checked_run, help="The new folder that the script saves into."
        ),
    ],
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND...", callback=_checked_command, help="What starts the script."
        ),
    ],
    saves: Annotated[int, typer.Option(metavar="N", min=2, help="How many saves to compare.")] = 4,
    timeout: Annotated[
        float,
        typer.Option(metavar="S", callback=checked_number, help="Seconds to wait for each save."),
    ] = 600,
    as_json: Json = False,
) -> int:
    """Kill and restart a script, and compare it with an unbroken run. Exit 1 if they differ."""
    from relume_tools._work.rehearse.launch import Interrupted
    from relume_tools._work.rehearse.script import rehearse_script

    tell = (lambda text: None) if as_json else terminal.say
    try:
        verdict = rehearse_script(Path(run), command, saves=saves, timeout=timeout, tell=tell)
    except Interrupted as signal:
        terminal.complain("error", f"{signal} ended the rehearsal, and the script with it")
        return _KILLED_BY_SIGNAL + signal.number
    if as_json:
        terminal.print_json({"ok": verdict.ok, **asdict(verdict)})
    else:
        for line in str(verdict).split("\n"):
            terminal.say(line)
    return 0 if verdict.ok else 1
