"""Restores an optimizer: from relume's own tree, or from an ordinary `state_dict`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import LBFGS

from relume import ContractError, Leaf
from relume.plugin import Branch, Fields, Keys, Scope, Stage, dig, nest, spell
from relume_torch._framework.binding import (
    Binding,
    GroupPair,
    bind_foreign,
    check_shapes,
    pair_groups,
)
from relume_torch._framework.companions import Companions
from relume_torch._framework.live_optimizer import (
    NOT_OPTIONS,
    LiveOptimizer,
    Options,
    Slots,
    Trained,
    options_of,
)
from relume_torch._framework.members import Member
from relume_torch._framework.values import constant

_HOST = torch.device("cpu")
_COUNTERS = ("step", "mu_product")


class OptimizerTarget:
    """Owns the state that one restore gives one optimizer.

    `offer` checks the saved tree and gives a target for it. The branches in that target leave
    their values here as they are read, and `apply` hands them all to the optimizer.
    """

    def __init__(self, live: LiveOptimizer) -> None:
        self._live = live
        self._companions = Companions()
        self._is_foreign = False
        """True if what was saved is an ordinary `state_dict`."""
        self._slots: dict[torch.Tensor, Slots] = {}
        """What each parameter's state becomes. One that is not listed keeps its own."""
        self._options: dict[int, Options] = {}
        self._extra: dict[Any, Any] = {}

    def offer(self, scope: Scope) -> Fields:
        live, saved = self._live, scope.saved
        if not isinstance(saved, dict) or not isinstance(saved.get("param_groups"), list):
            raise ContractError(f"the target is a {live.name}, and no optimizer was saved there")
        self._is_foreign = "class" not in saved
        self._extra = live.extra
        fields = Fields()
        if self._is_foreign:
            trained = live.trained(scope)
            binding = bind_foreign(live.holder, trained, scope)
        else:
            trained = live.trained(scope, among=saved.get("group_of"))
            binding = self._bind_by_id(saved, trained, scope)
            fields["class"] = None
            fields["group_of"] = nest((entry.keys, entry.group) for entry in trained)
            if "position_of" in saved:
                fields["position_of"] = None
        fields["param_groups"] = Fields(
            (before, self._offer_options(now, saved["param_groups"][before]))
            for now, before in binding.saved_group.items()
        )
        fields["state"] = nest(self._offer_state(saved, trained, binding))
        for key in saved.keys() - {"class", "group_of", "position_of", *fields}:
            present = live.extra if key == "extra" else live.extra.get(key)
            fields[key] = Branch(constant(present), partial(self._take_extra, key), replaced=True)
        return fields

    def apply(self) -> None:
        self._live.write(self._slots, self._options, self._extra, upgrade=self._is_foreign)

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
        held = {id(own) for group in self._live.holder.param_groups for own in group["params"]}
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
            if slots:
                saved_options = saved["param_groups"][binding.saved_group[index]]
                options = self._live.groups[index] | saved_options
                yield saved_keys, self._offer_slots(member, slots, options)
            elif self._is_foreign or dig(saved.get("group_of"), keys) is not None:
                # It was saved before its first step, so any state that it has now must go.
                self._slots.setdefault(member.parameter, {})

    def _offer_options(self, index: int, saved: Options) -> Branch:
        group = self._live.groups[index]

        def content(scope: Scope) -> Fields:
            return Fields(
                (name, None if name in NOT_OPTIONS else self._offer_whole(part, group.get(name)))
                for name, part in saved.items()
            )

        def rebuild(options: Fields) -> None:
            self._options[index] = options_of(_without_unread(options, saved))

        return Branch(content, rebuild, Stage.OPTIMIZER)

    def _offer_whole(self, saved: object, present: object) -> object:
        device = present.device if isinstance(present, torch.Tensor) else _HOST
        return self._companions.offer_whole(saved, present, device)

    def _offer_slots(self, member: Member, saved: Any, options: Options) -> Branch:
        present = self._live.slots.get(member.parameter, {})
        # torch counts steps on the host, except when fused or capturable, and in ASGD (`t0`).
        counts_on_host = not (options.get("fused") or options.get("capturable") or "t0" in options)
        # Another library may use torch's names for slots of its own shapes.
        has_torch_slots = self._is_foreign or self._live.name.startswith("torch.")

        def offer(name: Hashable, part: object) -> object:
            if name in _COUNTERS and counts_on_host and type(part) is Leaf and not part.shape:
                return self._offer_whole(part, present.get(name))
            return self._companions.offer(member, name, part, present.get(name))

        def content(scope: Scope) -> Fields:
            if not isinstance(saved, dict):
                raise ContractError(f"it should hold a parameter's slots, and is {saved!a}")
            if member.shape is not None and has_torch_slots:
                check_shapes(member.shape, saved)
            return Fields((name, offer(name, part)) for name, part in saved.items())

        def rebuild(restored: Fields) -> None:
            slots = _without_unread(restored, saved)
            if member.is_packed and not _agree(self._slots.get(member.parameter, slots), slots):
                raise _unlike_steps("a parameter")
            self._slots[member.parameter] = slots

        return Branch(content, rebuild, Stage.OPTIMIZER)

    def _take_extra(self, key: Hashable, value: Any) -> None:
        """relume's tree has it all under `extra`, and a `state_dict` has it beside `state`."""
        self._extra = value if key == "extra" else {**self._extra, key: value}


def _unlike_steps(name: str) -> ContractError:
    return ContractError(
        f"FSDP1 flattens {name} with parameters that have taken another number of steps; use "
        "use_orig_params=True"
    )


def _agree(some: Slots, others: Slots) -> bool:
    return all(part is others[name] or bool(part == others[name]) for name, part in some.items())


def _without_unread(restored: Fields, saved: dict[Any, Any]) -> dict[Any, Any]:
    """Drop what `keep` left unread, where the target had nothing to keep."""
    read = {}
    for key, part in restored.items():
        is_placeholder = isinstance(part, Branch) or (part is None and saved[key] is not None)
        if not is_placeholder:
            read[key] = part
    return read
