"""Plans the parts of a target that take the saved structure, whatever they hold now."""

from collections import defaultdict
from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any

from relume._data.kinds import imported_class
from relume._data.paths import join
from relume._data.record import Fields, Leaf
from relume._data.values import CONTAINERS, IMMUTABLE, SEQUENCES, entries, is_plain, refill, remake
from relume._formats.saved_tree import Entry
from relume._live.ndarrays import NewArray
from relume._live.objects import constructor
from relume._live.walk import Node
from relume._plugins import registry
from relume._plugins.roles import Array
from relume._restore.plan import Plan
from relume._restore.transfer import Load


class Replacer:
    def __init__(self, plan: Plan, match: Callable[[Node, Entry], None]) -> None:
        self._plan, self._match = plan, match
        self._made: dict[Leaf, Load] = {}

    def replace(self, place: Node, entry: Entry, hint: Node | None, *, in_place: bool) -> Node:
        """Give a node that becomes the entry. `hint` is what the target has there now."""
        self._plan.passed_over.add(entry.path)
        if type(entry.value) is Fields and not in_place and not (hint and hint.branch):
            # These are the fields of the very object that is about to load them.
            entry = Entry(entry.path, dict(entry.value), entry.resized)
        return self._mirror(Node(None, place.keys, place.path, place.stage), entry, hint, in_place)

    def _mirror(self, node: Node, entry: Entry, hint: Node | None, in_place: bool) -> Node:
        saved, old = entry.value, hint.value if hint else None
        node.fresh = node.due = True
        if hint and hint.branch and saved is not None:
            hint.stage = node.stage
            self._match(hint, entry)
            hint.fresh = True
            return hint
        if in_place and _can_hold(old, saved) and self._plan.sharing.conflicts(old, saved):
            old = copy(old)
        # A plain list is one value, unless `keep` may name a part of it.
        by_item = type(saved) in SEQUENCES and (
            not is_plain(saved) or bool(self._plan.keep and _can_hold(old, saved))
        )
        if type(saved) is Leaf:
            self._create(node, saved, hint)
        elif isinstance(saved, dict) or by_item:
            node.children = self._mirror_children(node, entry, hint, in_place)
            node.rebuild = self._builder(node, saved, old, in_place)
        elif in_place and type(saved) in CONTAINERS and _can_hold(old, saved):
            content = dict(enumerate(deepcopy(saved)))
            node.value, node.children, node.rebuild = old, {}, lambda _: refill(old, content)
        elif type(saved) is tuple and _can_hold(old, saved):
            node.value = refill(old, dict(enumerate(deepcopy(saved))))
        else:
            node.value = (
                saved if type(saved) in IMMUTABLE or not is_plain(saved) else deepcopy(saved)
            )
        return node

    def _mirror_children(
        self, node: Node, entry: Entry, hint: Node | None, in_place: bool
    ) -> dict[Any, Node]:
        plan, children = self._plan, {}
        is_container = hint and not hint.branch and isinstance(hint.value, (dict, *SEQUENCES))
        hints = plan.walk.descend(hint) if hint and is_container else {}
        for key, value in entries(entry.value):
            child = Node(None, (*node.keys, key), join(node.path, key), node.stage)
            saved = plan.saved.child(entry, key, value)
            # A list cannot have a hole, so an item that the target lacks is read.
            if not plan.keeps(child, saved) or not (key in hints or isinstance(entry.value, dict)):
                children[key] = self._mirror(child, saved, hints.get(key), in_place)
            elif key in hints:
                children[key] = self._kept(hints[key])
        for key, old in hints.items():
            if key not in children and any(plan.keeps(part, None) for part in old.walk()):
                if not isinstance(entry.value, dict) and key != len(children):
                    plan.refuse(old, "it is kept, but the saved list ends before its place")
                children[key] = self._kept(old)
        return children

    def _kept(self, node: Node) -> Node:
        self._plan.report.kept.append(node.path)
        self._plan.spare(node)
        return Node(node.value, node.keys, node.path, node.stage)

    def _builder(self, node: Node, saved: Any, old: Any, in_place: bool) -> Callable[[Any], object]:
        if _can_hold(old, saved):
            return partial(refill, old if in_place else copy(old))
        if type(saved) is not Fields:
            return partial(remake, saved)
        made = constructor(imported_class(saved.kind), list(saved)) if saved.kind else dict
        if made is None and not self._plan.record.foreign:
            self._plan.refuse(
                node,
                f"it was saved from a {saved.kind!a}, and the target has none there; put one "
                "there, or a Build, or an empty dict to get its fields",
            )
        return made or dict

    def _create(self, node: Node, leaf: Leaf, hint: Node | None) -> None:
        plan, owner = self._plan, self._plan.record.owner(leaf)
        if leaf.omitted:
            plan.refuse(node, "it was omitted from the checkpoint, so the target must hold it")
        elif owner in self._made:
            node.array = self._made[owner].array
            self._made[owner].nodes.append(node)
        else:
            node.array = hint.array.like(leaf) if hint and hint.array else _new_array(leaf)
            if objection := node.array.objection(leaf):
                plan.refuse(node, objection)
            self._made[owner] = Load([node], node.array, owner)
            plan.add(self._made[owner])


def _new_array(leaf: Leaf) -> Array:
    """Use the framework that saved the leaf if this process does, and otherwise NumPy."""
    for spec in registry.frameworks():
        if spec.name == leaf.framework:
            array: Array = registry.implementation(spec).create(leaf)
            return array
    return NewArray(leaf.shape, leaf.dtype)


def _can_hold(old: object, saved: Any) -> bool:
    """Say whether the target's container is the saved kind, or a subclass that must survive."""
    if type(saved) not in CONTAINERS:
        return type(saved) is Fields and isinstance(old, dict)
    if type(old) in CONTAINERS and type(old) is not defaultdict:
        return type(old) is type(saved) and getattr(old, "maxlen", 0) == getattr(saved, "maxlen", 0)
    return isinstance(old, type(saved))
