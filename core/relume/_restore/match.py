"""Walks a target beside the saved tree, and plans what each part of it becomes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from relume._contracts.reconstruction import Stage
from relume._data.errors import ContractError, UnsupportedError, UntrustedError
from relume._data.record import Fields
from relume._data.values import is_empty, refill
from relume._formats.reader import Reader
from relume._formats.reshaping.derived import derivation_of
from relume._formats.saved_tree import ABSENT, Entry
from relume._live.held import note_parameters
from relume._live.node import Node
from relume._live.objects import is_data
from relume._live.stateful import OwnState
from relume._live.walk import Walk, as_saved
from relume._plugins.roles import Branch
from relume._restore.arrays import ArrayMatcher
from relume._restore.context import Context
from relume._restore.following import COMPANION_STAGES, Following
from relume._restore.layouts import laid_out
from relume._restore.loaded import LoadCheck
from relume._restore.parameters import Parameters
from relume._restore.plan import Construct, Descend, Fill, Keep, Missing, Plan, Replace, Step
from relume._restore.replace import Replacer
from relume._restore.scope import RestoreScope
from relume._restore.settings import changed_settings
from relume._restore.sharing import KEPT, Sharing, piecemeal

_ONLY = None
"""The key of a branch's only part, which is its content."""


class _Around(NamedTuple):
    """What a node's surroundings say about it."""

    anchor: tuple[str, str] | None = None
    """A target path and its saved path, inside an object whose parts all come from one place."""
    kept: bool = False
    in_object: bool = False
    """Inside an object that is rebuilt. Its containers may hold `Array` and `Branch` instances."""
    may_lack: bool = False
    """Inside an optional part that the checkpoint has no entry for."""
    holders: tuple[int, ...] = ()
    """The IDs of the objects that lead here, to which an attribute may lead back."""
    has_waited: bool = False
    """Inside a part that is matched after the models."""


class _Found(Struct):
    """Where a node is looked for in the checkpoint, and what is there."""

    path: str
    entry: Entry | None


class Matcher:
    """Matches the target of one restore, a round at a time.

    From one round to the next it remembers the parameters, ties and shared objects that it has met.
    """

    def __init__(
        self, context: Context, reader: Reader, walk: Walk, warn: Callable[[str], None]
    ) -> None:
        self._context, self._walk, self._warn = context, walk, warn
        self._sharing = Sharing(reader, walk)
        self._parameters = Parameters(context.record)
        self._following = Following(context.record)
        self._arrays = ArrayMatcher(context, self._sharing, self._parameters, self._following)
        self._plan = Plan(Keep(None))
        """The plan of the round that is under way."""
        self._kept: list[object] = []
        self._later: list[tuple[dict[Any, Step], Any, Node, _Around]] = []

    def match(self, node: Node) -> Plan:
        plan = self._plan = Plan(Keep(node.value))
        # The root is always matched item by item, so that a target may take some and not others.
        top = self._match_parts({_ONLY: node}, _Around(), by_key=not node.keys)
        # Models go first, so that every parameter has its ID before an optimizer asks for it.
        while self._later:
            later, self._later = self._later, []
            for steps, key, branch, around in later:
                steps[key] = self._match(branch, around._replace(has_waited=True))
        plan.root = top[_ONLY]
        plan.findings.taken |= self._context.sources.newly_taken()
        self._arrays.refuse_unnamed_growth(plan)
        plan.findings.problems += self._following.too_early()
        plan.findings.warnings += self._arrays.renames.left_behind()

        if self._context.record.foreign:
            # Other tools store only one name of a tied array.
            missing = plan.findings.missing
            missing[:] = [item for item in missing if not self._arrays.is_filled(item.node)]
        if self._context.options.donate:
            for fill in plan.fills:
                if fill.array.replaces is not None:
                    self._walk.require(fill.array, "donate", fill.label)
        return plan

    def close(self) -> None:
        """A branch may hold its scope, and the cycle would keep the replaced arrays alive."""
        self._parameters.clear()
        self._following.clear()
        self._kept.clear()

    def _match_parts(
        self, nodes: dict[Any, Node], around: _Around, *, by_key: bool = False
    ) -> dict[Any, Step]:
        steps: dict[Any, Step] = {}
        for key, node in nodes.items():
            if around.anchor is None and self._must_wait(node, around):
                steps[key] = Keep(node.value)  # It holds the place, so that the order is kept.
                self._later.append((steps, key, node, around))
            else:
                steps[key] = self._match(node, around, by_key=by_key)
        return steps

    def _must_wait(self, node: Node, around: _Around) -> bool:
        if node.branch and node.branch.stage != Stage.MODEL:
            return True
        # Slots that load with the models, as optax's do, must still know how their weights change.
        described = node.array or node.branch
        is_companion = described is not None and described.role in ("slot", "gradient")
        return is_companion and not around.has_waited and self._context.may_reshape

    def _match(self, node: Node, around: _Around, *, by_key: bool = False) -> Step:
        try:
            if node.optional:
                return self._match_optional(node, around, by_key)
            return self._choose_step(node, around, by_key)
        except ContractError as error:
            self._plan.findings.refuse(node, error)
            self._plan.findings.taken_whole.add(node.path)
            return Keep(node.value)
        except (UnsupportedError, UntrustedError) as error:
            raise node.blame(error) from error

    def _match_optional(self, node: Node, around: _Around, by_key: bool) -> Step:
        """A part such as `self.rank`, or a metric's sums, must not keep a job from resizing."""
        keeping, resized = self._context.keeping, self._plan.findings.resized
        count, was_inside = len(resized), keeping.is_in_optional_part
        keeping.is_in_optional_part = True
        try:
            step = self._choose_step(node, around, by_key)
        finally:
            keeping.is_in_optional_part = was_inside
        if resized[count:]:
            del resized[count:]
            self._warn(
                f"{node.label} keeps its value: it was saved by another number of ranks; pass "
                "on_resize='keep' to allow that"
            )
        return step

    def _choose_step(self, node: Node, around: _Around, by_key: bool) -> Step:
        findings = self._plan.findings
        is_whole = node.array is not None or self._is_whole(node, around, by_key)
        found = self._find(node, around, ask=is_whole)
        may_be_bare = not (node.array or node.branch)
        if (
            may_be_bare
            and found.entry
            and (redescribed := as_saved(node, found.entry.value)) is not node
        ):
            return self._choose_step(redescribed, around, by_key)
        if node.refusal:
            return self._pass_over(node, found)
        if around.may_lack or (node.optional and found.entry is None):
            around = around._replace(may_lack=True)
            if self._has_no_source(node, around, found, is_whole):
                return self._stay(node)
        if not around.kept:
            choice = self._context.keeping.choose(node, found.entry)
            if choice.unsettled:
                findings.resized.append(choice.unsettled)
            if choice.stays:
                findings.taken_whole.add(found.path)
                around = around._replace(kept=True)

        if node.array:
            return self._array(node, around, found)
        if node.is_build:
            return self._construct(node, around, found)
        if not is_whole:
            return self._by_parts(node, around, found)
        # What was saved under a target's own path is never unexpected, wherever it reads.
        if around.kept or found.entry is None:
            findings.taken_whole |= {found.path, node.path}
            return self._keep(node) if around.kept else self._lack(node, found)
        if found.entry.path != node.path:
            findings.taken_whole.add(node.path)
        return self._as_whole(node, found.entry)

    def _has_no_source(self, node: Node, around: _Around, found: _Found, is_whole: bool) -> bool:
        if found.entry is not None or node.is_build:
            return False
        if is_whole or id(node.value) in around.holders:
            return True
        # A flat file, or `sources`, may still give some of the parts.
        sources = self._context.sources
        may_read_elsewhere = sources.opaque or sources.below(node.path)
        return not may_read_elsewhere and self._context.saved.subtree(found.path) is ABSENT

    def _stay(self, node: Node) -> Keep:
        """Leave an optional part alone. It claims nothing, so another name may still fill it."""
        for part in node.walk():
            self._context.keeping.choose(part, None)  # A pattern that names it is no typo.
        self._plan.findings.kept.append(node.path)
        if self._context.options.donate:
            self._open_all(node)
            self._plan.staying.append(node)
        return Keep(node.value)

    def _pass_over(self, node: Node, found: _Found) -> Keep:
        """Leave alone an optional part that nothing can store or load."""
        if found.entry and not self._context.keeping.choose(node, found.entry).stays:
            self._warn(f"{node.label} keeps its value, because {node.refusal}")
        self._plan.findings.taken_whole.add(found.path)
        return self._stay(node)

    def _is_whole(self, node: Node, around: _Around, by_key: bool) -> bool:
        """Say whether a node comes from one saved place. If not, each of its parts has its own."""
        if node.branch:
            return node.branch.stage != Stage.MODEL or node.branch.replaced
        if isinstance(node.value, list | tuple) and self._context.sources.below(node.path):
            return False
        if node.children is None:
            return True
        # A container with no arrays takes the saved structure, as a list of losses must.
        if by_key or isinstance(node.value, Fields | tuple) or not is_data(node.value):
            return False
        if around.anchor is None and self._context.sources.reach_into(node):
            return False
        # With no entry, a flat file may still hold the parts.
        return self._find(node, around, ask=False).entry is not None or not node.children

    def _find(self, node: Node, around: _Around, *, ask: bool) -> _Found:
        sources = self._context.sources
        if around.anchor is None:
            return _Found(*sources.find(node.path, ask=ask))
        target_path, saved_path = around.anchor
        if target_path == saved_path:
            return _Found(node.path, sources.find_saved(node.path))
        tail = node.path.removeprefix(target_path).lstrip("/")
        path = "/".join(filter(None, (saved_path, tail)))
        return _Found(path, sources.find_saved(path))

    def _array(self, node: Node, around: _Around, found: _Found) -> Step:
        plan = self._plan
        plan.findings.taken.add(node.path)
        if (saved_path := found.entry.path if found.entry else found.path) != node.path:
            plan.findings.taken.add(saved_path)
        step = self._arrays.match(plan, node, found.path, found.entry, kept=around.kept)
        if type(step) is Fill:
            plan.fills.append(step)
        return step

    def _construct(self, node: Node, around: _Around, found: _Found) -> Construct:
        sources = self._context.sources
        saved = found.entry.value if found.entry else self._context.saved.subtree(found.path)
        may_read_elsewhere = sources.opaque or sources.below(node.path)
        if saved is ABSENT and not around.kept and not may_read_elsewhere:
            self._plan.findings.missing.append(Missing(node, found.path))
        step = Construct(node, found.path, saved)
        self._plan.builds.append(step)
        return step

    def _keep(self, node: Node) -> Keep | Replace:
        own = self._sharing.unshared(node, KEPT)
        self._kept.append(node.value)
        self._plan.findings.kept.append(node.path)
        if self._context.options.donate:
            self._open_all(own)
            self._plan.staying.append(own)
        return Keep(node.value) if own is node else Replace(own.value)

    def _lack(self, node: Node, found: _Found) -> Keep:
        # Other tools drop a part of an item that holds nothing.
        if not (self._context.record.foreign and len(node.keys) > 1 and is_empty(node.value)):
            self._plan.findings.missing.append(Missing(node, found.path))
        return Keep(node.value)

    def _as_whole(self, node: Node, entry: Entry) -> Step:
        if derivation_of(entry.value) and not is_empty(node.value):
            raise ContractError("its Source makes an array, and it is none; give it an array")
        own = self._sharing.unshared(node, entry.value)
        if own.branch is None:
            return self._replacer(in_place=True).replace(own, entry, own)
        found = _Found(entry.path, entry)
        if own.branch.replaced:
            return self._load_whole(own, own.branch, entry, is_copy=own is not node)
        parts = self._content(own, _Around(anchor=(node.path, entry.path)), found)
        return _load_object(own, own.branch, parts, always=True, is_copy=own is not node)

    def _load_whole(self, node: Node, branch: Branch, entry: Entry, *, is_copy: bool) -> Descend:
        """Plan an object that takes whatever was saved."""
        scope, findings = self._scope(node, _Found(entry.path, entry)), self._plan.findings
        check = LoadCheck(self._context, findings) if isinstance(branch, OwnState) else None
        present = None
        try:
            present = self._walk.open(node, scope)
        except (ContractError, UntrustedError):
            raise
        except Exception as error:
            # An object that has not been used yet may well have no state to give.
            findings.unchecked.append(node.path)
            if check:
                scope.warn(f"it is loaded unchecked, since asking for its state raised {error!a}")
        note_parameters(node)
        parts = {_ONLY: self._replacer(in_place=False, check=check).replace(node, entry, present)}
        if check:
            branch = check.confirming(node, branch, self._walk, scope)
        return _load_object(node, branch, parts, always=True, is_copy=is_copy)

    def _by_parts(self, node: Node, around: _Around, found: _Found) -> Descend:
        context = self._context
        if around.kept:
            own = self._sharing.unshared(node, KEPT)
        elif found.entry is None or context.keeping.keep or context.options.sources:
            own = self._sharing.unshared(node, piecemeal(node.path))
        else:
            own = self._sharing.unshared(node, found.entry.value)
        is_copy = own is not node
        if own.branch and not around.kept:
            own = laid_out(own, found.path, context, self._plan.findings)
        if own.branch:
            parts = self._content(own, around, found)
            return _load_object(own, own.branch, parts, always=not around.kept, is_copy=is_copy)
        if found.entry:
            context.saved.open_list(found.entry)
        return Descend(
            value=own.value,
            stage=own.stage,
            parts=self._match_parts(self._walk.descend(own), around),
            rebuild=partial(refill, own.value),
            always=around.in_object,
            is_copy=is_copy,
        )

    def _content(self, node: Node, around: _Around, found: _Found) -> dict[Any, Step]:
        content = self._walk.open(node, self._scope(node, found))
        if found.entry and not around.kept:
            self._plan.findings.warnings += changed_settings(node, found.entry.value, content.value)
        inside = around._replace(
            in_object=not around.kept, holders=(*around.holders, id(node.value))
        )
        by_key = type(content.value) is Fields or not node.keys
        return self._match_parts({_ONLY: content}, inside, by_key=by_key)

    def _scope(self, node: Node, found: _Found) -> RestoreScope:
        return RestoreScope(
            path=node.path,
            trust=self._context.options.trust,
            _tree=self._context.saved,
            _saved_path=found.path,
            _entry=found.entry,
            _parameters=self._parameters,
            _following=self._following,
            _has_companions=node.stage in COMPANION_STAGES,
            _kept=self._kept,
            _warn=self._warn,
        )

    def _replacer(self, *, in_place: bool, check: LoadCheck | None = None) -> Replacer:
        return Replacer(
            context=self._context,
            plan=self._plan,
            walk=self._walk,
            sharing=self._sharing,
            following=self._following,
            match_object=lambda node, entry: self._match(node, _Around((node.path, entry.path))),
            in_place=in_place,
            check=check,
        )

    def _open_all(self, node: Node) -> None:
        """Find the arrays inside a kept object, which other parts may hold too."""
        opened: set[int] = set()
        for part in node.walk():
            if part.branch and id(part.value) not in opened:
                opened.add(id(part.value))
                # A kept object is not loaded, so it need not be able to give its state.
                with suppress(Exception):
                    self._walk.open(part, self._scope(part, _Found("", Entry("", None, None))))


def _load_object(
    node: Node, branch: Branch, parts: dict[Any, Step], *, always: bool, is_copy: bool
) -> Descend:
    return Descend(
        value=node.value,
        stage=node.stage,
        parts=parts,
        rebuild=lambda values: branch.rebuild(values[_ONLY]),
        always=always,
        is_object=True,
        confirm=branch.confirm,
        is_copy=is_copy,
    )
