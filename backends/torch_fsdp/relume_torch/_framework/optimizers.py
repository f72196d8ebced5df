"""Optimizers, with their state bound to parameter IDs.

The saved tree is `class`, `param_groups` (the options of each group), and `group_of` and `state`,
both arranged by ID so that the stages of a pipeline unite. `position_of` is there if the order of
the parameters matters, or is not that of `group_of`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Array, Branch, Fields, Keys, Scope, Stage, dig, nest, spell
from relume_torch._formats.torch.optimizers import flatten
from relume_torch._framework import binding
from relume_torch._framework.binding import Members
from relume_torch._framework.companions import Companions
from relume_torch._framework.members import Member, members_of
from relume_torch._framework.tensors import is_instance
from relume_torch._framework.values import class_name, given
from relume_torch._private.optimizers import customises_state, local_optimizer

_NOT_OPTIONS = ("params", "param_names")
_HOST = torch.device("cpu")
_COUNTERS = ("step", "mu_product")
_UNLIKE = (
    "FSDP1 flattens {} with parameters that have taken another number of steps; use "
    "use_orig_params=True"
)


def describe_optimizer(optimizer: Optimizer) -> Branch:
    described = _Optimizer(optimizer)
    return Branch(described.content, described.rebuild, Stage.OPTIMIZER)


class _Optimizer:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = self._holder = optimizer
        self._name = class_name(optimizer)
        if is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            if (local := local_optimizer(optimizer)) is None:
                raise UnsupportedError("its state is hidden in DDP; use overlap_with_ddp=False")
            self._holder, self._name = local, class_name(local)
        self._is_custom = customises_state(self._holder)
        self._companions = Companions()
        self._slots: dict[torch.Tensor, dict[Any, Any]] = {}
        """In a restore, what each parameter's state becomes."""
        self._options: dict[int, dict[Any, Any]] = {}

    def content(self, scope: Scope) -> Fields:
        self._state, self._groups, self._extra = self._present()
        return self._offer(scope) if scope.restoring else self._list(scope)

    def _present(self) -> tuple[dict[Any, Any], list[dict[str, Any]], dict[Any, Any]]:
        """Give the slots by parameter, the groups, and whatever else the optimizer keeps."""
        if not self._is_custom:
            state: dict[Any, Any] = self._holder.state
            shared = {key: part for key, part in state.items() if not torch.is_tensor(key)}
            return state, self._optimizer.param_groups, {"state": shared} if shared else {}
        extra = dict(self._holder.state_dict())
        state, groups = dict(extra.pop("state", {})), extra.pop("param_groups", [])
        own = self._optimizer.param_groups
        if [len(group.get("params", ())) for group in groups] != [len(g["params"]) for g in own]:
            raise UnsupportedError(
                f"the state_dict of a {self._name} does not have torch's layout, so its state "
                "cannot be bound to parameters; save the optimizers inside it"
            )
        self._positions = {
            parameter: position
            for group, packed in zip(own, groups, strict=True)
            for parameter, position in zip(group["params"], packed["params"], strict=True)
        }
        slots = {p: state.pop(key) for p, key in self._positions.items() if key in state}
        return slots, groups, extra | ({"state": state} if state else {})

    def _members(self, scope: Scope, among: object = None) -> Iterator[tuple[int, Keys, Member]]:
        taken: dict[Keys, object] = {}
        for index, group in enumerate(self._optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                for member in members_of(parameter):
                    if (keys := scope.id_of(member.identity, among)) is None:
                        raise ContractError(
                            f"its parameter {position} of group {index}, of shape "
                            f"{tuple(parameter.shape)}, is in no model of this state; put the "
                            "model or the tensor that it trains in the state too"
                        )
                    if taken.setdefault(keys, member.identity) is not member.identity:
                        raise ContractError(
                            f"two of its parameters are read from {spell(keys)}, and only one can "
                            "have that one's state; restore without the optimizer"
                        )
                    yield index, keys, member

    def _list(self, scope: Scope) -> Fields:
        members = list(self._members(scope))
        self._expect_inner(scope)
        slots = {
            keys: Fields((name, _as_slot(member.describe(slot))) for name, slot in found.items())
            for _, keys, member in members
            if member.is_here and (found := self._state.get(member.parameter))
        }
        fields = Fields({"class": self._name})
        fields["param_groups"] = [Fields(_options(group)) for group in self._groups]
        fields["group_of"] = nest((keys, index) for index, keys, _ in members)
        fields["state"] = nest(slots)
        if isinstance(self._optimizer, LBFGS) or _is_shuffled(members, fields["group_of"]):
            fields["position_of"] = nest((keys, n) for n, (_, keys, _) in enumerate(members))
        if self._extra:
            fields["extra"] = Branch(given(self._extra), dict, replaced=True)
        return fields

    def _expect_inner(self, scope: Scope) -> None:
        """A wrapper such as SAM may step another optimizer, and leave out that one's state."""
        if self._is_custom and self._state:
            return
        for name, inner in vars(self._holder).items():
            if isinstance(inner, Optimizer) and inner.state and inner.state is not self._state:
                scope.expect(
                    inner,
                    f"the state of its inner optimizer {name!a} is not in its state_dict, so it "
                    "is not saved; put that optimizer in the state too",
                )

    def _offer(self, scope: Scope) -> Fields:
        saved = scope.saved
        if not isinstance(saved, dict) or not isinstance(saved.get("param_groups"), list):
            raise ContractError(f"the target is a {self._name}, and no optimizer was saved there")
        self._is_foreign = "class" not in saved
        if self._is_foreign:
            members = list(self._members(scope))
            places, order = binding.bind_foreign(self._holder, members, scope)
            fields = Fields()
        else:
            members = list(self._members(scope, saved.get("group_of")))
            places = {keys: keys for _, keys, _ in members}
            order = self._check(saved, members, scope)
            fields = Fields({"class": None})
            fields["group_of"] = nest((keys, index) for index, keys, _ in members)
            if "position_of" in saved:
                fields["position_of"] = None
        fields["param_groups"] = Fields(
            (before, self._offer_options(now, saved["param_groups"][before]))
            for now, before in order.items()
        )
        fields["state"] = nest(self._offer_state(saved, members, places, order))
        for key in saved.keys() - {"class", "group_of", "position_of", *fields}:
            hint = self._extra if key == "extra" else self._extra.get(key)
            fields[key] = Branch(given(hint), partial(self._take, key), replaced=True)
        return fields

    def _offer_state(
        self, saved: Any, members: Members, places: dict[Keys, Keys], order: dict[int, int]
    ) -> Iterator[tuple[Keys, Branch]]:
        held = {id(p) for group in self._holder.param_groups for p in group["params"]}
        names: dict[int, set[Any]] = {}
        for index, keys, member in members:
            if id(member.parameter) not in held:
                continue
            slots = dig(saved.get("state"), places[keys]) if member.is_here else None
            own = set(slots) if isinstance(slots, dict) else set()
            if member.is_packed and names.setdefault(id(member.parameter), own) != own:
                raise ContractError(_UNLIKE.format(spell(keys)))
            if slots:
                options = self._groups[index] | saved["param_groups"][order[index]]
                yield places[keys], self._offer_slots(member, slots, options)
            elif self._is_foreign or dig(saved.get("group_of"), keys) is not None:
                self._slots.setdefault(member.parameter, {})

    def _check(self, saved: dict[Any, Any], members: Members, scope: Scope) -> dict[int, int]:
        """Give the saved index of each group. The core reports a parameter that either lacks."""
        if saved["class"] != self._name:
            raise ContractError(
                f"it was saved from a {saved['class']!a}, and the target is a {self._name!a}; "
                "build the same optimizer, or leave it out of the target"
            )
        # Its history is flat, so it depends on the order of the parameters.
        if isinstance(self._optimizer, LBFGS) and any(
            dig(saved.get("position_of"), keys) != n for n, (_, keys, _) in enumerate(members)
        ):
            raise ContractError("LBFGS needs the same parameters in the same order as when saved")
        known = [(index, dig(saved.get("group_of"), keys), keys) for index, keys, _ in members]
        pairs = [(now, before, spell(keys)) for now, before, keys in known if before is not None]
        return binding.pair_groups(pairs, saved["param_groups"], self._groups, scope)

    def _offer_options(self, index: int, saved: dict[Any, Any]) -> Branch:
        group = self._groups[index]

        def content(scope: Scope) -> Fields:
            return Fields(
                (name, None if name in _NOT_OPTIONS else self._option(part, group.get(name)))
                for name, part in saved.items()
            )

        def rebuild(options: Fields) -> None:
            self._options[index] = _options(_taken(options, saved))

        return Branch(content, rebuild, Stage.OPTIMIZER)

    def _option(self, saved: object, present: object) -> object:
        device = present.device if isinstance(present, torch.Tensor) else _HOST
        return self._companions.offer_whole(saved, present, device)

    def _offer_slots(self, member: Member, saved: Any, options: dict[str, Any]) -> Branch:
        present = self._state.get(member.parameter, {})
        # torch counts on the host, unless the step runs wholly on the device.
        on_host = not (options.get("fused") or options.get("capturable") or "t0" in options)

        def offer(name: Hashable, part: object) -> object:
            if name in _COUNTERS and on_host and type(part) is Leaf and not part.shape:
                return self._option(part, present.get(name))
            return self._companions.offer(member, name, part, present.get(name))

        def content(scope: Scope) -> Fields:
            if not isinstance(saved, dict):
                raise ContractError(f"it should hold a parameter's slots, and is {saved!a}")
            # Another library may use torch's names for slots of its own shapes.
            if member.shape is not None and (self._is_foreign or self._name.startswith("torch.")):
                binding.check_shapes(member.shape, saved)
            return Fields((name, offer(name, part)) for name, part in saved.items())

        def rebuild(slots: Fields) -> None:
            taken = _taken(slots, saved)
            if member.is_packed and not _agree(self._slots.get(member.parameter, taken), taken):
                raise ContractError(_UNLIKE.format("a parameter"))
            self._slots[member.parameter] = taken

        return Branch(content, rebuild, Stage.OPTIMIZER)

    def _take(self, key: Hashable, value: Any) -> None:
        self._extra = value if key == "extra" else {**self._extra, key: value}

    def rebuild(self, restored: Fields) -> Optimizer:
        holder = self._holder
        if self._is_custom:
            self._load_custom()
            return self._optimizer
        for parameter, slots in self._slots.items():
            if slots:
                holder.state[parameter] = slots
            else:
                holder.state.pop(parameter, None)
        holder.state.update(self._extra.get("state", {}))
        for index, options in self._options.items():
            self._optimizer.param_groups[index].update(options)
            holder.param_groups[index].update(options)
        if self._is_foreign:
            # This upgrades the state of older releases, such as a step that is an int.
            holder.__setstate__({"state": holder.state, "param_groups": holder.param_groups})
        return self._optimizer

    def _load_custom(self) -> None:
        slots = {**self._state, **self._slots}
        state = {self._positions[parameter]: found for parameter, found in slots.items() if found}
        groups = [group | self._options.get(n, {}) for n, group in enumerate(self._groups)]
        state |= self._extra.get("state", {})
        self._holder.load_state_dict({**self._extra, "state": state, "param_groups": groups})
        # torch's own loading casts each slot to its parameter's dtype, and mangles text.
        for parameter, found in self._slots.items():
            loaded = self._holder.state.get(parameter, {})
            for name in found.keys() & loaded.keys():
                if isinstance(found[name], str) or _was_cast(found[name], loaded[name]):
                    loaded[name] = found[name]


def _is_shuffled(members: Members, group_of: object) -> bool:
    """Say whether arranging by ID has lost the order of the parameters within a group."""
    listed = sorted(flatten(group_of), key=itemgetter(1))
    return [keys for keys, _ in listed] != [keys for _, keys, _ in members]


def _agree(some: dict[Any, Any], others: dict[Any, Any]) -> bool:
    return all(part is others[name] or bool(part == others[name]) for name, part in some.items())


def _was_cast(exact: object, loaded: object) -> bool:
    return (
        isinstance(exact, torch.Tensor)
        and isinstance(loaded, torch.Tensor)
        and exact.dtype != loaded.dtype
        and torch.equal(exact.to(loaded), loaded)
    )


def _options(group: dict[Any, Any]) -> dict[Any, Any]:
    return {name: option for name, option in group.items() if name not in _NOT_OPTIONS}


def _taken(restored: Fields, saved: dict[Any, Any]) -> dict[Any, Any]:
    """Drop what `keep` left unread, where the target had nothing to keep."""
    return {
        key: part
        for key, part in restored.items()
        if (part is not None or saved[key] is None) and not isinstance(part, Branch)
    }


def _as_slot(described: object) -> object:
    if isinstance(described, Array):
        described.role = "slot"
    return described
