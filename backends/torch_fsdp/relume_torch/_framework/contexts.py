"""The context that `__tensor_flatten__` gives beside a tensor's parts, as plain values and back.

Reading one imports nothing and calls no constructor. It makes only enumerations, named tuples and
dataclasses whose classes are loaded already.
"""

import dataclasses
import sys
from enum import Enum
from typing import Any

import torch

from relume import ContractError, UnsupportedError
from relume_torch._framework.dtypes import BY_NAME, name_of

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "Size": torch.Size}


def stored_name(named: Any) -> str:
    return f"{named.__module__}:{named.__qualname__}"


def loaded_class(name: object) -> type:
    module, _, path = str(name).partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        # `getattr` would let a lazy module import something.
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        raise ContractError(f"it needs the class {name!a}; import that before the restore")
    return found


def encode(value: Any) -> object:
    """Give a scalar as it is, and anything else as a tuple that starts with a tag."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in _COLLECTIONS.values():
        return kind.__name__, *map(encode, value)
    if kind is dict:
        return "dict", *((encode(key), encode(part)) for key, part in value.items())
    if kind is torch.dtype:
        return "dtype", name_of(value)
    if kind is torch.device:
        # A shard is on another device after a restart, and the tensor's parts say which.
        return "device", value.type
    if isinstance(value, Enum):
        return "enum", stored_name(kind), value.name
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", stored_name(kind), *map(encode, value)
    if callable(value) and hasattr(value, "__qualname__"):
        return "code", stored_name(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return "dataclass", stored_name(kind), encode(fields | getattr(value, "__dict__", {}))
    raise UnsupportedError(
        f"its __tensor_flatten__ gives a {kind.__name__}, which relume cannot store; convert it "
        "to a plain tensor"
    )


def decode(form: Any, device: torch.device, own: Any = None) -> Any:
    """Undo `encode`. Functions and classes are taken only from `own`, the target's context."""
    try:
        return _Decoder(device, own).decode(form)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ContractError(f"its saved context does not fit today's classes: {error!a}") from None


class _Decoder:
    """Reads one context. It owns the functions and classes that the context may name."""

    def __init__(self, device: torch.device, own: Any) -> None:
        self._device = device
        self._code: dict[str, object] = {}
        self._collect_code(own)

    def _collect_code(self, value: Any) -> None:
        if callable(value) and hasattr(value, "__qualname__"):
            self._code[stored_name(value)] = value
        elif dataclasses.is_dataclass(value):
            self._collect_code([getattr(value, field.name) for field in dataclasses.fields(value)])
        elif isinstance(value, dict | list | tuple):
            for part in value.values() if isinstance(value, dict) else value:
                self._collect_code(part)

    def decode(self, form: Any) -> Any:
        if type(form) in _SCALARS:
            return form
        tag, *body = form
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(self.decode, body))
        if tag == "dict":
            return {self.decode(key): self.decode(part) for key, part in body}
        name, *parts = body
        if tag == "dtype":
            return BY_NAME[name]
        if tag == "device":
            return torch.device("cpu") if name == "cpu" else self._device
        if tag != "code":
            return self._instance(tag, loaded_class(name), parts)
        if name not in self._code:
            raise ContractError(
                f"it holds {name!a}, and a file may not choose code; put a tensor like the saved "
                "one in the target"
            )
        return self._code[name]

    def _instance(self, tag: str, kind: Any, parts: list[Any]) -> object:
        if tag == "enum" and issubclass(kind, Enum):
            return kind[parts[0]]
        if tag == "namedtuple" and len(kind._fields) == len(parts):
            return tuple.__new__(kind, map(self.decode, parts))
        if tag == "dataclass" and dataclasses.is_dataclass(kind) and not hasattr(kind, "__del__"):
            made = object.__new__(kind)  # type: ignore[arg-type]
            for name, part in self.decode(parts[0]).items():
                object.__setattr__(made, name, part)
            return made
        raise ValueError(f"{kind.__name__} is not that {tag}")
