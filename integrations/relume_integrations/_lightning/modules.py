"""A module's hyperparameters in a checkpoint, and a module made from them."""

import inspect
import os
from importlib import import_module
from typing import Any, TypeVar

from torch import nn

import relume
from relume.plugin import capture
from relume_integrations._lightning.private import hyperparameters_name

Module = TypeVar("Module", bound=nn.Module)
HYPERPARAMETERS = "hyper_parameters"
_ALONE: dict[str, Any] = {"group": False}


def describe_hyperparameters(module: Any) -> dict[str, Any]:
    """Give those that can be stored, and the names of the rest. A resume needs neither."""
    given = module.hparams
    values = dict(given) if isinstance(given, dict) else {}
    left_out = [name for name, value in values.items() if not _is_storable(value)]
    parts = [given, *values.values()]
    return {
        # An OmegaConf config stays whole, since its parts refer to each other.
        "config": None if isinstance(given, dict) else given,
        "values": {name: value for name, value in values.items() if name not in left_out},
        "left_out": left_out,
        "argument": hyperparameters_name(module),
        "omegaconf": any(type(part).__module__.startswith("omegaconf.") for part in parts),
    }


def load_module(cls: type[Module], path: str | os.PathLike[str], /, **arguments: Any) -> Module:
    """Make a `LightningModule` from what `RunCallback` saved, in this process alone.

    Args:
        cls: The module's class. It is called with the saved hyperparameters.
        path: A run's folder, for its last step, or the folder of one step.
        arguments: More arguments for `cls`, or others in place of saved ones.
    """
    with relume.open(path) as saved:
        # A job may save a later step meanwhile.
        step = saved.path
        if not {"model", "additions", HYPERPARAMETERS} <= saved.record.tree.keys():
            raise relume.ContractError(
                f"{path} was not saved by RunCallback; for a checkpoint of the plugin, use "
                "RelumeCheckpointIO().load_checkpoint(path)"
            )
        notes = saved.record.tree[HYPERPARAMETERS]
    module: Any = cls(**_saved_arguments(cls, step, notes, arguments) | arguments)
    module.configure_model()
    state = relume.restore(
        step, {"model": module, "additions": None}, check_trainable=False, **_ALONE
    )
    checkpoint = {"state_dict": module.state_dict(), **state["additions"]}
    module.on_load_checkpoint(checkpoint)
    if "state_dict" in state["additions"]:
        # A callback has put other weights in their place, such as an average.
        module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
    loaded: Module = module
    return loaded


def _saved_arguments(
    cls: type, path: Any, notes: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    accepted = inspect.signature(cls).parameters
    whole = notes["argument"] if notes["argument"] in accepted else None
    if whole in given:
        return {}
    if notes["omegaconf"]:
        # Only a library that is in use can make its objects.
        import_module("omegaconf")

    def read(key: str, call: Any = relume.restore) -> Any:
        sources = {"value": f"{HYPERPARAMETERS}/{key}"}
        return call(path, {"value": None}, sources=sources, **_ALONE)

    takes_any = whole or any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    if notes["config"] is not None:
        config = read("config")["value"]
        if whole:
            return {whole: config}
        return {name: config[name] for name in config if takes_any or name in accepted}
    names = [*notes["values"], *notes["left_out"]]
    needed = [name for name in names if name not in given and (takes_any or name in accepted)]
    if lost := [name for name in needed if not read(f"values/{name}", relume.check)]:
        raise relume.ContractError(
            f"{path}: the hyperparameters {lost} are objects that a checkpoint cannot make; pass "
            f"{whole or 'them'} to load_module by name"
        )
    values = {name: read(f"values/{name}")["value"] for name in needed}
    return {whole: values} if whole else values


def _is_storable(value: object) -> bool:
    if isinstance(value, nn.Module):
        return False
    try:
        capture(value)
    except relume.UnsupportedError:
        return False
    return True
