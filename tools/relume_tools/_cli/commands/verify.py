"""`relume verify`: names each damaged file and leaf."""

from typing import TYPE_CHECKING, Annotated

from relume import CorruptError
from relume_tools._cli import terminal
from relume_tools._cli.options import CHECKPOINT_HELP, Json, Trust, path_argument
from relume_tools._state.files import open_newest
from relume_tools._state.wording import plural, short_path, size

if TYPE_CHECKING:
    from relume_tools._work.verify import Findings


def verify(
    path: Annotated[str, path_argument("PATH", CHECKPOINT_HELP)],
    as_json: Json = False,
    trust: Trust = False,
) -> int:
    """Read a whole checkpoint, and name each damaged file and leaf."""
    from relume_tools._work.verify import Findings, examine

    try:
        checkpoint = open_newest(path, trust=trust)
    except CorruptError as error:
        if not as_json:
            raise
        unopened = Findings(
            arrays=0, nbytes=0, damage=[str(error)], damaged_leaves=[], checksums=None
        )
        _print_json(unopened, path=path, format=None)
        return 1
    with checkpoint:
        findings = examine(checkpoint, progress=terminal.progress)
    if as_json:
        _print_json(findings, path=checkpoint.path, format=checkpoint.format)
    else:
        _print_text(findings, path=checkpoint.path, format=checkpoint.format)
    return 1 if findings.damage else 0


def _print_json(findings: "Findings", *, path: str, format: str | None) -> None:
    terminal.print_json(
        {
            "path": path,
            "ok": not findings.damage,
            "damage": findings.damage,
            "format": format,
            "checksums": findings.checksums,
            "damaged_leaves": findings.damaged_leaves,
        }
    )


def _print_text(findings: "Findings", *, path: str, format: str) -> None:
    where, arrays = short_path(path), plural(findings.arrays, "array")
    if findings.damage:
        terminal.say(f"{where} is damaged.", fg="red", bold=True)
        for line in findings.damage:
            terminal.say(short_path(line))
        names = findings.damaged_leaves
        terminal.say(f"{len(names):,} of {arrays} cannot be read{':' if names else '.'}")
        for name in names:
            terminal.say(f"  {name}")
    elif findings.checksums:
        terminal.say(f"{where} is sound: {arrays}, {size(findings.nbytes)}, all checksums match.")
    else:
        terminal.say(f"{where} can be read: {arrays}, {size(findings.nbytes)}.")
        terminal.say(f"This {format} file has no checksums, so changed values go unseen.")
