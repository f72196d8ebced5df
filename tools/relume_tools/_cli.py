"""The `relume` command. Each subcommand imports what it needs, and returns its exit code."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import relume
from relume_tools import _terminal as terminal
from relume_tools._cli_lora import lora
from relume_tools._files import keep_apart, open_newest, with_dtype, write
from relume_tools._options import (
    READ,
    Destination,
    Dtype,
    Format,
    Item,
    Json,
    Overwrite,
    Source,
    Trust,
    checked_number,
    parsed_size,
    path_argument,
    path_option,
)
from relume_tools._trees import only

_SHARD_BYTES = 5 * 10**9

app = typer.Typer(
    help="Look into checkpoints of any format, and compare, convert and export them.",
    epilog="Exit codes: 0 for success, 1 for a finding or a bad file, 2 for wrong usage.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(lora, name="lora")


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


@app.command()
def inspect(
    path: Annotated[str, path_argument("PATH", READ)],
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Show this many levels of names.")
    ] = None,
    as_json: Json = False,
    trust: Trust = False,
) -> None:
    """Show what a checkpoint holds, without reading its arrays."""
    from relume_tools import _inspect

    with open_newest(path, trust=trust) as checkpoint:
        _inspect.inspect(checkpoint, depth, as_json)


@app.command()
def ls(run: Annotated[str, path_argument("RUN", "A run folder.")], as_json: Json = False) -> None:
    """List a run's steps, with their sizes and metrics."""
    from relume_tools._listings import list_run

    list_run(run, as_json=as_json)


@app.command()
def verify(
    path: Annotated[str, path_argument("PATH", READ)], as_json: Json = False, trust: Trust = False
) -> int:
    """Read a whole checkpoint, and name each damaged file and leaf."""
    from relume_tools import _verify

    return 0 if _verify.verify(path, trust=trust, as_json=as_json) else 1


def _tolerance(*names: str, help: str) -> Any:
    return typer.Option(*names, metavar="X", callback=checked_number, help=help)


@app.command()
def diff(
    a: Annotated[str, path_argument("A", READ)],
    b: Annotated[str, path_argument("B", "Another.")],
    atol: Annotated[
        float | None, _tolerance("--atol", "--tolerance", help="Allow this absolute difference.")
    ] = None,
    rtol: Annotated[
        float | None, _tolerance("--rtol", help="Allow this fraction of the larger value.")
    ] = None,
    ignore_dtype: Annotated[
        bool, typer.Option("--ignore-dtype", help="Compare values alone, as after --dtype.")
    ] = False,
    as_json: Json = False,
    trust: Trust = False,
) -> int:
    """Compare structure and values. Exit 1 if they differ."""
    from relume_tools import _diff

    with open_newest(a, trust=trust) as first, open_newest(b, trust=trust) as second:
        return _diff.diff(
            first, second, atol=atol, rtol=rtol, ignore_dtype=ignore_dtype, as_json=as_json
        )


@app.command()
def convert(
    source: Source,
    destination: Destination,
    format: Format = None,
    prefixes: Annotated[
        list[str] | None,
        typer.Option("--only", metavar="PREFIX", help="Keep just this part. It may be repeated."),
    ] = None,
    dtype: Dtype = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Write a checkpoint again, in another format or dtype."""
    with open_newest(source, trust=trust) as checkpoint:
        keep_apart(destination, checkpoint.path)
        # The whole tree tells best what is a weight, so it is cast before it is cut.
        tree = with_dtype(checkpoint.record.tree, dtype)
        tree = only(tree, prefixes) if prefixes else tree
        write(destination, tree, format=format, overwrite=overwrite, metadata=checkpoint.metadata)


@app.command()
def export(
    source: Source,
    destination: Destination,
    format: Format = None,
    item: Item = None,
    ema: Annotated[
        str | None, typer.Option("--ema", metavar="ID", help="Which EMA, if there are several.")
    ] = None,
    no_ema: Annotated[bool, typer.Option("--no-ema", help="Take the model's own weights.")] = False,
    dtype: Dtype = None,
    max_shard_size: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=parsed_size,
            help="Write a safetensors folder in shards of this size. With --format safetensors "
            "and no suffix, it is 5GB.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Write just the weights for inference, from the EMA if there is one."""
    from relume_tools._shards import write_shards
    from relume_tools._weights import choose

    is_file = destination.lower().endswith(".safetensors")
    if ema is not None and no_ema:
        raise typer.BadParameter("give either --ema or --no-ema")
    if max_shard_size is not None and (is_file or format not in (None, "safetensors")):
        raise typer.BadParameter("--max-shard-size writes a folder in the safetensors format")
    with open_newest(source, trust=trust) as checkpoint:
        keep_apart(destination, checkpoint.path)
        weights = choose(checkpoint.record.tree, item=item, ema=ema, no_ema=no_ema)
        terminal.say(" ".join([f"Taking the weights from {weights.source}.", *weights.notes]))
        tree = with_dtype({"weights": weights.tree}, dtype)["weights"]
        if max_shard_size is not None or (format == "safetensors" and not is_file):
            limit = max_shard_size or _SHARD_BYTES
            write_shards(destination, tree, limit=limit, overwrite=overwrite)
        else:
            write(destination, tree, format=format, overwrite=overwrite)


@app.command()
def clean(
    checkpoint: Annotated[str, path_argument("CHECKPOINT", READ)] = "weights/checkpoint.pkl",
    output: Annotated[
        str, path_option("-o", "--output", "--out", help="The pickle to write.")
    ] = "weights/gen_state.pkl",
    no_write: Annotated[bool, typer.Option("--no-write", help="Only print the keys.")] = False,
    keep_rng: Annotated[bool, typer.Option("--keep-rng", help="Keep 'rng' too.")] = False,
    trust: Trust = False,
) -> None:
    """Write a plain pickle of 'ema_trainable' and 'non_trainable'."""
    from relume_tools import _clean

    with open_newest(checkpoint, trust=trust) as opened:
        _clean.clean(opened, output, write=not no_write, keep_rng=keep_rng)


@app.command()
def backends(as_json: Json = False) -> None:
    """List the installed backends, and what each can do."""
    from relume_tools._listings import list_backends

    list_backends(as_json=as_json)


@app.command()
def conformance(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The backends to test.")],
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a JSON report.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seed the examples.")] = None,
    examples: Annotated[
        int | None, typer.Option(metavar="N", help="Examples for each clause.")
    ] = None,
) -> int:
    """Test backends against the contract. Exit 1 if one fails."""
    import relume_conformance

    return relume_conformance.main(names, json=json, junit=junit, seed=seed, examples=examples)


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    terminal.complain("warning", message)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    asks_for_help = [*arguments] in ([], ["lora"])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            code = app([*arguments, *["--help"] * asks_for_help], "relume", standalone_mode=False)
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
    return 2 if asks_for_help else int(code or 0)
