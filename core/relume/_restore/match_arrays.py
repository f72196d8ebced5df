"""Matches one target array with its leaf: shape, dtype, trainability, ties and parameter IDs."""

import warnings
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from relume._data.dtypes import name_of
from relume._data.errors import ContractError
from relume._data.paths import Keys
from relume._data.record import Leaf, dig
from relume._formats.saved_tree import ABSENT, Entry
from relume._live.walk import Node
from relume._plugins.roles import Array, Stage
from relume._restore.plan import Plan
from relume._restore.transfer import Load


class ArrayMatcher:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._by_storage: dict[Hashable, tuple[Node, Leaf | None]] = {}
        """The first name of each mutable storage, and its leaf, or None if it is kept."""
        self._parameters: dict[int, list[tuple[Node, list[Leaf]]]] = {}
        """The names of each object in the models, and the leaves that each is known by."""
        self._unindexed: list[tuple[Node, Leaf | None, Leaf | None]] = []
        self._untied: dict[Leaf, dict[Leaf, Hashable]] = {}

    def match(self, node: Node, array: Array, wanted: str, entry: Entry | None, kept: bool) -> None:
        plan = self._plan
        leaf = entry.value if entry and type(entry.value) is Leaf else None
        if node.stage is Stage.MODEL:
            self._identify(node, array, leaf)
        if kept:
            plan.report.kept.append(node.path)
            self._stay(node, array)
        elif entry is None:
            plan.findings.missing.append((node, wanted))
        elif leaf is None:
            self._match_number(node, array, entry.value)
        elif leaf.shape != array.shape:
            shapes = f"the saved shape is {leaf.shape}, and the target's is {array.shape}"
            plan.refuse(node, f"{shapes}; build it as it was saved, or name it in keep=")
        elif leaf.omitted:
            plan.findings.omitted.append((node, entry))
            self._stay(node, array)
        elif (array := self._fit(node, array, leaf)) and self._is_first_name(node, array, leaf):
            plan.add(Load([node], array, plan.record.owner(leaf)))

    def is_filled(self, node: Node) -> bool:
        """Say whether an array gets its values under another of its names."""
        first = self._by_storage.get(node.array.storage) if node.array else None
        return first is not None and first[1] is not None

    def _stay(self, node: Node, array: Array) -> None:
        self._plan.spare(node)
        self._is_first_name(node, array, None)

    def _fit(self, node: Node, array: Array, leaf: Leaf) -> Any:
        """Give the array to fill, which `cast="saved"` may change, or None if there is none."""
        plan, cast = self._plan, self._plan.options.cast
        if leaf.dtype != array.dtype and leaf.dtype != array.dtype.newbyteorder():
            dtypes = f"the saved dtype is {leaf.dtype}, and the target's is {array.dtype}"
            if cast == "saved" and array.replaces is not None:
                array = array.like(leaf)
            elif cast is not True:
                return plan.refuse(node, f"{dtypes}; pass cast=True to convert")
            elif "complex" in leaf.dtype.name and "complex" not in array.dtype.name:
                return plan.refuse(node, f"{dtypes}, which would lose the imaginary part")
            plan.report.cast.append(node.path)
        if objection := array.objection(leaf):
            return plan.refuse(node, objection)
        return array

    def _match_number(self, node: Node, array: Array, saved: object) -> None:
        is_number = isinstance(saved, int | float | complex | np.generic)
        if array.shape or not is_number or not name_of((number := np.asarray(saved)).dtype):
            what = type(saved).__name__
            self._plan.refuse(
                node, f"the target is an array, and the checkpoint has a {what} there"
            )
            return
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            exact = number.astype(array.dtype).astype(number.dtype).tobytes() == number.tobytes()
        if exact or self._plan.options.cast is True:
            self._plan.add(Load([node], array, number))
        else:
            self._plan.refuse(node, f"{saved!r} is not exact in {array.dtype}; pass cast=True")

    def _is_first_name(self, node: Node, array: Array, leaf: Leaf | None) -> bool:
        """Have each storage filled once, and refuse names of it that disagree on its values."""
        if array.storage is None:
            return True
        owner = leaf and self._plan.record.owner(leaf)
        first, first_owner = self._by_storage.setdefault(array.storage, (node, owner))
        if first is node or first_owner is owner:
            return first is node
        if owner is None or first_owner is None:
            problem = "but only one of them is kept; keep both or neither"
        elif self._plan.sharing.content(owner) != self._plan.sharing.content(first_owner):
            problem = "but their saved values differ; untie them, or give both one source"
        else:
            return False
        self._plan.refuse(node, f"it is tied to {first.label} in the target, {problem}")
        return False

    def _identify(self, node: Node, array: Array, source: Leaf | None) -> None:
        """Note which saved leaves an array is known by, and compare its trainability."""
        plan = self._plan
        own = source
        if source is None or source.path != node.path:
            entry = plan.saved.terminals.get(node.path)
            own = entry.value if entry and type(entry.value) is Leaf else None
        self._unindexed.append((node, source, own))

        trainable = array.trainable
        if plan.options.trainable is not None:
            named = plan.trainable.match(node.path) is not None
            trainable = named if trainable is None else trainable
        before = known.trainable if (known := own or source) else None
        if plan.options.check_trainable and None not in (trainable, before) and trainable != before:
            (plan.findings.now_trainable if trainable else plan.findings.now_frozen).append(
                node.path
            )

    def _index(self) -> None:
        """Index the models' arrays by identity, which only an optimizer or the like asks for."""
        for node, source, own in self._unindexed:
            assert node.array
            array, known_by = node.array, [leaf for leaf in (source, own) if leaf]
            self._parameters.setdefault(id(array.value), []).append((node, known_by))
            if source and array.role == "parameter":
                storage = id(array.value) if array.storage is None else array.storage
                owner = self._plan.record.owner(source)
                self._untied.setdefault(owner, {}).setdefault(source, storage)
        self._unindexed.clear()

    def identified(self) -> list[Array]:
        self._index()
        return [array for names in self._parameters.values() if (array := names[0][0].array)]

    def id_of(self, parameter: object, among: object) -> Keys | None:
        self._index()
        names = self._parameters.get(id(parameter))
        if not names:
            return None
        for node, leaves in names:
            for leaf in leaves:
                owner = self._plan.record.owner(leaf)
                if len(set(self._untied.get(owner, {}).values())) > 1:
                    others = " and ".join(name.path for name in self._untied[owner])
                    raise ContractError(
                        f"{others} were tied when saved, and {node.label} is not tied now; tie "
                        "them again, or restore without the optimizer"
                    )
                for known in (leaf, owner, *self._tied.get(owner, ())):
                    if dig(among, known.keys, ABSENT) is not ABSENT:
                        return known.keys
        return names[0][0].keys

    @cached_property
    def _tied(self) -> dict[Leaf, list[Leaf]]:
        record, tied = self._plan.record, dict[Leaf, list[Leaf]]()
        for leaf in record.leaves.values():
            if leaf.tied_to is not None:
                tied.setdefault(record.owner(leaf), []).append(leaf)
        return tied
