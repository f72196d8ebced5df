"""Matches one array of the target with its leaf: shape, dtype, ties and trainability."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from relume._contracts import trainable
from relume._contracts.reconstruction import Stage
from relume._data import packed
from relume._data.dtypes import name_of
from relume._data.errors import ContractError
from relume._data.leaf import Array, Leaf
from relume._formats.reshaping.derived import (
    Derivation,
    derivation_of,
    grown,
    parts_of,
    require_one_dtype,
)
from relume._formats.saved_tree import Entry
from relume._formats.unreadable import require_readable
from relume._live.ndarrays import NumpyArray, PackedArray
from relume._live.node import Node
from relume._restore.context import Context
from relume._restore.following import Following, is_companion
from relume._restore.growth import Growth, shape_problem
from relume._restore.parameters import Parameters
from relume._restore.plan import Fill, Keep, Missing, Omitted, Plan
from relume._restore.renames import Renames
from relume._restore.sharing import Sharing


class ArrayMatcher:
    """Matches the arrays of one restore, and remembers which leaf each storage takes.

    An array that does not fit raises `ContractError`, which the caller notes as a problem.
    """

    def __init__(
        self, context: Context, sharing: Sharing, parameters: Parameters, following: Following
    ) -> None:
        self._context, self._sharing, self._parameters = context, sharing, parameters
        self._following, self._growth = following, Growth(context.grow, following)
        self.renames = Renames()
        self._by_storage: dict[Hashable, tuple[Node, Leaf | None]] = {}
        """The first name of each mutable storage, and its leaf, or None if it is kept."""

    def match(
        self, plan: Plan, node: Node, saved_path: str, entry: Entry | None, *, kept: bool
    ) -> Fill | Keep:
        array, findings = node.array, plan.findings
        assert array
        leaf, may_reshape = _leaf_in(entry), self._context.may_reshape
        if node.stage is Stage.MODEL:
            self._note_parameter(plan, node, array, leaf)
        if may_reshape:
            self._growth.note(node)
            if node.stage is Stage.MODEL and not is_companion(node):
                self._following.add_weight(node, None if kept else leaf)
        if kept:
            findings.kept.append(node.path)
            return self._stay(plan, node, array)
        if entry is None:
            findings.missing.append(Missing(node, saved_path))
            return Keep(node.value)
        if (leaf is None or leaf.variant or array.variant) and _is_packed(array, entry.value):
            _require_same_records(array, entry.value)
            if leaf is None:
                # The first release kept records in the manifest, as other tools' files do.
                return Fill(node.value, node.label, node.stage, array, packed.as_bytes(entry.value))
        if leaf is None:
            return self._fill_with_number(node, array, entry.value)
        # Its shape and dtype may be stand-ins, so advice to change those would mislead.
        require_readable(leaf)
        if node.stage is Stage.MODEL and self._context.options.sources is not None:
            self.renames.note(node, leaf)
        if may_reshape and is_companion(node):
            leaf = self._follow(plan, node, array, leaf)
        if leaf.shape != array.shape and not self._growth.admit(node, leaf):
            raise ContractError(shape_problem(node, leaf))
        if leaf.omitted:
            findings.omitted.append(Omitted(node, leaf))
            return self._stay(plan, node, array)
        if may_reshape or leaf.dtype != array.dtype or leaf.shape != array.shape:
            return self._fill_changed(plan, node, array, leaf)
        if objection := array.objection(leaf):
            raise ContractError(objection)
        owner = self._context.record.owner(leaf)
        if self._claim_storage(node, array, owner) is not node:
            return Keep(node.value)
        return Fill(node.value, node.label, node.stage, array, owner)

    def refuse_unnamed_growth(self, plan: Plan) -> None:
        for node, leaf in self._growth.unnamed():
            plan.findings.refuse(node, shape_problem(node, leaf))

    def is_filled(self, node: Node) -> bool:
        """Say whether an array gets its values under another of its names."""
        first = self._by_storage.get(node.array.storage) if node.array else None
        return first is not None and first[1] is not None

    def _follow(self, plan: Plan, node: Node, array: Array, leaf: Leaf) -> Leaf:
        leaf = self._following.rearranged(node, leaf)
        if leaf.shape == array.shape and (weight := self._following.left_behind(node, leaf)):
            plan.findings.warnings.append(
                f"{node.label} keeps the saved shape {leaf.shape}, though {weight} has grown; if "
                "it depends on that size, leave the optimizer out of the target"
            )
        return leaf

    def _fill_changed(self, plan: Plan, node: Node, array: Array, leaf: Leaf) -> Fill | Keep:
        """Plan a leaf that may have to be derived, grown or cast."""
        record = self._context.record
        source = owner = record.owner(leaf)
        if leaf.shape != array.shape:
            source = grown(leaf, array.shape, None if is_companion(node) else array, record)
        # Each part is judged as if it were the whole.
        parts = [leaf]
        if derivation_of(source):
            parts = [replace(part, shape=array.shape) for part in parts_of(source)]
        same = (array.dtype, array.dtype.newbyteorder())
        if others := [part for part in parts if part.dtype not in same]:
            if self._context.options.cast == "saved":
                require_one_dtype(leaf, "pass cast=True to convert them to the target's")
            # Every part must convert, and any of them then gives the same array.
            array, *_ = [self._for_other_dtype(array, part) for part in others]
            plan.findings.cast.append(node.path)
        for part in parts:
            if objection := array.objection(part):
                raise ContractError(objection)
        if self._claim_storage(node, array, owner) is not node:
            return Keep(node.value)
        if derivation_of(source):
            source = replace(source, dtype=array.dtype)  # It is converted as it is read.
        return Fill(node.value, node.label, node.stage, array, source)

    def _stay(self, plan: Plan, node: Node, array: Array) -> Keep:
        plan.staying.append(node)
        plan.findings.unwritten.append((node.label, array))
        self._claim_storage(node, array, None)
        return Keep(node.value)

    def _for_other_dtype(self, array: Array, leaf: Leaf) -> Array:
        """Give the array to fill, which `cast="saved"` makes anew."""
        cast = self._context.options.cast
        if cast == "saved" and array.replaces is not None:
            return array.like(leaf)
        dtypes = f"the saved dtype is {leaf.dtype}, and the target's is {array.dtype}"
        if cast is not True:
            raise ContractError(f"{dtypes}; pass cast=True to convert")
        if "complex" in leaf.dtype.name and "complex" not in array.dtype.name:
            raise ContractError(f"{dtypes}, which would lose the imaginary part")
        return array

    def _fill_with_number(self, node: Node, array: Array, saved: object) -> Fill:
        """A counter may be a Python number on one side, and an array with no axes on the other."""
        is_number = isinstance(saved, int | float | complex | np.generic)
        if array.shape or not is_number or not name_of(np.asarray(saved).dtype):
            what = type(saved).__name__
            raise ContractError(f"the target is an array, and the checkpoint has a {what} there")
        number = np.asarray(saved)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            there_and_back = number.astype(array.dtype).astype(number.dtype)
        if there_and_back.tobytes() != number.tobytes() and self._context.options.cast is not True:
            raise ContractError(f"{saved!r} is not exact in {array.dtype}; pass cast=True")
        return Fill(node.value, node.label, node.stage, array, number)

    def _claim_storage(self, node: Node, array: Array, owner: Leaf | None) -> Node:
        """Give the name under which a storage is filled, and refuse names that disagree on how."""
        if array.storage is None:
            return node
        first, first_owner = self._by_storage.setdefault(array.storage, (node, owner))
        if first_owner is owner:
            return first
        if owner is None or first_owner is None:
            problem = "but only one of them is kept; keep both or neither"
        elif not self._sharing.are_equal(owner, first_owner):
            problem = "but their saved values differ; untie them, or give both one source"
        else:
            return first
        raise ContractError(f"it is tied to {first.label} in the target, {problem}")

    def _note_parameter(self, plan: Plan, node: Node, array: Array, source: Leaf | None) -> None:
        context = self._context
        parts: Sequence[Leaf] = ()
        if source:
            parts = parts_of(source) if type(source.array) is Derivation else (source,)
        namesake = first = parts[0] if parts else None
        if first is None or first.path != node.path:
            namesake = _leaf_in(context.saved.terminals.get(node.path))
        self._parameters.add(node, first, namesake)

        # A leaf that reads an average's values is still compared with what it was itself.
        before = [namesake] if namesake and namesake not in parts else parts
        now = context.trainable.of(node.path, array.trainable)
        if now is None or (namesake is source and source and source.trainable == now):
            return
        change = trainable.compare_parts(
            node.path, set(map(trainable.saved_flag, before)), now, array
        )
        if change and context.options.check_trainable:
            plan.findings.trainable_changes.append(change)
            if context.options.check_trainable == "saved" and change.set_trainable:
                array.trainable = not change.trains_now


def _is_packed(array: Array, saved: object) -> bool:
    was_packed = (
        packed.is_packed(saved.variant) if type(saved) is Leaf else packed.is_records(saved)
    )
    return was_packed or packed.is_packed(array.variant)


def _require_same_records(array: Array, saved: object) -> None:
    if isinstance(saved, np.ndarray):
        saved = PackedArray(saved) if packed.is_records(saved) else NumpyArray(saved)
    found = _outline(saved) if isinstance(saved, Array | Leaf) else f"a {type(saved).__name__}"
    if found != _outline(array):
        raise ContractError(
            f"the checkpoint has {found}, and the target {_outline(array)}; build it as it was "
            "saved, or name it in keep="
        )


def _outline(array: Array | Leaf) -> str:
    if not packed.is_packed(array.variant):
        return f"{array.dtype} in the shape {array.shape}"
    dtype = packed.packed_dtype(array.variant)
    return "bytes" if dtype is None else f"{dtype} in the shape {array.shape[:-1]}"


def _leaf_in(entry: Entry | None) -> Leaf | None:
    return entry.value if entry and type(entry.value) is Leaf else None
