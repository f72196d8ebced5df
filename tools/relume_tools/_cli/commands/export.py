"""`relume export`: writes the weights for inference."""

from typing import Annotated, Any

import typer

import relume
from relume_tools._cli import terminal
from relume_tools._cli.options import (
    Destination,
    Dtype,
    Format,
    Item,
    Overwrite,
    Source,
    Trust,
    parsed_size,
    path_option,
)
from relume_tools._cli.writing import announce, write_and_announce
from relume_tools._state.files import keep_apart, warn_of_files_left
from relume_tools._state.folders import formats

_DEFAULT_SHARD_BYTES = 5 * 10**9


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
    files: Annotated[
        str | None,
        path_option("--files", help="A folder with the config and tokenizer for from_pretrained."),
    ] = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Write just the weights for inference, from the EMA if there is one."""
    from relume_tools._work.export.attachments import gather
    from relume_tools._work.export.choose import choose
    from relume_tools._work.export.pretrained import (
        as_chosen,
        as_named,
        names_weights,
        write_pretrained,
    )
    from relume_tools._work.export.shards import write_shards

    is_file = destination.lower().endswith(".safetensors")
    if ema is not None and no_ema:
        raise typer.BadParameter("give either --ema or --no-ema")
    if max_shard_size is not None and (is_file or format not in (None, "safetensors")):
        raise typer.BadParameter("--max-shard-size writes a folder in the safetensors format")
    has_suffix = any(destination.lower().endswith(spec.suffixes) for spec in formats().values())
    may_be_hub = not has_suffix and format in (None, "safetensors")
    if files is not None and not may_be_hub:
        raise typer.BadParameter("--files goes with a folder in the safetensors format")
    in_shards = max_shard_size is not None or (format == "safetensors" and not is_file)
    limit = max_shard_size or _DEFAULT_SHARD_BYTES
    writing: dict[str, Any] = {
        "limit": limit,
        "overwrite": overwrite,
        "progress": terminal.progress,
    }
    with relume.open(source, trust=trust) as checkpoint:
        keep_apart(destination, checkpoint.path)
        if may_be_hub and item is None and ema is None and names_weights(checkpoint):
            pretrained = as_named(checkpoint, gather(checkpoint, [], files))
            terminal.say(f"Taking {pretrained.what}.")
            announce(write_pretrained(pretrained, destination, dtype=dtype, **writing))
            return
        weights = choose(checkpoint.record.tree, item=item, ema=ema, no_ema=no_ema)
        taking = [f"Taking the weights from {weights.source}.", *weights.notes]
        if may_be_hub:
            near = gather(checkpoint, [source, destination], files)
            is_wanted = near.is_asked_for or in_shards or weights.omitted
            if is_wanted and (folder := as_chosen(checkpoint, weights, near)):
                terminal.say(" ".join([*taking, f"They are {folder.what}."]))
                announce(write_pretrained(folder, destination, dtype=dtype, **writing))
                return
        weights.require_values()
        terminal.say(" ".join(taking))
        warn_of_files_left(checkpoint)
        tree = weights.in_dtype(dtype)
        if in_shards:
            announce(write_shards(destination, tree, **writing))
        else:
            write_and_announce(destination, tree, format=format, overwrite=overwrite)
