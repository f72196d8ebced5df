"""Reads and writes an optimizer's state, whether torch's attributes hold it or its `state_dict`."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch

from relume import ContractError, UnsupportedError
from relume.plugin import Keys, Scope, dig, spell
from relume_torch._formats.forms import parts_of
from relume_torch._framework.attributes import attributes_of
from relume_torch._framework.classes import class_name, is_instance
from relume_torch._framework.holders import all_optimizers, optimizers_in
from relume_torch._framework.members import Member, members_of
from relume_torch._private.optimizers import customises_state, local_optimizer

NOT_OPTIONS = ("params", "param_names")
UNNAMED = "in no model"
"""The first key in the ID of a parameter that is known only by its group and its position."""
LONE_SLOT = "whole state"
"""The name of a parameter's state where that is no dict of slots."""

Slots = dict[Any, Any]
"""One parameter's state, such as `{"step": ..., "exp_avg": ...}`."""
Options = dict[Any, Any]
"""One group's settings, such as `{"lr": ...}`."""


class Trained(NamedTuple):
    """A member that an optimizer trains, with the index of its group and its ID in the state."""

    group: int
    keys: Keys
    member: Member


class LiveOptimizer:
    """One optimizer, seen as slots by parameter, groups, and whatever else it keeps.

    Only `write` changes the optimizer. `around` has the IDs of the groups and slots that a wrapper
    outside it stands for. `saved` is None in a save. With `as_one`, a wrapper is what its
    own `state_dict` makes of it.
    """

    def __init__(self, optimizer: Any, around: frozenset[int], saved: Any, *, as_one: bool) -> None:
        self.optimizer = optimizer
        self.holder = _state_holder(optimizer)
        """The optimizer that has the state: this one, or this rank's share of it under ZeRO."""
        self.name = class_name(self.holder)
        self.own_groups: list[dict[str, Any]] = getattr(optimizer, "param_groups", [])
        self.slots: dict[Any, Slots] = {}
        self.groups: list[dict[str, Any]] = []
        self.extra: dict[Any, Any] = {}
        """The rest of a `state_dict`. Its `state` has the entries that belong to no parameter."""
        self._keys: dict[torch.Tensor, Any] = {}
        """Each parameter's key in a custom `state_dict`."""
        self.shares_slots = False
        """True if its slots are those of the wrapper around it, which saves them."""
        inner = [] if as_one else all_optimizers(self.holder)[1:]
        is_custom = customises_state(self.holder)
        # What it shares with a wrapper would be cut loose by its own loading.
        is_alone = not inner and around.isdisjoint(map(id, self.own_groups))
        has_layout = is_custom and is_alone and self._read_state_dict()
        self.bypasses_state_dict = has_layout and (
            self._lacks_slots() if saved is None else "raw_slots" in saved
        )
        self._uses_state_dict = has_layout and not self.bypasses_state_dict
        self.hides_state_dict = is_custom and not self._uses_state_dict
        """True if it has a `state_dict` of its own that `slots` and `extra` do not stand for."""
        if not self._uses_state_dict:
            self._read_attributes(around, as_one=as_one)

    def _read_attributes(self, around: frozenset[int], *, as_one: bool) -> None:
        self.groups = [{} if id(group) in around else group for group in self.own_groups]
        state = attributes_of(self.holder).get("state")
        if as_one or not optimizers_in(self.holder):
            state = getattr(self.holder, "state", None)
        self.shares_slots = id(state) in around
        self.slots = state if isinstance(state, dict) and not self.shares_slots else {}
        shared = {
            key: part for key, part in self.slots.items() if not isinstance(key, torch.Tensor)
        }
        self.extra = {"state": shared} if shared else {}

    def _lacks_slots(self) -> bool:
        """Say whether the `state_dict` that was read has left out a slot, or made another of it."""
        for parameter, own in getattr(self.holder, "state", {}).items():
            if parameter in self._keys and isinstance(own, dict):
                given = self.slots.get(parameter)
                names = given if isinstance(given, dict) else ()
                parts = set(map(id, parts_of(given)))
                if any(name not in names and id(own[name]) not in parts for name in own):
                    return True
        return False

    def has_stray_slots(self) -> bool:
        own = {id(parameter) for group in self.own_groups for parameter in group["params"]}
        return any(
            id(key) not in own and torch.is_tensor(key) and is_filled(slots)
            for key, slots in self.slots.items()
        )

    def _read_state_dict(self) -> bool:
        """Read nothing, and give False, if it does not have torch's layout."""
        whole, own_groups = self.holder.state_dict(), self.holder.param_groups
        if not isinstance(whole, dict) or not has_torch_layout({"state": {}} | whole):
            return False
        sizes = [len(group.get("params", ())) for group in whole["param_groups"]]
        if sizes != [len(group["params"]) for group in own_groups]:
            return False
        self.extra = dict(whole)
        state, self.groups = dict(self.extra.pop("state", {})), self.extra.pop("param_groups")
        self._keys = {
            parameter: key
            for own, packed in zip(own_groups, self.groups, strict=True)
            for parameter, key in zip(own["params"], packed["params"], strict=True)
        }
        self.slots = {}
        for parameter, key in self._keys.items():
            if key in state:
                self.slots[parameter] = state.pop(key)
        if state:
            self.extra["state"] = state
        return True

    def trained(self, scope: Scope, among: object, *, needs_model: bool) -> list[Trained]:
        """List the members in the optimizer's order. `among` is as in `Scope.id_of`."""
        found: list[Trained] = []
        identities: dict[Keys, object] = {}
        has_unnamed = dig(among, (UNNAMED,)) is not None
        for index, group in enumerate(self.own_groups):
            for position, parameter in enumerate(group["params"]):
                for member in members_of(parameter):
                    keys = scope.id_of(member.identity, among)
                    by_place = (UNNAMED, index, position)
                    if (keys is None and not needs_model) or (
                        has_unnamed and dig(among, by_place) is not None
                    ):
                        keys = by_place
                    if keys is None:
                        raise ContractError(
                            f"its parameter {position} of group {index}, of shape "
                            f"{tuple(parameter.shape)}, is in no model of this state; put the "
                            "model or the tensor that it trains in the state too"
                        )
                    identities.setdefault(keys, member.identity)
                    if identities[keys] is not member.identity:
                        raise ContractError(
                            f"two of its parameters are read from {spell(keys)}, and only one can "
                            "have that one's state; restore without the optimizer"
                        )
                    found.append(Trained(index, keys, member))
        return found

    def write(
        self,
        slots: dict[torch.Tensor, Slots],
        options: dict[int, Options],
        extra: dict[Any, Any],
        *,
        upgrade: bool,
    ) -> None:
        """Replace the given parameters' slots, and update the given groups' options.

        With `upgrade`, torch converts the state of its older releases, such as an int for a step.
        A custom optimizer leaves that to its own `load_state_dict`.
        """
        if self._uses_state_dict:
            self._write_state_dict(slots, options, extra)
            return
        holder = self.holder
        for parameter, own in slots.items():
            if own:
                self.slots[parameter] = own.get(LONE_SLOT, own)
            else:
                self.slots.pop(parameter, None)
        for key in self.extra.get("state", {}).keys() - extra.get("state", {}).keys():
            del self.slots[key]
        self.slots.update(extra.get("state", {}))
        for index, own in options.items():
            self.own_groups[index].update(own)
            if holder is not self.optimizer:
                holder.param_groups[index].update(own)
        if upgrade:
            holder.__setstate__({"state": holder.state, "param_groups": holder.param_groups})

    def _write_state_dict(
        self, slots: dict[torch.Tensor, Slots], options: dict[int, Options], extra: dict[Any, Any]
    ) -> None:
        all_slots = self.slots | {key: own.get(LONE_SLOT, own) for key, own in slots.items()}
        state = {self._keys[key]: own for key, own in all_slots.items() if is_filled(own)}
        state |= extra.get("state", {})
        groups = [group | options.get(index, {}) for index, group in enumerate(self.groups)]
        self.holder.load_state_dict({**extra, "state": state, "param_groups": groups})
        if self.holder is not self.optimizer:
            for index, own in options.items():
                self.own_groups[index].update(own)
        # torch's own loading casts each slot to its parameter's dtype, and mangles text.
        for parameter, exact in slots.items():
            loaded = self.holder.state.get(parameter, {})
            for name in exact.keys() & loaded.keys() if isinstance(loaded, dict) else ():
                if _was_mangled(exact[name], loaded[name]):
                    loaded[name] = exact[name]


def options_of(group: dict[Any, Any]) -> Options:
    return {name: option for name, option in group.items() if name not in NOT_OPTIONS}


def is_filled(slots: object) -> bool:
    return bool(slots) if isinstance(slots, dict) else slots is not None


def has_torch_layout(state_dict: Any) -> bool:
    if not isinstance(state_dict, dict) or not isinstance(state_dict.get("state"), dict):
        return False
    groups = state_dict.get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, dict) for group in groups)


def is_zero(optimizer: object) -> bool:
    return is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def _state_holder(optimizer: Any) -> Any:
    if not is_zero(optimizer):
        return optimizer
    local = local_optimizer(optimizer)
    if local is None:
        raise UnsupportedError("its state is hidden in DDP; use overlap_with_ddp=False")
    return local


def _was_mangled(exact: Any, loaded: Any) -> bool:
    """Say whether torch's loading, and not the optimizer's own, has changed a slot."""
    if isinstance(exact, str):
        return True
    if isinstance(exact, dict):
        return isinstance(loaded, dict) and (
            type(exact) is not type(loaded)
            or any(_was_mangled(exact[key], loaded[key]) for key in exact.keys() & loaded.keys())
        )
    if isinstance(exact, list | tuple | deque) and type(loaded) is type(exact):
        has_lost_bound = getattr(exact, "maxlen", None) != getattr(loaded, "maxlen", None)
        return has_lost_bound or any(map(_was_mangled, exact, loaded))
    return _was_cast(exact, loaded)


def _was_cast(exact: object, loaded: object) -> bool:
    return (
        isinstance(exact, torch.Tensor)
        and isinstance(loaded, torch.Tensor)
        and exact.dtype != loaded.dtype
        and torch.equal(exact.to(loaded), loaded)
    )
