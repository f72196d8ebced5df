"""Recognises and names classes without importing their modules."""

import sys
import sysconfig
from functools import cache

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a class whose module is slow to import. Until it is imported, there are none."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def class_name(optimizer: object) -> str:
    """Name an optimizer's class as checkpoints do, which survives a move to another module."""
    kind = type(optimizer)
    return f"torch.optim.{kind.__name__}" if kind.__module__.startswith("torch.") else kind.__name__


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_installed(kind: type) -> bool:
    """Say whether a class and its bases are Python's or a library's, and not the program's own."""
    return all(_is_installed(base.__module__) for base in kind.__mro__)


@cache
def _is_installed(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:
        return False
    file = getattr(sys.modules[name], "__file__", None)
    return not file or file.startswith(_STANDARD_LIBRARY) or "-packages" in file


def full_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def class_named(name: object) -> type | None:
    """Undo `full_name`, among what is imported already. A file never causes an import."""
    module, _, path = str(name).partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
