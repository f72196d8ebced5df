"""The arguments and options that several commands share, checked before any file is touched."""

import math
import re
from typing import Annotated, Any

import typer

from relume.plugin import Location
from relume_tools._state.arrays import floating_dtype
from relume_tools._state.folders import formats

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<unit>[kmgt])(?P<binary>i?))?b?")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def checked_path(path: str | None) -> str | None:
    try:
        if path is not None:
            Location(path)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    return path


def checked_number(number: float | None) -> float | None:
    if number is not None and not (math.isfinite(number) and number >= 0):
        raise typer.BadParameter(f"{number} is not a number of 0 or more")
    return number


def _checked_format(name: str | None) -> str | None:
    writable = sorted(spec.name for spec in formats().values() if "write" in spec.capabilities)
    if name is not None and name not in writable:
        raise typer.BadParameter(f"cannot write {name!r}; choose from {', '.join(writable)}")
    return name


def _parsed_dtype(name: str) -> Any:
    if (dtype := floating_dtype(name)) is None:
        raise typer.BadParameter(
            f"{name!r} is not a floating-point dtype, such as float32, float16 or bfloat16"
        )
    return dtype


def parsed_size(text: str) -> int:
    """Read a number of bytes, such as `500MB` or `1.5GiB`."""
    size = 0
    if match := _SIZE.fullmatch(text.strip().lower()):
        base = 1024 if match["binary"] else 1000
        size = int(float(match["number"]) * base ** _POWERS[match["unit"]])
    if size == 0:
        raise typer.BadParameter(f"{text!r} is not a size, such as 500MB or 5GB")
    return size


def path_argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, callback=checked_path)


def path_option(*names: str, help: str) -> Any:
    return typer.Option(*names, metavar="PATH", help=help, callback=checked_path)


CHECKPOINT_HELP = "A checkpoint, or a run folder to mean its newest."
Source = Annotated[str, path_argument("SRC", CHECKPOINT_HELP)]
RunFolder = Annotated[str, path_argument("RUN", "A run folder.")]
Destination = Annotated[str, path_argument("DST", "Where to write.")]
Trust = Annotated[bool, typer.Option("--trust", help="Allow code that the file names to run.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]
Format = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="F",
        callback=_checked_format,
        help="The format to write. The default is relume, or the one that the suffix names.",
    ),
]
Dtype = Annotated[
    object,
    typer.Option(
        "--dtype",
        metavar="D",
        parser=_parsed_dtype,
        help="Cast the floating-point weights, for example to bfloat16.",
    ),
]
Only = Annotated[
    list[str] | None,
    typer.Option("--only", metavar="PREFIX", help="Take just this part. It may be repeated."),
]
Item = Annotated[
    str | None,
    typer.Option("--item", metavar="PREFIX", help="The item that holds the weights; / for all."),
]
