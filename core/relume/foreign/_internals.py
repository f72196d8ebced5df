"""Pickled objects whose attributes are only a library's bookkeeping around what they stand for."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from relume.foreign._opcodes import EXTENSION
from relume.foreign._span import lone_shard
from relume.plugin import Array, Fields, Unreadable, nest

_NNX_VALUE = ("_raw_value", "raw_value", "value")
"""Where one release of Flax or another keeps a variable's value."""
_NNX_BOOKKEEPING = ("_pytree__", "_object__")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def plain(fields: Any, key_of: Callable[[Array], str]) -> Any:
    """Give what an object stands for, or else its fields. Its parts have been through here.

    `key_of` gives the text that an array has become, where it was a key.
    """
    if type(fields) is not Fields:
        return fields
    # An object that only looks like a known one, or is of an unknown release, is not damage.
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        return _plain(fields, key_of)
    return fields


def _plain(fields: Fields, key_of: Callable[[Array], str]) -> Any:
    module, _, name = fields.kind.partition(":")
    if module.startswith("omegaconf."):
        return fields.get("_content", fields.get("_val", fields))
    if module.startswith("torch.distributed.") and name == "DTensor":
        return _dtensor(fields)
    if module.startswith("torch.distributed.") and name == "ShardedTensor":
        return _sharded_tensor(fields)
    if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return _unknown_tensor(*fields["args"])
    if fields.kind == "numpy.ma.core:_mareconstruct":
        return _masked_array(fields)
    if fields.kind.startswith(EXTENSION) and fields.keys() & {"args", "value"}:
        return _unknown_extension(fields.kind.removeprefix(EXTENSION))
    if module.startswith("flax.") and name in ("Partitioned", "LogicallyPartitioned"):
        return {"value": fields["value"]}  # As Orbax saves such a box, so that it fits a live one.
    if all(isinstance(fields.get(part), dict) for part in _MODULE_PARTS):
        return _like(fields, _module_state(fields))
    if fields.keys() >= {"defaults", "state", "param_groups"}:
        return _optimizer_state(fields, key_of)
    if name == "BytesIO":
        return _keras_archive(fields) or fields
    return _nnx(fields, name if module.startswith("flax.") else "")


def _like(fields: Fields, content: dict[Any, Any]) -> Fields:
    made = Fields(content)
    made.kind = fields.kind
    return made


def _module_state(module: Fields) -> dict[str, Any]:
    """Give a torch module's state dict, so that it fits a live one."""
    non_persistent = module.get("_non_persistent_buffers_set", ())
    state = {
        name: tensor
        for name, tensor in (module["_parameters"] | module["_buffers"]).items()
        if tensor is not None and name not in non_persistent
    }
    for prefix, child in module["_modules"].items():
        if isinstance(child, dict):
            state |= {f"{prefix}.{name}": tensor for name, tensor in child.items()}
    return state


def _optimizer_state(optimizer: Fields, key_of: Callable[[Array], str]) -> Any:
    """Give a torch optimizer's state dict, in which numbers stand for the parameters."""
    groups, positions = [], dict[str, int]()
    for group in optimizer["param_groups"]:
        keys = map(key_of, group["params"])
        numbers = [positions.setdefault(key, len(positions)) for key in keys]
        groups.append(group | {"params": numbers})
    state = {positions.get(key, key): slots for key, slots in optimizer["state"].items()}
    rest = {key: part for key, part in optimizer.items() if key != "defaults"}
    return rest | {"state": state, "param_groups": groups}


def _dtensor(fields: Fields) -> Any:
    local, spec = fields["_local_tensor"], fields["_spec"]
    shape, _strides, dtype = spec["tensor_meta"]
    is_summand = any("Partial" in getattr(each, "kind", "") for each in spec["placements"])
    if isinstance(local, Array) and local.shape == shape and not is_summand:
        return local
    return lone_shard(shape, _dtype(dtype))


def _sharded_tensor(fields: Fields) -> Any:
    shards, whole, *_ = fields["state"]
    if len(shards) == 1 and shards[0]["tensor"].shape == whole["size"]:
        return shards[0]["tensor"]
    return lone_shard(whole["size"], _dtype(whole["tensor_properties"]["state"][0]))


def _unknown_tensor(storage: Any, _offset: Any, shape: Any, *rest: Any) -> Unreadable:
    """Stand in for a tensor that a format's own rule has passed over."""
    named = [_dtype(part) for part in rest if isinstance(part, str)]
    dtype = named[0] if named else getattr(storage, "dtype", np.dtype(np.uint8))
    return Unreadable(shape, dtype, "is a kind of tensor that only torch knows; pass trust=True")


def _masked_array(fields: Fields) -> Fields:
    _version, shape, dtype, is_fortran, data, mask, _fill_value = fields["state"]
    parts = {"data": np.frombuffer(data, np.sctypeDict[dtype]), "mask": np.frombuffer(mask, bool)}
    order: Literal["C", "F"] = "F" if is_fortran else "C"
    return _like(
        fields, {name: part.reshape(shape, order=order).copy() for name, part in parts.items()}
    )


def _unknown_extension(code: str) -> Unreadable:
    """Stand in for the result of a call that may be any, such as one that makes an array."""
    reason = (
        f"is made by something that the pickle names only by the code {code}; first call "
        "copyreg.add_extension, as the program that wrote it did"
    )
    return Unreadable((), np.dtype(np.uint8), reason)


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(np.sctypeDict.get(name.removeprefix("torch."), np.uint8))


def _keras_archive(buffer: Fields) -> Unreadable | None:
    """Keras pickles a model as the bytes of a `.keras` file."""
    match buffer.get("state"):
        case (bytes(data), *_) if data.startswith(b"PK") and b"keras_version" in data[:4096]:
            return Unreadable(
                (len(data),),
                np.dtype(np.uint8),
                "is a pickled Keras model; pass trust=True, or save it with model.save",
            )
    return None


def _nnx(fields: Fields, flax_class: str) -> Any:
    """Give a variable as its value, and a state or a module as a dict of those."""
    # Variables and modules may be of the user's own classes, so their attributes tell them.
    if flax_class == "VariableState" or not {"_var_metadata", "_trace_state"}.isdisjoint(fields):
        return next((fields[name] for name in _NNX_VALUE if name in fields), fields)
    if flax_class == "FlatState":
        state = nest(zip(fields["_keys"], fields["_values"], strict=True))
        state.notes = {"flat_paths": ["/".join(map(str, keys)) for keys in fields["_keys"]]}
        return state
    if flax_class and fields.keys() == {"_mapping"}:
        return fields["_mapping"]
    own = [name for name in fields if not str(name).startswith(_NNX_BOOKKEEPING)]
    if len(own) == len(fields):
        return fields
    is_state = fields.get("_pytree__nodes", {})
    kept = [name for name in own if is_state.get(name, True)]
    # A list keeps its items as attributes, under the text of their numbers.
    return _like(
        fields, {int(name) if flax_class == "List" else name: fields[name] for name in kept}
    )
