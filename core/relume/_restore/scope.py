"""What a branch may ask while a restore lists its content."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from relume._data.errors import about
from relume._data.leaf import Array
from relume._data.paths import Keys
from relume._formats.saved_tree import ABSENT, Entry, SavedTree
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
    _kept: list[object]
    _warn: Callable[[str], None]
    restoring: bool = True

    @cached_property
    def saved(self) -> Any:
        if self._entry:
            return self._entry.value
        # A flat file has no entry for an object, and may still hold its parts under dotted keys.
        found = self._tree.subtree(self._saved_path)
        return None if found is ABSENT else found

    def id_of(self, parameter: object, among: object = None) -> Keys | None:
        return self._parameters.id_of(parameter, among)

    def arrays(self) -> list[Array]:
        return self._parameters.arrays()

    def kept(self) -> list[object]:
        return self._kept

    def expect(self, value: object, message: str) -> None:
        """Only a save warns of an object that the state lacks."""

    def warn(self, message: str) -> None:
        self._warn(about(self.path, message))
