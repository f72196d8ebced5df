"""Reads and writes an optimizer's state, whether torch's attributes hold it or its `state_dict`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from relume import ContractError, UnsupportedError
from relume.plugin import Keys, Scope, spell
from relume_torch._framework.classes import class_name, is_instance
from relume_torch._framework.members import Member, members_of
from relume_torch._private.optimizers import customises_state, local_optimizer

NOT_OPTIONS = ("params", "param_names")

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

    `read` sets `slots`, `groups` and `extra`. Only `write` changes the optimizer.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.holder = _state_holder(optimizer)
        """The optimizer that has the state: this one, or this rank's share of it under ZeRO."""
        self.name = class_name(self.holder)
        self.is_custom = customises_state(self.holder)
        """True if it has hooks or overrides, so that its state goes through `state_dict`."""
        self.slots: dict[Any, Slots] = {}
        self.groups: list[dict[str, Any]] = []
        self.extra: dict[Any, Any] = {}
        """The rest of a `state_dict`. Its `state` has the entries that belong to no parameter."""
        self._keys: dict[torch.Tensor, Any] = {}
        """Each parameter's key in a custom `state_dict`."""

    def read(self) -> None:
        if self.is_custom:
            self._read_state_dict()
            return
        self.slots, self.groups = self.holder.state, self.optimizer.param_groups
        shared = {key: part for key, part in self.slots.items() if not torch.is_tensor(key)}
        self.extra = {"state": shared} if shared else {}

    def _read_state_dict(self) -> None:
        self.extra = dict(self.holder.state_dict())
        state = dict(self.extra.pop("state", {}))
        self.groups = self.extra.pop("param_groups", [])
        own_groups = self.optimizer.param_groups
        sizes = [len(group.get("params", ())) for group in self.groups]
        if sizes != [len(group["params"]) for group in own_groups]:
            raise UnsupportedError(
                f"the state_dict of a {self.name} does not have torch's layout, so its state "
                "cannot be bound to parameters; save the optimizers inside it"
            )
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

    def trained(self, scope: Scope, among: object = None) -> list[Trained]:
        """List the members in the optimizer's order. `among` is as in `Scope.id_of`."""
        found = []
        identities: dict[Keys, object] = {}
        for index, group in enumerate(self.optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                for member in members_of(parameter):
                    keys = scope.id_of(member.identity, among)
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
        if self.is_custom:
            self._write_state_dict(slots, options, extra)
            return
        holder = self.holder
        for parameter, own in slots.items():
            if own:
                holder.state[parameter] = own
            else:
                holder.state.pop(parameter, None)
        holder.state.update(extra.get("state", {}))
        for index, own in options.items():
            self.optimizer.param_groups[index].update(own)
            holder.param_groups[index].update(own)
        if upgrade:
            holder.__setstate__({"state": holder.state, "param_groups": holder.param_groups})

    def _write_state_dict(
        self, slots: dict[torch.Tensor, Slots], options: dict[int, Options], extra: dict[Any, Any]
    ) -> None:
        all_slots = {**self.slots, **slots}
        state = {self._keys[parameter]: own for parameter, own in all_slots.items() if own}
        state |= extra.get("state", {})
        groups = [group | options.get(index, {}) for index, group in enumerate(self.groups)]
        self.holder.load_state_dict({**extra, "state": state, "param_groups": groups})
        # torch's own loading casts each slot to its parameter's dtype, and mangles text.
        for parameter, exact in slots.items():
            loaded = self.holder.state.get(parameter, {})
            for name in exact.keys() & loaded.keys():
                if isinstance(exact[name], str) or _was_cast(exact[name], loaded[name]):
                    loaded[name] = exact[name]


def options_of(group: dict[Any, Any]) -> Options:
    return {name: option for name, option in group.items() if name not in NOT_OPTIONS}


def _state_holder(optimizer: Optimizer) -> Optimizer:
    if not is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return optimizer
    local = local_optimizer(optimizer)
    if local is None:
        raise UnsupportedError("its state is hidden in DDP; use overlap_with_ddp=False")
    return local


def _was_cast(exact: object, loaded: object) -> bool:
    return (
        isinstance(exact, torch.Tensor)
        and isinstance(loaded, torch.Tensor)
        and exact.dtype != loaded.dtype
        and torch.equal(exact.to(loaded), loaded)
    )
