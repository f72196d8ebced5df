"""The JSON files in which Orbax describes a checkpoint, as far as relume reads them."""

import json
from typing import Any, TypeVar

import msgspec

from relume import CorruptError
from relume.plugin import Location

T = TypeVar("T")
_SEQUENCE_KEY = 1


class KeyMetadata(msgspec.Struct):
    """One segment of a leaf's path."""

    key: str
    key_type: int

    def as_key(self) -> str | int:
        """Give a position in a list as a number, and any other key as text."""
        return int(self.key) if self.key_type == _SEQUENCE_KEY else self.key


class ValueMetadata(msgspec.Struct):
    """What kind of value a leaf is."""

    value_type: str
    skip_deserialize: bool = False
    """The value is empty, or is in the aggregate file."""


class LeafMetadata(msgspec.Struct):
    """One leaf of a tree."""

    key_metadata: list[KeyMetadata]
    value_metadata: ValueMetadata

    @property
    def name(self) -> str:
        """The dotted name under which its data is stored."""
        return ".".join(key.key for key in self.key_metadata)

    @property
    def is_array(self) -> bool:
        value = self.value_metadata
        return not value.skip_deserialize and value.value_type != "string"


class TreeMetadata(msgspec.Struct):
    """The file `_METADATA`: a tree's leaves, and the layout of its arrays."""

    tree_metadata: dict[str, LeafMetadata]
    use_ocdbt: bool | None = None
    use_zarr3: bool | None = False
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


class StepMetadata(msgspec.Struct):
    """The file `_CHECKPOINT_METADATA`: a step's items, and whether it was committed."""

    item_handlers: dict[str, str | None] | str | None = None
    commit_timestamp_nsecs: int | msgspec.UnsetType | None = msgspec.UNSET
    """None until the commit. It is unset where the file is absent, or has no such field."""
    custom_metadata: dict[str, Any] | None = None


def read_json(file: Location, kind: type[T]) -> T:
    try:
        # Orbax writes NaN, which only the standard library's parser takes.
        return msgspec.convert(json.loads(file.read()), kind)
    except (FileNotFoundError, ValueError, RecursionError) as error:
        cause = "it is missing" if isinstance(error, OSError) else ascii(str(error)[:200])
        raise CorruptError(f"{file} is damaged: {cause}; use another copy") from error
