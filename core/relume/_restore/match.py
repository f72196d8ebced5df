"""Walks a target beside the saved tree, and plans what each part of it becomes."""

from __future__ import annotations

import dataclasses
from collections import deque
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

from relume._data.errors import ContractError, UnsupportedError, UntrustedError, about
from relume._data.items import Build
from relume._data.paths import Keys
from relume._data.record import Fields
from relume._formats.saved_tree import ABSENT, Entry
from relume._live.objects import is_data, is_data_object
from relume._live.walk import CONTENT, Node
from relume._plugins.roles import Array
from relume._restore.match_arrays import ArrayMatcher
from relume._restore.plan import Plan
from relume._restore.replace import Replacer

Anchor = tuple[str, str] | None
"""A target path and its saved path, inside an object whose parts all come from one place."""


@dataclasses.dataclass
class _RestoreScope:
    path: str
    trust: bool
    _matcher: Matcher
    _wanted: str
    _entry: Entry | None
    restoring: bool = True

    @cached_property
    def saved(self) -> Any:
        if self._entry:
            return self._entry.value
        found = self._matcher.plan.saved.subtree(self._wanted)
        return None if found is ABSENT else found

    def id_of(self, parameter: object, among: object = None) -> Keys | None:
        return self._matcher.arrays.id_of(parameter, among)

    def arrays(self) -> list[Array]:
        return self._matcher.arrays.identified()

    def expect(self, value: object, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        self._matcher.plan.report.warnings.append(about(self.path, message))


class Matcher:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.arrays = ArrayMatcher(plan)
        self._later: list[tuple[Node, Anchor, bool]] = []

    def run(self, node: Node) -> None:
        self._match(node, None, False, strict=not node.keys)
        # Models go first, so that every parameter has its ID before an optimizer asks for it.
        while self._later:
            later, self._later = self._later, []
            for branch, anchor, kept in later:
                self._match(branch, anchor, kept, due=True)

    def _replacer(self) -> Replacer:
        return Replacer(self.plan, self._match_inside)

    def _match_inside(self, node: Node, entry: Entry) -> None:
        self._match(node, (node.path, entry.path), False, due=True)

    def _find(self, node: Node, anchor: Anchor, *, ask: bool) -> tuple[str, Entry | None]:
        if anchor is None:
            return self.plan.sources.find(node.path, ask=ask)
        parts = (anchor[1], node.path[len(anchor[0]) :].lstrip("/"))
        path = "/".join(filter(None, parts))
        return path, self.plan.sources.find_saved(path)

    def _match(
        self, node: Node, anchor: Anchor, kept: bool, *, strict: bool = False, due: bool = False
    ) -> None:
        plan, branch = self.plan, node.branch
        if branch and branch.stage and not due:
            self._later.append((node, anchor, kept))
            return
        try:
            if node.array:
                whole = True
            elif branch:
                whole = bool(branch.stage or branch.replaced)
            elif isinstance(node.value, list | tuple) and plan.sources.below(node.path):
                whole = False
            else:
                whole = node.children is None or (not strict and self._is_replaced(node, anchor))
            wanted, entry = self._find(node, anchor, ask=whole)
            if not kept and (kept := plan.keeps(node, entry)):
                plan.passed_over.add(wanted)
            # What was saved under a target's own path is never unexpected, wherever it reads.
            if node.array:
                plan.taken.add(node.path)
                plan.taken.add(entry.path if entry else wanted)
                self.arrays.match(node, node.array, wanted, entry, kept)
            elif type(node.value) is Build:
                plan.builds.append(node)
            elif whole and (kept or entry is None):
                self._leave(node, wanted, kept)
            else:
                self._match_parts(node, anchor, kept, whole, wanted, entry)
        except ContractError as error:
            plan.refuse(node, error)
            plan.passed_over.add(node.path)
        except (UnsupportedError, UntrustedError) as error:
            raise node.blame(error) from error

    def _leave(self, node: Node, wanted: str, kept: bool) -> None:
        self.plan.passed_over |= {wanted, node.path}
        if kept:
            self._unshare(node, ABSENT)
            self.plan.report.kept.append(node.path)
            if self.plan.options.donate:
                with suppress(ContractError, UntrustedError):
                    self._spare_inside(node)
        # Other tools drop what holds nothing.
        elif not (self.plan.record.foreign and len(node.keys) > 1 and _is_hollow(node)):
            self.plan.findings.missing.append((node, wanted))

    def _match_parts(
        self, node: Node, anchor: Anchor, kept: bool, whole: bool, wanted: str, entry: Entry | None
    ) -> None:
        plan, branch = self.plan, node.branch
        if entry and not kept and (whole or not (plan.keep or plan.options.sources)):
            self._unshare(node, entry.value)
        else:
            # Its parts may come from anywhere, so it is like no other place.
            self._unshare(node, ABSENT if kept else ["at", node.path])
        if whole and entry:
            anchor = node.path, entry.path
            if entry.path != node.path:
                plan.passed_over.add(node.path)
        if node.branch and branch:
            scope = _RestoreScope(node.path, plan.options.trust, self, wanted, entry)
            rebuild = node.branch.rebuild
            node.rebuild = lambda children: rebuild(children[CONTENT])
            if branch.replaced and entry:
                hint = self._hint(node, scope)
                content = self._replacer().replace(node, entry, hint, in_place=False)
                node.children = {CONTENT: content}
            else:
                content = plan.walk.open(node, scope)
                # Its containers may hold Array instances, and `rebuild` must see native values.
                for part in content.walk():
                    part.due = not kept and part.children is not None
                is_fields = type(content.value) is Fields or not node.keys
                self._match(content, anchor, kept, strict=is_fields, due=bool(anchor))
            node.due = not kept
        elif whole and entry:
            new = self._replacer().replace(node, entry, node, in_place=True)
            node.fresh, node.due = True, new.due
            node.value, node.children, node.rebuild = new.value, new.children, new.rebuild
            if new.array:
                # The load is planned for the new node, so this one passes its value on.
                node.children, node.rebuild = {CONTENT: new}, lambda children: children[CONTENT]
        else:
            if entry:
                plan.saved.open_list(entry)
            for child in plan.walk.descend(node).values():
                self._match(child, anchor, kept, due=bool(anchor))

    def _hint(self, node: Node, scope: _RestoreScope) -> Node | None:
        """Give a replaced object's present content, which shows where its arrays belong."""
        try:
            return self.plan.walk.open(node, scope)
        except (ContractError, UntrustedError):
            raise
        except Exception:
            # An object that has not been used yet may well have no state to give.
            return None

    def _is_replaced(self, node: Node, anchor: Anchor) -> bool:
        """Say whether a container holds no arrays, so that it takes the saved structure."""
        if type(node.value) is Fields or isinstance(node.value, tuple) or not is_data(node.value):
            return False
        if anchor is None and self.plan.sources.reach_into(node):
            return False
        entry = self._find(node, anchor, ask=False)[1]
        # With no entry, a flat file may still hold the parts.
        return entry is not None or not node.children

    def _unshare(self, node: Node, saved: Any) -> None:
        """Copy a container that stands twice in the target, if it must hold two things."""
        value, branch, sharing = node.value, node.branch, self.plan.sharing
        loads_whole = branch and (branch.stage or branch.replaced or branch.per_rank)
        if isinstance(value, dict | list | deque | set) or is_data_object(value):
            if sharing.conflicts(value, saved):
                twin = self.plan.walk.root(copy(value), node.keys, node.path, node.stage)
                node.value, node.children, node.branch = twin.value, twin.children, twin.branch
                node.rebuild, node.fresh = twin.rebuild, True
        elif loads_whole and sharing.conflicts(value, saved, by_value=True):
            raise ContractError("it stands twice in the target, with two different states")

    def _spare_inside(self, node: Node) -> None:
        """Keep `donate` from the arrays of a kept object, which other parts may hold too."""
        for part in node.walk():
            if part.branch:
                self._hint(part, _RestoreScope(part.path, False, self, "", Entry("", None, None)))
        self.plan.spare(node)
        node.children = None


def _is_hollow(node: Node) -> bool:
    value = node.value
    return value is None or (isinstance(value, dict | list | tuple) and not value)
