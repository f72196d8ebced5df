"""`relume lora`: the LoRA functions, from checkpoint to checkpoint."""

import re
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

import relume
from relume.plugin import Location
from relume_tools import _terminal as terminal
from relume_tools._files import keep_apart, with_dtype, write
from relume_tools._options import (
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
from relume_tools._trees import label, leaves

if TYPE_CHECKING:
    from relume_tools._lora import _source

lora = typer.Typer(help="Split, merge, fuse and export LoRA adapters.")

_PEFT, _FLAX = "For PEFT's adapters", "For Flax's adapters"
Config = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Their adapter_config.json.", rich_help_panel=_PEFT),
]
Alpha = Annotated[
    float | None,
    typer.Option(
        metavar="X",
        callback=checked_number,
        help="Their lora_alpha, in place of a config.",
        rich_help_panel=_PEFT,
    ),
]
Rslora = Annotated[
    bool,
    typer.Option("--rslora", help="Divide --alpha by the root of the rank.", rich_help_panel=_PEFT),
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
    path: str, stack: ExitStack, outputs: list[str], trust: bool, item: str | None = None
) -> "_source.Source":
    from relume_tools._lora._source import open_source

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
    return config or None if alpha is None else {"lora_alpha": alpha, "use_rslora": rslora}


def _order(texts: list[str] | None) -> str | dict[str, str] | None:
    parts = [text.rpartition("=") for text in texts or ()]
    if not all(re.fullmatch("[io]+", axes) for _, _, axes in parts):
        raise typer.BadParameter("--order takes an i or an o for each axis, as in q_einsum=oio")
    if len(parts) > 1 and not all(pattern for pattern, _, _ in parts):
        raise typer.BadParameter("to repeat --order, give each a pattern, as in q_einsum=oio")
    return {pattern: axes for pattern, _, axes in parts if pattern} or (texts[0] if texts else None)


@lora.command()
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
    from relume_tools._lora import split_lora

    keep_apart(base, adapters)
    with ExitStack() as stack:
        parts = split_lora(_open(source, stack, [base, adapters], trust, item).tree)
        if not leaves(parts[1]):
            raise relume.NotFoundError(f"{source} holds no LoRA adapters")
        if not overwrite and Location(adapters).exists():
            raise relume.ExistsError(f"{adapters} already exists; pass --overwrite to replace it")
        for path, part in zip((base, adapters), parts, strict=True):
            write(path, part, format=format, overwrite=overwrite)


@lora.command()
def merge(
    base: Annotated[str, path_argument("BASE", "The base weights.")],
    adapters: Annotated[str, path_argument("ADAPTERS", "The adapters.")],
    destination: Destination,
    format: Format = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Undo a split: put both in one checkpoint, unfused."""
    from relume_tools._lora import merge_lora

    with ExitStack() as stack:
        trees = [_open(path, stack, [destination], trust).tree for path in (base, adapters)]
        write(destination, merge_lora(*trees), format=format, overwrite=overwrite)


@lora.command()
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
    from relume_tools._lora import _fuse

    settings, orders = _config(config, alpha, rslora), _order(order)
    with ExitStack() as stack:
        base = _open(source, stack, [destination], trust, item)
        apart = None if adapters is None else _open(adapters, stack, [destination], trust)
        settings = settings or (apart or base).config
        fused = _fuse.fuse(base.tree, apart and apart.tree, settings, name, fan_in_fan_out, orders)
        write(destination, with_dtype(fused, dtype), format=format, overwrite=overwrite)


def _switch(name: str, what: str) -> Any:
    return typer.Option(f"--no-{name}", help=f"Do not write {what}_params_STEP.")


@lora.command()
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
    from relume_tools._lora._export import outputs

    settings, orders = _config(config, alpha, rslora), _order(order)
    with ExitStack() as stack:
        opened = _open(source, stack, [], trust, item)
        if (step := opened.step if step is None else step) is None:
            raise typer.BadParameter(f"{source} does not say which step it is; give --step")
        wanted = not no_original, not no_lora, not no_fused
        fusing = settings or opened.config, name, fan_in_fan_out, orders
        for path, tree in outputs(opened.tree, opened.path, folder, step, wanted, fusing):
            if tree is None:
                terminal.say(f"Skipped {terminal.place(path)}, which is complete.")
            else:
                write(path, tree, format=format, overwrite=False)
