"""`relume lora`: the LoRA functions, from checkpoint to checkpoint."""

import re
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

import relume
from relume.plugin import Location
from relume_tools._cli import terminal
from relume_tools._cli.help import Command, Group
from relume_tools._cli.options import (
    Destination,
    Dtype,
    Format,
    Item,
    Overwrite,
    Source,
    Trust,
    checked_number,
    path_argument,
    path_option,
)
from relume_tools._cli.writing import write_and_announce
from relume_tools._state.files import keep_apart
from relume_tools._state.names import label
from relume_tools._state.trees import leaves
from relume_tools._state.wording import short_path

if TYPE_CHECKING:
    from relume_tools._work.lora.source import Source as OpenSource

group = typer.Typer(cls=Group, help="Split, merge, fuse and export LoRA adapters.")

_SCALE, _PEFT, _FLAX = "The scale", "For PEFT's adapters", "For Flax's adapters"
Config = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The adapter_config.json.", rich_help_panel=_SCALE),
]
Alpha = Annotated[
    float | None,
    typer.Option(
        metavar="X",
        callback=checked_number,
        help="Scale by X over the rank, in place of a config.",
        rich_help_panel=_SCALE,
    ),
]
Rslora = Annotated[
    bool,
    typer.Option(
        "--rslora", help="Divide --alpha by the root of the rank.", rich_help_panel=_SCALE
    ),
]
FanInFanOut = Annotated[
    bool | None,
    typer.Option(
        "--fan-in-fan-out/--no-fan-in-fan-out",
        help="Whether square weights are (inputs, outputs).",
        rich_help_panel=_PEFT,
    ),
]
Name = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="Which of several.", rich_help_panel=_PEFT),
]
Order = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[PATTERN=]AXES",
        help="The input and output axes of a weight that several orders fit, such as oio.",
        rich_help_panel=_FLAX,
    ),
]


def _open(
    path: str, stack: ExitStack, *, outputs: list[str], trust: bool, item: str | None = None
) -> "OpenSource":
    """Open an input that none of the `outputs` would change, and say what is left out of it."""
    from relume_tools._work.lora.source import open_source

    source = open_source(path, stack, trust=trust, item=item)
    for output in outputs:
        keep_apart(output, source.path or path)
    if source.left_out:
        terminal.say(f"Leaving out training state: {', '.join(map(label, source.left_out))}.")
    return source


def _config(config: str | None, alpha: float | None, rslora: bool) -> Any:
    if config is not None and alpha is not None:
        raise typer.BadParameter("give either --config or --alpha")
    if rslora and alpha is None:
        raise typer.BadParameter("--rslora goes with --alpha")
    if alpha is not None:
        return {"lora_alpha": alpha, "use_rslora": rslora}
    return config or None


def _order(texts: list[str] | None) -> str | dict[str, str] | None:
    """Give the `order` of `fuse_lora`: "oio" for `oio`, and {"q": "oio"} for `q=oio`."""
    if not texts:
        return None
    parts = [text.rpartition("=") for text in texts]
    if not all(re.fullmatch("[io]+", axes) for _, _, axes in parts):
        raise typer.BadParameter("--order takes an i or an o for each axis, as in q_einsum=oio")
    if len(parts) > 1 and not all(pattern for pattern, _, _ in parts):
        raise typer.BadParameter("to repeat --order, give each a pattern, as in q_einsum=oio")
    return {pattern: axes for pattern, _, axes in parts if pattern} or texts[0]


@group.command(cls=Command)
def split(
    source: Source,
    base: Annotated[str, path_argument("BASE", "Where to write the base weights.")],
    adapters: Annotated[str, path_argument("ADAPTERS", "Where to write the adapters.")],
    item: Item = None,
    format: Format = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Write the base weights and the adapters as two checkpoints."""
    from relume_tools._work.lora import split_lora

    keep_apart(base, adapters)
    with ExitStack() as stack:
        opened = _open(source, stack, outputs=[base, adapters], trust=trust, item=item)
        base_tree, adapter_tree = split_lora(opened.tree)
        if not leaves(adapter_tree):
            raise relume.NotFoundError(f"{source} holds no LoRA adapters")
        # Checked now, so that the base is not written without its adapters.
        if not overwrite and Location(adapters).exists():
            raise relume.ExistsError(f"{adapters} already exists; pass --overwrite to replace it")
        write_and_announce(base, base_tree, format=format, overwrite=overwrite)
        write_and_announce(adapters, adapter_tree, format=format, overwrite=overwrite)


@group.command(cls=Command)
def merge(
    base: Annotated[str, path_argument("BASE", "The base weights.")],
    adapters: Annotated[str, path_argument("ADAPTERS", "The adapters.")],
    destination: Destination,
    format: Format = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Undo a split: put both in one checkpoint, unfused."""
    from relume_tools._work.lora import merge_lora

    with ExitStack() as stack:
        base_tree = _open(base, stack, outputs=[destination], trust=trust).tree
        adapter_tree = _open(adapters, stack, outputs=[destination], trust=trust).tree
        merged = merge_lora(base_tree, adapter_tree)
        write_and_announce(destination, merged, format=format, overwrite=overwrite)


@group.command(cls=Command)
def fuse(
    source: Source,
    destination: Destination,
    adapters: Annotated[
        str | None,
        path_option("--adapters", help="A checkpoint or PEFT folder, if they are not in SRC."),
    ] = None,
    item: Item = None,
    format: Format = None,
    dtype: Dtype = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
    config: Config = None,
    alpha: Alpha = None,
    rslora: Rslora = False,
    fan_in_fan_out: FanInFanOut = None,
    name: Name = None,
    order: Order = None,
) -> None:
    """Add the adapters into the base weights, and drop them."""
    from relume_tools._state.items import with_dtype
    from relume_tools._work.lora.fuse import fuse as fuse_sources

    settings, orders = _config(config, alpha, rslora), _order(order)
    with ExitStack() as stack:
        base = _open(source, stack, outputs=[destination], trust=trust, item=item)
        apart = None
        if adapters is not None:
            apart = _open(adapters, stack, outputs=[destination], trust=trust)
        fused = fuse_sources(
            base, apart, config=settings, name=name, fan_in_fan_out=fan_in_fan_out, order=orders
        )
        write_and_announce(
            destination, with_dtype(fused, dtype), format=format, overwrite=overwrite
        )


def _switch(name: str, what: str) -> Any:
    return typer.Option(f"--no-{name}", help=f"Do not write {what}_params_STEP.")


@group.command(cls=Command)
def export(
    source: Source,
    folder: Annotated[str, path_argument("FOLDER", "The folder to write in.")],
    step: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="The default is the checkpoint's own.")
    ] = None,
    item: Item = None,
    format: Format = None,
    no_original: Annotated[bool, _switch("original", "original")] = False,
    no_lora: Annotated[bool, _switch("lora", "lora")] = False,
    no_fused: Annotated[bool, _switch("fused", "fused_lora")] = False,
    trust: Trust = False,
    config: Config = None,
    alpha: Alpha = None,
    rslora: Rslora = False,
    fan_in_fan_out: FanInFanOut = None,
    name: Name = None,
    order: Order = None,
) -> None:
    """Write a step's base, adapters and fused weights, side by side."""
    from relume_tools._work.lora.export import outputs
    from relume_tools._work.lora.fuse import fuse as fuse_sources

    settings, orders = _config(config, alpha, rslora), _order(order)
    if no_fused and any(x is not None for x in (settings, fan_in_fan_out, name, orders)):
        raise typer.BadParameter("the options for fusing do nothing with --no-fused")
    with ExitStack() as stack:
        opened = _open(source, stack, outputs=[], trust=trust, item=item)
        if step is None:
            step = opened.step
        if step is None:
            raise typer.BadParameter(f"{source} does not say which step it is; give --step")
        fuser = partial(
            fuse_sources, config=settings, name=name, fan_in_fan_out=fan_in_fan_out, order=orders
        )
        planned = outputs(
            opened,
            folder,
            step,
            original=not no_original,
            lora=not no_lora,
            fused=not no_fused,
            fuser=fuser,
        )
        for path, tree in planned:
            if tree is None:
                terminal.say(f"Skipped {short_path(path)}, which is complete.")
            else:
                write_and_announce(path, tree, format=format, overwrite=False)
