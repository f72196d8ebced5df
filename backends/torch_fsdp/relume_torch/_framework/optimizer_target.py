"""Restores an optimizer: from relume's own tree, or from an ordinary `state_dict`."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import LBFGS

from relume import ContractError, Leaf
from relume.plugin import Branch, Fields, Keys, Scope, Stage, dig, nest, spell
from relume_torch._formats.forms import has_forms, parts_of
from relume_torch._framework.attributes import is_code
from relume_torch._framework.binding import (
    Binding,
    GroupPair,
    bind_foreign,
    check_shapes,
    looks_elementwise,
    pair_groups,
)
from relume_torch._framework.companions import Companions
from relume_torch._framework.gaps import warn_of_gaps
from relume_torch._framework.kept_rates import note_rates
from relume_torch._framework.live_optimizer import (
    LONE_SLOT,
    NOT_OPTIONS,
    UNNAMED,
    LiveOptimizer,
    Options,
    Slots,
    Trained,
    is_filled,
    options_of,
)
from relume_torch._framework.members import Member
from relume_torch._framework.owner import Owner
from relume_torch._framework.remainder import (
    load_state_dict,
    load_wrappers,
    offer_remainder,
    offer_wrappers,
)
from relume_torch._framework.unpacking import (
    ABSENT,
    Pending,
    Unpacker,
    discard,
    refuse_unmade,
    settle,
)
from relume_torch._framework.values import constant

_HOST = torch.device("cpu")
_ONLY_CHECKED = {"class", "position_of", "raw_slots", "shares_slots"}
_COUNTERS = ("step", "mu_product")


class OptimizerTarget:
    """Owns the state that one restore gives one optimizer.

    `offer` checks the saved tree and gives a target for it. The branches in that target leave
    their values here as they are read, and `apply` hands them all to the optimizer.
    """

    def __init__(self, live: LiveOptimizer, owner: Owner) -> None:
        self._live, self._owner, self._saved = live, owner, owner.scope.saved
        self._companions = Companions()
        self._unpacker = Unpacker(owner, self._companions, self._saved.get("group_of"))
        self._is_foreign = "class" not in self._saved
        """True if what was saved is an ordinary `state_dict`."""
        self._slots: dict[torch.Tensor, Slots] = {}
        """What each parameter's state becomes. One that is not listed keeps its own."""
        self._options: dict[int, Options] = {}
        self._unread_rates: list[set[str]] = []
        self._extra: dict[Any, Any] = dict(live.extra)
        if not self._is_foreign and "extra" not in self._saved:
            # It was saved before it had entries that belong to no parameter.
            self._extra.pop("state", None)

    def offer(self) -> Fields:
        live, saved = self._live, self._saved
        scope, trained = self._owner.scope, self._owner.trained
        fields = Fields()
        if self._is_foreign and live.hides_state_dict:
            raise ContractError(
                f"it has torch's layout, and the state_dict of a {live.name} does not; build the "
                "optimizer that was saved"
            )
        if self._is_foreign:
            binding = bind_foreign(live, trained, scope)
        else:
            binding = self._bind_by_id(saved, trained, scope)
            fields.update(self._offer_own_parts())
        fields["param_groups"] = Fields(
            (before, self._offer_options(now, saved["param_groups"][before]))
            for now, before in binding.saved_group.items()
        )
        if "layout" in saved and not self._is_foreign:
            fields["layout"], fields.optional = discard(saved["layout"]), frozenset({"layout"})
        fields["state"] = nest(self._offer_state(saved, trained, binding))
        if self._is_foreign:
            fields["state"].update(self._offer_shared_entries())
        for key in saved.keys() - fields.keys():
            fields[key] = self._offer_extra(key)
        warn_of_gaps(live, self._owner)
        return fields

    def apply(self, restored: Fields) -> None:
        """Load from the outside in, since a wrapper's own loading may reach what is inside."""
        if not self._is_foreign:
            load_wrappers(self._owner, restored.get("wrappers", Fields()))
            load_state_dict(self._live.holder, restored)
        self._live.write(self._slots, self._options, self._extra, upgrade=self._is_foreign)
        if any(self._live.groups):
            note_rates(self._live.optimizer, kept=any(self._unread_rates))
        if not self._is_foreign:
            settle(restored.get("attributes"))

    def _offer_own_parts(self) -> Fields:
        """Offer the parts that only relume's tree has."""
        owner, saved = self._owner, self._saved
        fields = Fields(dict.fromkeys(saved.keys() & _ONLY_CHECKED))
        fields["group_of"] = nest((entry.keys, entry.group) for entry in owner.trained)
        if "parameters" in saved:
            unnamed = [entry for entry in owner.trained if entry.keys[0] == UNNAMED]
            fields["parameters"] = nest((entry.keys, entry.member.parameter) for entry in unnamed)
        fields.update(offer_remainder(self._unpacker, self._live.holder, saved))
        wrappers = offer_wrappers(owner, self._unpacker, saved.get("wrappers", {}))
        return Fields(fields, wrappers=wrappers) if wrappers else fields

    def _offer_extra(self, key: Hashable) -> Branch:
        """relume's tree has it all under `extra`, and a `state_dict` has it beside `state`."""
        saved, extra = self._saved[key], self._live.extra
        present = extra if key == "extra" else extra.get(key)

        def content(scope: Scope) -> object:
            self._refuse_unmade(saved, present)
            return self._unpacker.offer(saved, copy(present)) if has_forms(saved) else present

        def rebuild(restored: Any) -> None:
            value = settle(restored, restored)
            self._extra = value if key == "extra" else {**self._extra, key: value}

        return Branch(content, rebuild, replaced=True)

    def _offer_shared_entries(self) -> Iterator[tuple[Hashable, Branch]]:
        """Offer what an ordinary `state_dict` has in its `state` for no parameter."""
        groups, state = self._saved["param_groups"], self._saved.get("state") or {}
        listed = {str(key) for group in groups for key in group["params"]}
        present = self._live.extra.get("state", {})

        def take(key: Hashable, value: object) -> None:
            self._extra["state"] = {**self._extra.get("state", {}), key: value}

        for key, part in state.items():
            if isinstance(key, str) and key not in listed:
                self._refuse_unmade(part, present.get(key))
                yield key, Branch(constant(present.get(key)), partial(take, key), replaced=True)

    def _refuse_unmade(self, saved: object, present: object = None) -> None:
        if self._is_foreign:
            refuse_unmade(saved, present, self._owner.scope.trust)

    def _bind_by_id(
        self, saved: dict[Any, Any], trained: Sequence[Trained], scope: Scope
    ) -> Binding:
        """Check relume's own tree. The core reports a parameter that only one side has."""
        live = self._live
        if saved["class"] != live.name:
            raise ContractError(
                f"it was saved from a {saved['class']!a}, and the target is a {live.name!a}; "
                "build the same optimizer, or leave it out of the target"
            )
        if live.shares_slots != ("shares_slots" in saved):
            raise ContractError(
                "it shares its slots with its wrapper on only one side; build it as it was saved"
            )
        # Its history is flat, so it depends on the order of the parameters.
        if isinstance(live.optimizer, LBFGS) and any(
            dig(saved.get("position_of"), entry.keys) != position
            for position, entry in enumerate(trained)
        ):
            raise ContractError("LBFGS needs the same parameters in the same order as when saved")
        pairs = []
        for entry in trained:
            before = dig(saved.get("group_of"), entry.keys)
            if before is not None:
                pairs.append(GroupPair(spell(entry.keys), now=entry.group, before=before))
        return Binding(
            saved_keys={entry.keys: entry.keys for entry in trained},
            saved_group=pair_groups(pairs, saved["param_groups"], live.groups, scope),
        )

    def _offer_state(
        self, saved: Any, trained: Sequence[Trained], binding: Binding
    ) -> Iterator[tuple[Keys, Branch]]:
        # Under ZeRO, other ranks hold the state of the rest.
        groups = getattr(self._live.holder, "param_groups", [])
        held = {id(own) for group in groups for own in group["params"]}
        packed_names: dict[int, set[Any]] = {}
        for index, keys, member in trained:
            if id(member.parameter) not in held:
                continue
            saved_keys = binding.saved_keys[keys]
            slots = dig(saved.get("state"), saved_keys) if member.is_here else None
            if member.is_packed:
                names = set(slots) if isinstance(slots, dict) else set()
                packed_names.setdefault(id(member.parameter), names)
                if packed_names[id(member.parameter)] != names:
                    raise _unlike_steps(spell(keys))
            if is_filled(slots):
                saved_options = saved["param_groups"][binding.saved_group[index]]
                options = self._live.own_groups[index] | saved_options
                yield saved_keys, self._offer_slots(member, slots, options)
            elif self._is_foreign or dig(saved.get("group_of"), keys) is not None:
                # It was saved before its first step, so any state that it has now must go.
                self._slots.setdefault(member.parameter, {})

    def _offer_options(self, index: int, saved: Options) -> Branch:
        group = self._live.own_groups[index]
        # Until the group is read, it may be that `keep` names all of it.
        unread = {"lr"} & saved.keys()
        self._unread_rates.append(unread)

        def offer(name: str, part: object) -> object:
            if name in NOT_OPTIONS:
                return None
            present = group.get(name, ABSENT)
            if name == "lr" or is_code(present) or self._needs_unpacking(part):
                return self._offer_object(part, present)
            if isinstance(present, torch.dtype | torch.device) and isinstance(part, str):
                return present
            return self._offer_whole(part, group.get(name))

        def rebuild(restored: Fields) -> None:
            if isinstance(restored.get("lr"), Pending):
                unread.clear()
            self._options[index] = options_of(_without_unread(restored, saved, {}))

        def content(scope: Scope) -> Fields:
            return Fields((name, offer(name, part)) for name, part in saved.items())

        return Branch(content, rebuild, Stage.OPTIMIZER)

    def _needs_unpacking(self, saved: object) -> bool:
        if not isinstance(saved, dict | list | tuple | deque):
            return False
        has_objects = any(getattr(part, "kind", "") for part in parts_of(saved))
        return has_forms(saved) or (self._is_foreign and has_objects)

    def _offer_object(self, saved: object, present: object, member: Member | None = None) -> Branch:
        """Refuse only once it is clear that `keep` does not name this part."""
        branch = self._unpacker.offer(saved, present, member)

        def content(scope: Scope) -> object:
            self._refuse_unmade(saved, present)
            return branch.content(scope)

        return replace(branch, content=content)

    def _offer_whole(self, saved: object, present: object) -> object:
        device = present.device if isinstance(present, torch.Tensor) else _HOST
        return self._companions.offer_whole(saved, present, device)

    def _offer_slots(self, member: Member, saved: Any, options: Options) -> Branch:
        present = self._live.slots.get(member.parameter, {})
        present = present if isinstance(present, dict) else {LONE_SLOT: present}
        # torch counts steps on the host, except when fused or capturable, and in ASGD (`t0`).
        counts_on_host = not (options.get("fused") or options.get("capturable") or "t0" in options)
        # Another library may use torch's names for slots of its own shapes.
        has_torch_slots = self._live.name.startswith("torch.") or (
            self._is_foreign and looks_elementwise(member.shape, saved)
        )

        def offer(name: Hashable, part: object) -> object:
            if name in _COUNTERS and counts_on_host and type(part) is Leaf and not part.shape:
                return self._offer_whole(part, present.get(name))
            if type(part) is not Leaf and self._needs_unpacking(part):
                return self._offer_object(part, present.get(name, ABSENT), member)
            return self._companions.offer(member, name, part, present.get(name))

        def content(scope: Scope) -> Fields:
            if not isinstance(saved, dict):
                raise ContractError(f"it should hold a parameter's slots, and is {saved!a}")
            if type(saved) is Fields and saved.kind:
                self._refuse_unmade(saved)
            if member.shape is not None and has_torch_slots:
                check_shapes(member.shape, saved)
            return Fields((name, offer(name, part)) for name, part in saved.items())

        def rebuild(restored: Fields) -> None:
            slots = _without_unread(restored, saved, present)
            if member.is_packed and not _agree(self._slots.get(member.parameter, slots), slots):
                raise _unlike_steps("a parameter")
            self._slots[member.parameter] = slots

        return Branch(content, rebuild, Stage.OPTIMIZER)


def _unlike_steps(name: str) -> ContractError:
    return ContractError(
        f"FSDP1 flattens {name} with parameters that have taken another number of steps; use "
        "use_orig_params=True"
    )


def _agree(some: Slots, others: Slots) -> bool:
    return all(part is others[name] or bool(part == others[name]) for name, part in some.items())


def _without_unread(restored: Fields, saved: dict[Any, Any], present: Slots) -> dict[Any, Any]:
    """Give the target's own value for what `keep` left unread, or drop it if there is none."""
    read = {}
    for key, part in restored.items():
        is_placeholder = isinstance(part, Branch) or (part is None and saved[key] is not None)
        value = present.get(key, ABSENT) if is_placeholder else settle(part, part)
        if value is not ABSENT:
            read[key] = value
    return read
