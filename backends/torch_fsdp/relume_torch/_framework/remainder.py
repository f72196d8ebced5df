"""What an object keeps beside the state that torch defines: attributes, and a `state_dict`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from relume.plugin import Branch, Fields
from relume_torch._formats.forms import Form, form_of, parts_of
from relume_torch._framework.attributes import attributes_of, is_setting
from relume_torch._framework.holders import all_optimizers, optimizers_in
from relume_torch._framework.live_optimizer import has_torch_layout, is_zero
from relume_torch._framework.owner import Owner
from relume_torch._framework.packing import Packer
from relume_torch._framework.unpacking import ABSENT, Unpacker, discard, settle

KEYS = ("attributes", "state_dict")
_CONTAINERS = ("param_groups", "state")


def list_remainder(owner: Owner, value: Any, *, with_state_dict: bool) -> Fields:
    """Give `attributes` and, if an optimizer's says more than its slots do, `state_dict`."""
    packer, fields = Packer(owner, binds_lists=True), Fields()
    attributes = packer.attributes(value, without=(*_CONTAINERS, "defaults"))
    if defaults := _own_defaults(value):
        attributes["defaults"] = Packer(owner).pack(defaults, "defaults")
    if attributes:
        fields["attributes"] = attributes
    if with_state_dict and _is_worth_asking(value, has_lost_parts=bool(packer.lost)):
        rest = _without_slots(value.state_dict(), _slot_ids(value))
        if _says_something(rest):
            from_state_dict = Packer(owner)
            fields["state_dict"] = from_state_dict.pack(rest, "state_dict()")
            # The object itself has said what matters of the parts that relume cannot store.
            packer = from_state_dict
    packer.report()
    return fields


def offer_remainder(unpacker: Unpacker, value: Any, saved: dict[Any, Any]) -> Fields:
    fields = Fields()
    if "state_dict" in saved:
        present = value.state_dict() if _has_state_dict(value) else ABSENT
        fields["state_dict"] = unpacker.offer(saved["state_dict"], present)
    if "attributes" in saved:
        fields["attributes"] = unpacker.attributes(saved["attributes"], value)
    return fields


def warn_of_lacking(owner: Owner, value: object) -> None:
    """Name the attributes that may be state, for a checkpoint that has none of them."""
    lacking = [
        name
        for name, part in Packer(owner).attributes(value, (*_CONTAINERS, "defaults")).items()
        if not is_setting(value, name, part)
        and not isinstance(part, Branch | bool)
        and not (type(part) is list and part and all(type(item) is str for item in part))
    ]
    if lacking:
        owner.scope.warn(f"the checkpoint lacks the attributes {lacking}, which keep their values")


def load_state_dict(value: Any, restored: Fields) -> None:
    """Load the saved rest of a `state_dict`, around the groups and slots that the target has."""
    state = settle(restored.get("state_dict"))
    if state is ABSENT or not _has_state_dict(value):
        return
    # torch's loading makes new groups and slots, which a wrapper would no longer share.
    before = [(holder, attributes_of(holder)) for holder in all_optimizers(value)]
    value.load_state_dict(state)
    for holder, attributes in before:
        for name in attributes.keys() & _CONTAINERS:
            object.__setattr__(holder, name, attributes[name])


def offer_wrappers(owner: Owner, unpacker: Unpacker, saved: Any) -> Fields:
    """Offer what the wrappers keep. Either side may have one that the other lacks."""
    own = _wrappers_by_name(owner)
    fields = Fields()
    for name, remainder in saved.items():
        if name in own:
            fields[name] = offer_remainder(unpacker, own[name], remainder)
        else:
            fields[name] = discard(remainder)
            if _is_more_than_flags(remainder):
                owner.scope.warn(f"the target has no {name!a}, so that wrapper's state is left out")
    for name in own.keys() - saved.keys():
        if _is_more_than_flags(Packer(owner).attributes(own[name], (*_CONTAINERS, "defaults"))):
            owner.scope.warn(f"it was saved without a {name}, whose state stays as it is")
    return fields


def list_wrappers(owner: Owner, *, with_state_dict: bool) -> Fields:
    remainders = {
        name: list_remainder(owner, layer, with_state_dict=with_state_dict)
        for name, layer in _wrappers_by_name(owner).items()
    }
    return Fields((name, remainder) for name, remainder in remainders.items() if remainder)


def load_wrappers(owner: Owner, restored: Fields) -> None:
    for name, layer in _wrappers_by_name(owner).items():
        parts = restored.get(name, Fields())
        load_state_dict(layer, parts)
        settle(parts.get("attributes"))


def _wrappers_by_name(owner: Owner) -> dict[str, object]:
    """Name each wrapper by its class, from the outside in. A second of one class is numbered."""
    named: dict[str, object] = {}
    for depth, layer in enumerate(owner.layers[:-1]):
        name = type(layer).__name__
        named[f"{name} {depth}" if name in named else name] = layer
    return named


def _own_defaults(value: object) -> dict[Any, Any] | None:
    """torch's optimizers never change theirs. The rate for a new group stays the target's."""
    defaults = attributes_of(value).get("defaults")
    if not isinstance(defaults, dict) or type(value).__module__.startswith("torch."):
        return None
    if any(defaults is getattr(inner, "defaults", None) for inner in optimizers_in(value)):
        return None
    return defaults | ({"lr": Form.NOT_STATE.of()} if "lr" in defaults else {})


def _has_state_dict(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def _is_worth_asking(value: object, *, has_lost_parts: bool) -> bool:
    """Say whether to call `state_dict`, which is not always harmless.

    ZeRO's needs a collective. A container's often goes through DCP, which takes a real step.
    """
    holders = all_optimizers(value)
    if not _has_state_dict(value) or any(map(is_zero, holders)):
        return False
    return has_lost_parts or all(
        any(inner is part for part in attributes_of(holder).values())
        for holder in holders
        for inner in optimizers_in(holder)
    )


def _slot_ids(value: object) -> set[int]:
    states = [attributes_of(holder).get("state") for holder in all_optimizers(value)]
    return {id(part) for part in parts_of(states) if isinstance(part, torch.Tensor)}


def _without_slots(tree: Any, slots: Collection[int], *, is_root: bool = True) -> Any:
    """Mark what a `state_dict` repeats of the optimizers, which are stored by parameter ID."""
    if type(tree) in (list, tuple):
        return type(tree)(_without_slots(part, slots, is_root=False) for part in tree)
    if not isinstance(tree, dict):
        return tree
    repeated = _CONTAINERS if has_torch_layout(tree) else ()
    tensors = [part for part in parts_of(tree) if isinstance(part, torch.Tensor)]
    if tensors and not (repeated or is_root) and all(id(tensor) in slots for tensor in tensors):
        return Form.NOT_STATE.of()
    return {
        key: Form.NOT_STATE.of() if key in repeated else _without_slots(part, slots, is_root=False)
        for key, part in tree.items()
    }


def _says_something(tree: Any) -> bool:
    if form_of(tree) is Form.NOT_STATE:
        return False
    if isinstance(tree, dict | list | tuple):
        return any(map(_says_something, tree.values() if isinstance(tree, dict) else tree))
    return True


def _is_more_than_flags(tree: Any) -> bool:
    """A flag only steers the wrapper itself, so it is no loss if the wrapper is gone."""
    if form_of(tree) is Form.NOT_STATE:
        return False
    if isinstance(tree, dict | list | tuple):
        return any(map(_is_more_than_flags, tree.values() if isinstance(tree, dict) else tree))
    return tree is not None and not isinstance(tree, bool | str)
