"""The values that make up one Zarr array: its metadata, and a key for each chunk."""

import json
from collections.abc import Sequence
from typing import Any

from relume.foreign import Span
from relume_jax._formats.orbax.ocdbt import Values


class ArrayFiles:
    """Owns an array's metadata, both as it is stored and parsed."""

    def __init__(self, values: Values, name: str, zarr3: bool) -> None:
        self._values, self.name = values, name
        self.metadata_key = "zarr.json" if zarr3 else ".zarray"
        if (text := self.get(self.metadata_key)) is None:
            raise ValueError(f"its {self.metadata_key} is missing")
        self.text = text
        self.metadata: dict[str, Any] = json.loads(text)

    def get(self, key: str) -> bytes | None:
        return self._values.get(f"{self.name}/{key}")

    def open(self, key: str) -> Span:
        return self._values.open(f"{self.name}/{key}")

    def chunk_key(self, position: Sequence[int]) -> str:
        """Give the key of the chunk at a position in the grid, below the array's name."""
        numbers = [*map(str, position)]
        encoding = self.metadata.get("chunk_key_encoding")
        if encoding is None:
            separator: str = self.metadata.get("dimension_separator", ".")
        else:
            separator = encoding.get("configuration", {}).get("separator")
            if encoding["name"] == "default":
                return (separator or "/").join(["c", *numbers])
        return (separator or ".").join(numbers) or "0"
