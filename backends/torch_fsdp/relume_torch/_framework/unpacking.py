"""Gives the targets for what `packing` stored.

Each target is a branch that rebuilds to a `Pending`, and changes nothing until that is called. So
an owner can load its own `state_dict` first, and have the exact values go on top of that.
"""

from __future__ import annotations

import dataclasses
import inspect
import random
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from enum import Enum
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch

from relume import ContractError, Leaf, UntrustedError
from relume.plugin import Array, Branch, Fields, Keys, Scope, Stage, describe, dig, nest, spell
from relume_torch._formats.forms import FORM, Form, form_of, parts_of
from relume_torch._framework.attributes import attributes_of, changed_settings, is_code, is_plumbing
from relume_torch._framework.classes import class_named, full_name
from relume_torch._framework.companions import Companions, is_saved_tensor
from relume_torch._framework.destinations import device_of
from relume_torch._framework.holders import is_optimizer, is_scheduler
from relume_torch._framework.members import FlatMember, Member
from relume_torch._framework.owner import Owner

ABSENT: Any = object()
"""What the target has, or is to have, in a place where it has nothing."""

_GENERATORS = {full_name(kind): kind for kind in (torch.Generator, random.Random)}


@dataclasses.dataclass(frozen=True)
class Pending:
    """A part that has been read. `load` puts it in the target, and gives its new value."""

    load: Callable[[], Any]


def settle(part: object, present: object = ABSENT) -> Any:
    """Give the value of a restored part. One that `keep` names is still its branch."""
    return part.load() if isinstance(part, Pending) else present


def deferred(branch: Branch) -> Branch:
    def rebuild(restored: object) -> Pending:
        return Pending(lambda: branch.rebuild(restored))

    return dataclasses.replace(branch, rebuild=rebuild, stage=Stage.OPTIMIZER)


def discard(saved: Any) -> object:
    """Give a target that takes all of a saved tree, for nobody."""
    if isinstance(saved, dict) or _has_parts(saved):
        return Fields((key, discard(part)) for key, part in _entries(saved))
    return None


def refuse_unmade(saved: object, present: object, trust: bool) -> None:
    """Refuse the fields of an object that another tool pickled, which would pass for a dict.

    They are welcome where the target has an object that can load them, or code of its own.
    """
    name = saved.kind if type(saved) is Fields else ""
    if not name:
        held = dict(_entries(present)) if isinstance(present, dict | list | tuple) else {}
        for key, part in _entries(saved) if _has_parts(saved) else ():
            refuse_unmade(part, held.get(key), trust)
        return
    if is_saved_tensor(saved) or _is_record(class_named(name)) or is_code(present):
        return
    if isinstance(describe(present), Branch) or name in ("torch:dtype", "torch:device"):
        return
    if trust:
        raise ContractError(f"it holds a {name!a}, which unpickling could not make; import it")
    raise UntrustedError(
        f"it holds a {name!a}, which only unpickling can make; pass trust=True if you trust the "
        "file"
    )


class Unpacker:
    """Makes the targets for the parts of one owner, in one restore.

    Each method takes the `saved` tree and the `present` value, which is filled in place where it
    fits. `member` is the parameter that a part goes with, if any.
    """

    def __init__(self, owner: Owner, companions: Companions, known: object = None) -> None:
        self._owner, self._companions = owner, companions
        self._known = known
        """The parameters that the saved optimizer had, arranged by ID."""

    def attributes(self, saved: Any, value: object, member: Member | None = None) -> Branch:
        present = attributes_of(value)

        def load(parts: Fields) -> object:
            values = _settle_all(parts, {})
            is_owner = any(value is layer for layer in self._owner.layers)
            if is_owner and (changed := changed_settings(value, values)):
                was = ", ".join(f"{name}={values.pop(name)!a}" for name in changed)
                self._owner.scope.warn(
                    f"the {type(value).__name__} was saved with {was}, and goes on as it is built "
                    "now; build it as it was saved, or name these attributes in keep="
                )
            for name, new in values.items():
                object.__setattr__(value, name, new)
            return value

        def content() -> Fields:
            if not isinstance(saved, dict) or not all(type(name) is str for name in saved):
                raise ContractError("it should hold an object's attributes by name")
            parts = self._parts(saved, present, member)
            if member is None:
                parts.optional = frozenset(
                    name for name, part in saved.items() if not any(map(_is_inner, parts_of(part)))
                )
            return parts

        return _later(content, load)

    def offer(self, saved: Any, present: Any, member: Member | None = None) -> Branch:
        match form_of(saved):
            case Form.NOT_STATE:
                return _leave(saved, present)
            case Form.PARAMETER:
                return self._parameter(saved)
            case Form.BY_PARAMETER | Form.BY_IDENTITY:
                return self._keyed(saved, present)
            case Form.IN_ORDER:
                return self._in_order(saved, present)
            case Form.ARRAY:
                return _later(lambda: _array_target(saved, present), itemgetter("value"))
            case Form.HELPER:
                return self._helper(saved, present, member)
            case Form.LOADABLE:
                return self._loadable(saved, present, member)
        if inner := self._owner.describe_inner(present, self._owner.around):
            return deferred(inner) if saved is not None else _leave(saved, present)
        if _is_inner(saved):
            return _lacking(saved, present, "an optimizer or a scheduler")
        is_plain = not _has_parts(saved) and not isinstance(saved, Leaf)
        if is_code(present) or (is_plain and _is_fixture(present)):
            return _leave(saved, present)
        is_whole = is_saved_tensor(saved) or (type(saved) is Fields and saved.kind)
        if is_whole or not (isinstance(saved, dict) or _has_parts(saved)):
            return _later(lambda: self._whole(saved, present, member), lambda value: value)
        return self._container(saved, present, member)

    def _whole(self, saved: object, present: object, member: Member | None) -> object:
        if member and not isinstance(member, FlatMember):
            return self._companions.offer(member, None, saved, present)
        beside = next((entry.member.parameter for entry in self._owner.trained), None)
        anchor = present if isinstance(present, torch.Tensor) else beside
        # A lone number stays on the host, as torch's own counters do.
        is_counter = anchor is not present and isinstance(saved, Leaf) and not saved.shape
        device = torch.device("cpu") if anchor is None or is_counter else device_of(anchor)
        return self._companions.offer_whole(saved, present, device)

    def _parts(self, saved: Any, present: dict[Any, Any], member: Member | None) -> Fields:
        return Fields(
            (key, self.offer(part, present.get(key, ABSENT), member))
            for key, part in _entries(saved)
        )

    def _container(self, saved: Any, present: Any, member: Member | None) -> Branch:
        is_alike = isinstance(present, dict if isinstance(saved, dict) else type(saved))
        held = dict(_entries(present)) if is_alike else {}

        def load(parts: Fields) -> object:
            values = _settle_all(parts, held)
            if isinstance(saved, tuple):
                return tuple(values.values())
            blank = {} if type(saved) is Fields else copy(saved)
            return _refill(present if is_alike else blank, values)

        return _later(lambda: self._parts(saved, held, member), load)

    def _parameter(self, saved: Any) -> Branch:
        def content() -> object:
            if tuple(saved["id"]) not in self._owner.by_keys:
                raise ContractError(
                    f"it refers to {spell(saved['id'])}, which the optimizer does not train now; "
                    "give it the same parameters, or name this in keep="
                )
            return discard(saved)

        return _later(content, lambda _: self._owner.by_keys[tuple(saved["id"])].member.parameter)

    def _keyed(self, saved: Any, present: Any) -> Branch:
        owner = self._owner
        items = dict.fromkeys(present, True) if isinstance(present, set | frozenset) else present
        held, others = {}, {}
        for key, part in items.items() if isinstance(items, dict) else ():
            if entry := owner.entry_for(key):
                held[entry.keys] = part
            else:
                others[key] = part

        def content() -> Fields:
            fields = Fields(dict.fromkeys(saved))
            fields["values"] = self._offer_bound(saved["values"], held)
            fields["others"] = self._parts(saved["others"], others, None)
            return fields

        def load(parts: Fields) -> object:
            values = _settle_all(parts["others"], others)
            for keys, value in self._settle_bound(parts["values"], held).items():
                parameter = owner.by_keys[keys].member.parameter
                values[parameter if form_of(saved) is Form.BY_PARAMETER else id(parameter)] = value
            if saved.get("is_set"):
                return set(values)
            return _refill(present if isinstance(present, dict) else {}, values)

        return _later(content, load)

    def _in_order(self, saved: Any, present: Any) -> Branch:
        row = self._owner.row_like(present) or ()
        held = {entry.keys: present[index] for index, entry in enumerate(row)}

        def load(parts: Fields) -> object:
            values = self._settle_bound(parts["values"], held)
            return _refill(present if type(present) is list else [], values)

        return _later(
            lambda: Fields({FORM: None, "values": self._offer_bound(saved["values"], held)}), load
        )

    def _offer_bound(self, saved: Any, held: dict[Keys, Any]) -> Fields:
        """The core reports what is saved for a parameter that the optimizer has no more."""
        return nest(
            (keys, self.offer(part, held.get(keys, ABSENT), entry.member))
            for keys, entry in self._owner.by_keys.items()
            if (part := dig(saved, keys, ABSENT)) is not ABSENT
        )

    def _settle_bound(self, parts: Fields, held: dict[Keys, Any]) -> dict[Keys, Any]:
        """Give the values in the optimizer's order. A new parameter keeps the one that it has."""
        values = {}
        for keys in self._owner.by_keys:
            part = dig(parts, keys, ABSENT)
            if part is not ABSENT or dig(self._known, keys) is None:
                values[keys] = settle(part, held.get(keys, ABSENT))
        return {keys: value for keys, value in values.items() if value is not ABSENT}

    def _helper(self, saved: Any, present: Any, member: Member | None) -> Branch:
        name = str(saved.get("class"))
        if not _is_of_class(present, name):
            kind = class_named(name) or self._local_class(name)
            can_make = kind and self._owner.is_helper_class(kind) and not hasattr(kind, "__del__")
            if not (kind and can_make and saved.get("is_whole")):
                return _lacking(saved, present, f"a {name!a}", is_needed=member is not None)
            present = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        target = Fields.fromkeys(saved)
        target["values"] = self.attributes(saved["values"], present, member)
        return _later(lambda: target, lambda parts: settle(parts["values"], present))

    def _local_class(self, name: str) -> type | None:
        """Find a class that was defined in a function, where the owner's own methods use it."""
        kinds = [kind for layer in self._owner.layers for kind in type(layer).__mro__]
        methods = [
            part for kind in kinds for part in vars(kind).values() if inspect.isfunction(part)
        ]
        for cell in (cell for one in methods for cell in inspect.unwrap(one).__closure__ or ()):
            with suppress(ValueError):  # The cell is empty.
                if isinstance(found := cell.cell_contents, type) and full_name(found) == name:
                    return found
        return None

    def _loadable(self, saved: Any, present: Any, member: Member | None) -> Branch:
        name = str(saved.get("class"))
        if not _is_of_class(present, name) and name in _GENERATORS:
            present = _GENERATORS[name]()
        branch = describe(present) if _is_of_class(present, name) else None
        if not isinstance(branch, Branch):
            return _lacking(saved, present, f"a {name!a}", is_needed=member is not None)
        target = Fields.fromkeys(saved)
        target["value"] = deferred(branch)
        return _later(lambda: target, lambda parts: settle(parts["value"], present))


def _later(content: Callable[[], object], load: Callable[[Any], object]) -> Branch:
    return deferred(Branch(lambda scope: content(), load))


def _array_target(saved: Any, present: object) -> Fields:
    """Fill the present array where it fits, since others may be views of it."""
    leaf, array = saved.get("value"), describe(present)
    fits = (
        isinstance(leaf, Leaf)
        and isinstance(array, Array)
        and (leaf.shape, leaf.dtype, leaf.framework) == (array.shape, array.dtype, array.framework)
    )
    return Fields(dict.fromkeys(saved), value=present if fits else discard(leaf))


def _leave(saved: object, present: object) -> Branch:
    return _later(lambda: discard(saved), lambda _: present)


def _lacking(saved: object, present: object, what: str, *, is_needed: bool = False) -> Branch:
    """A slot is needed, since the next step would fail without it."""

    def content(scope: Scope) -> object:
        if is_needed:
            raise ContractError(
                f"{what} was saved here, and relume cannot make one; take one step with the "
                "target first, so that it has one to load"
            )
        scope.warn(f"{what} was saved here, and is left out, because the target has none to load")
        return discard(saved)

    return deferred(Branch(content, lambda _: present))


def _settle_all(parts: Fields, held: dict[Any, Any]) -> dict[Any, Any]:
    values = {key: settle(part, held.get(key, ABSENT)) for key, part in parts.items()}
    return {key: value for key, value in values.items() if value is not ABSENT}


def _refill(container: Any, values: dict[Any, Any]) -> object:
    container.clear()
    if isinstance(container, dict):
        for key, value in values.items():
            container[key] = value
    else:
        container.extend(values.values())
    return container


def _entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _has_parts(saved: object) -> bool:
    """Say whether a saved tree is more than one plain value, or a list of those."""
    if not isinstance(saved, dict | list | tuple | deque):
        return False
    return any(isinstance(part, Leaf | Fields) for part in parts_of(saved))


def _is_inner(saved: object) -> bool:
    is_schedule = getattr(saved, "kind", "").startswith("torch.optim.lr_scheduler:")
    return is_schedule or (isinstance(saved, dict) and {"class", "group_of"} <= saved.keys())


def _is_fixture(present: object) -> bool:
    """Say whether the target was built with something that no saved number or None may replace."""
    kinds = (torch.nn.Module, torch.amp.GradScaler, torch.device)
    return (
        isinstance(present, kinds)
        or is_plumbing(present)
        or is_optimizer(present)
        or is_scheduler(present)
    )


def _is_of_class(value: object, name: str) -> bool:
    """Compare without the module, since a script is `__main__` only when it is run itself."""
    return type(value).__qualname__ == name.partition(":")[2]


def _is_record(kind: type | None) -> bool:
    """Say whether the core makes a class from its fields."""
    if kind is None:
        return False
    return dataclasses.is_dataclass(kind) or issubclass(kind, Enum | Namespace | SimpleNamespace)
