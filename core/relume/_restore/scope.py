"""What a branch may ask while a restore lists its content."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from relume._data.errors import about
from relume._data.leaf import Array
from relume._data.paths import Keys
from relume._formats.saved_tree import ABSENT, Entry, SavedTree
from relume._restore.following import Following
from relume._restore.parameters import Parameters


@dataclass
class RestoreScope:
    """The `Scope` of one branch."""

    path: str
    trust: bool
    _tree: SavedTree
    _saved_path: str
    _entry: Entry | None
    _parameters: Parameters
    _following: Following
    _has_companions: bool
    """True for an optimizer, and for gradients."""
    _kept: list[object]
    _warn: Callable[[str], None]
    restoring: bool = True

    @cached_property
    def saved(self) -> Any:
        # A flat file has no entry for an object, and may still hold its parts under dotted keys.
        found = self._entry.value if self._entry else self._tree.subtree(self._saved_path)
        if found is ABSENT:
            return None
        return self._following.as_followed(found) if self._has_companions else found

    def id_of(self, parameter: object, among: object = None) -> Keys | None:
        self._following.require_one_state(parameter)
        return self._parameters.id_of(parameter, among)

    def arrays(self) -> list[Array]:
        return self._parameters.arrays()

    def kept(self) -> list[object]:
        return self._kept

    def expect(self, value: object, message: str) -> None:
        """Only a save warns of an object that the state lacks."""

    def warn(self, message: str) -> None:
        self._warn(about(self.path, message))
