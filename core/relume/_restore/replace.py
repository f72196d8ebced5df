"""Plans the parts of a target that take the saved structure, whatever they hold now."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import structs

from relume._contracts.placement import new_array
from relume._data.errors import listing
from relume._data.leaf import Array, Leaf
from relume._data.paths import join
from relume._data.record import Fields
from relume._data.values import (
    COLLECTIONS,
    CONTAINERS,
    IMMUTABLE,
    SEQUENCES,
    entries,
    is_plain,
    refill,
    remake,
    shallow_copy,
)
from relume._formats.reshaping.derived import require_one_dtype
from relume._formats.saved_tree import Entry
from relume._live.constructors import beyond_making, constructor, object_from_framework
from relume._live.members import was_saved_with_members
from relume._live.node import Node
from relume._live.walk import Walk, as_saved
from relume._plugins import registry
from relume._restore.context import Context
from relume._restore.following import Following
from relume._restore.loaded import LoadCheck
from relume._restore.plan import Descend, Fill, Keep, Omitted, Plan, Replace, Step
from relume._restore.sharing import Sharing


@dataclass(kw_only=True)
class Replacer:
    """Plans one part that is replaced. It remembers the arrays that it makes, to tie them again.

    Each method takes a `place`, which gives the path, and `present`, which is what the target has
    there now, if anything. That shows where an array belongs, and which objects can load a part.
    """

    context: Context
    plan: Plan
    walk: Walk
    sharing: Sharing
    following: Following
    match_object: Callable[[Node, Entry], Step]
    in_place: bool
    """True for the target's own containers. An object's state is put together in new ones."""
    check: LoadCheck | None = None
    """Set for the state of an object that is known only by its methods."""
    _made: dict[Leaf, Fill] = field(default_factory=dict)

    def replace(self, place: Node, entry: Entry, present: Node | None) -> Step:
        self.plan.findings.taken_whole.add(entry.path)
        if self.check and present:
            self.check.note_present(place.value, present)
        is_object = bool(present and present.branch) or was_saved_with_members(entry.value)
        if type(entry.value) is Fields and not self.in_place and not is_object:
            # These are the fields of the very object that is about to load them.
            entry = Entry(entry.path, dict(entry.value), entry.resized)
        return self._mirror(place, entry, present)

    def _mirror(self, place: Node, entry: Entry, present: Node | None) -> Step:
        saved = entry.value
        if present and present.refusal:
            return self.match_object(present, entry)
        present = present and as_saved(present, saved)
        if present and present.branch and saved is not None:
            # It must be ready when its holder loads, whatever its own stage is.
            return self.match_object(structs.replace(present, stage=place.stage), entry)
        # A dict in the target asks for the object's fields.
        if type(saved) is Fields and not (present and isinstance(present.value, dict)):
            if made := object_from_framework(saved):
                return self.match_object(self.walk.in_place_of(place, made), entry)
            if saved.optional and (names := beyond_making(saved)):
                text = f"it is made without the attributes {listing(map(ascii, names))}"
                self.plan.findings.warnings.append(f"{place.label}: {text}; put one in the target")
                saved = remake(saved, {k: part for k, part in saved.items() if k not in names})
                entry = Entry(entry.path, saved, entry.resized)
        if type(saved) is Leaf:
            return self._create(place, saved, present)
        container = self._container_for(saved, present)
        if isinstance(saved, dict) or self._goes_by_item(saved, container):
            if container is None and _lacks_factory(saved):
                self.plan.findings.without_factory.append(place.label)
            parts = self._mirror_parts(place, entry, present)
            rebuild = self._builder(place, saved, container)
            return Descend(None, place.stage, parts, rebuild, always=True)
        if type(saved) in IMMUTABLE or not is_plain(saved):
            return Replace(saved)
        refills = self.in_place or type(saved) is tuple
        return Replace(deepcopy(saved), into=container if refills else None)

    def _container_for(self, saved: Any, present: Node | None) -> Any:
        """Give the target's container, or a copy of it, if that can take the saved items."""
        if present is None or not _can_hold(present.value, saved):
            return None
        if self.in_place and self.sharing.claim(present.value, saved):
            return present.value
        # A tuple is never changed, and stays the same object if its items do.
        return present.value if isinstance(present.value, tuple) else shallow_copy(present.value)

    def _goes_by_item(self, saved: Any, container: Any) -> bool:
        """A plain list is one value, unless `keep` or a defaultdict needs the target's parts."""
        may_keep_items = bool(self.context.keeping.keep) and container is not None
        if type(saved) not in SEQUENCES:
            return False
        return may_keep_items or not is_plain(saved) or _holds_one_without_factory(saved)

    def _mirror_parts(self, place: Node, entry: Entry, present: Node | None) -> dict[Any, Step]:
        held: dict[Any, Node] = {}
        if present and not present.branch and isinstance(present.value, (dict, *SEQUENCES)):
            held = self.walk.descend(present)
        keeping, findings = self.context.keeping, self.plan.findings
        is_mapping = isinstance(entry.value, dict)

        parts: dict[Any, Step] = {}
        for key, value in entries(entry.value):
            part = Node(None, (*place.keys, key), join(place.path, key), place.stage)
            saved = self.context.saved.child(entry, key, value)
            choice = keeping.choose(part, saved)
            if choice.unsettled:
                findings.resized.append(choice.unsettled)
            if choice.stays and key in held:
                parts[key] = self._keep(held[key])
            # A list cannot have a hole, so an item that the target lacks is read even if kept.
            elif not choice.stays or not is_mapping:
                parts[key] = self._mirror(part, saved, held.get(key))

        for key, node in held.items():
            if key in parts:
                continue
            if any(keeping.choose(part, None).stays for part in node.walk()) or node.optional:
                if not is_mapping and key != len(parts):
                    findings.refuse(node, "it is kept, but the saved list ends before its place")
                parts[key] = self._keep(node)
            elif self.check:
                self.check.note_absent(node)
        return parts

    def _keep(self, node: Node) -> Keep:
        self.plan.findings.kept.append(node.path)
        self.plan.staying.append(node)
        return Keep(node.value)

    def _builder(self, place: Node, saved: Any, container: Any) -> Callable[[Any], object]:
        if container is not None:
            return partial(refill, container)
        if type(saved) is not Fields:
            return partial(remake, saved)
        make = constructor(saved)
        if make is None and not self.context.record.foreign:
            self.plan.findings.refuse(
                place,
                f"it was saved from a {saved.kind!a}, and the target has none there; put one "
                "there, or a Build, or an empty dict to get its fields",
            )
        elif make is None and self.check:
            text = f"it was saved from a {saved.kind!a}, and is loaded as a dict of its fields"
            self.plan.findings.warnings.append(f"{place.label}: {text}; pass trust=True to make it")
        return make or dict

    def _create(self, place: Node, leaf: Leaf, present: Node | None) -> Fill | Keep:
        findings, owner = self.plan.findings, self.context.record.owner(leaf)
        if self.check:
            self.check.compare(place, leaf, present)
        if leaf.omitted and present and present.array and present.array.shape == leaf.shape:
            findings.omitted.append(Omitted(present, leaf))
            self.plan.staying.append(present)
            return Keep(present.value)
        if leaf.omitted:
            findings.refuse(place, "it was omitted from the checkpoint, so the target must hold it")
            return Keep(None)
        if weight := self.following.unfollowed(place, leaf):
            findings.warnings.append(
                f"{place.label} is loaded as it was saved; if it goes with {weight}, which grows "
                "or comes through a Source, name its object in keep="
            )
        if owner not in self._made:
            require_one_dtype(leaf, "give the target an array, and pass cast=True")
            made = self.check.as_loaded(leaf, present) if self.check else leaf
            array = new_array(made, present.array if present else None, _create_in_framework)
            if objection := array.objection(made):
                findings.refuse(place, objection)
            self._made[owner] = Fill(None, place.label, place.stage, array, owner)
            self.plan.fills.append(self._made[owner])
        return self._made[owner]


def _create_in_framework(leaf: Leaf) -> Array | None:
    for spec in registry.frameworks():
        if spec.name == leaf.framework:
            array: Array = registry.implementation(spec).create(leaf)
            return array
    return None


def _lacks_factory(saved: object) -> bool:
    """Only a factory that is a built-in type is stored."""
    return type(saved) is defaultdict and saved.default_factory is None


def _holds_one_without_factory(saved: Any) -> bool:
    if not isinstance(saved, COLLECTIONS):
        return False
    parts = saved.values() if isinstance(saved, dict) else saved
    if _lacks_factory(saved):
        return True
    return not IMMUTABLE.issuperset(map(type, parts)) and any(
        map(_holds_one_without_factory, parts)
    )


def _can_hold(container: object, saved: Any) -> bool:
    """Say whether the target's container is the saved kind, or a subclass that must survive."""
    if type(saved) not in CONTAINERS:
        return type(saved) is Fields and isinstance(container, dict)
    if type(container) in CONTAINERS and type(container) is not defaultdict:
        same_bound = getattr(container, "maxlen", 0) == getattr(saved, "maxlen", 0)
        return type(container) is type(saved) and same_bound
    return isinstance(container, type(saved))
