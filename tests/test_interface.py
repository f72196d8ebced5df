"""Pins the public names and signatures. A line of interface.txt may be added to, and never lost.

After adding to the interface, run this file to write interface.txt again.
"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
from enum import Enum
from pathlib import Path

import typer.main

from relume._plugins import hooks
from relume._run.folder import Step
from relume_tools._cli import app

PINNED = Path(__file__).with_name("interface.txt")
PACKAGES = "relume relume_conformance relume_jax relume_pickle relume_safetensors relume_tf"
PACKAGES += " relume_tools relume_torch relume_integrations"


def public_modules():
    for name in PACKAGES.split():
        yield (package := importlib.import_module(name))
        for module in pkgutil.iter_modules(package.__path__):
            is_entry = module.name == "plugin" and name != "relume"
            if not module.name.startswith("_") and not is_entry:
                yield importlib.import_module(f"{name}.{module.name}")


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_")
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def instance_attributes(kind):
    """Give the names that the class's constructor sets on `self`."""
    constructor = vars(kind).get("__init__")
    if constructor is None or not Path(constructor.__code__.co_filename).exists():
        return []
    return [
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor))))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    ]


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("relume")]
    names = {
        name
        for base in own
        for name in (*vars(base), *inspect.get_annotations(base), *instance_attributes(base))
    }
    for name in sorted(name for name in names if not name.startswith("_")):
        member = inspect.getattr_static(kind, name, None)
        yield name + (signature(member) if inspect.isfunction(member) else "")


def describe(name, value):
    if not inspect.isclass(value) or not value.__module__.startswith("relume"):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    if issubclass(value, Exception):
        yield f"{name} < {value.__base__.__name__}"
    elif issubclass(value, Enum) or getattr(value, "_is_protocol", False):
        yield name
    else:
        made = (
            dataclasses.is_dataclass(value) or "__init__" in vars(value) or issubclass(value, tuple)
        )
        yield name + (signature(value) if made else "")
    yield from (f"{name}.{member}" for member in members(value))


def commands(name, command):
    words = ["/".join([*option.opts, *option.secondary_opts]) for option in command.params]
    yield " ".join(["$", name, *words])
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{name} {word}", subcommand)


def interface():
    for module in public_modules():
        for name in sorted(getattr(module, "__all__", ())):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    # No module exports this class, but `Run.history` gives instances of it.
    yield from (f"relume.Run.history[].{member}" for member in members(Step))
    for name, hook in vars(hooks).items():
        if name.startswith("relume_"):
            yield f"hook {name}{signature(hook)}"
    yield from commands("relume", typer.main.get_command(app))


def test_the_interface_is_the_pinned_one():
    assert list(interface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
