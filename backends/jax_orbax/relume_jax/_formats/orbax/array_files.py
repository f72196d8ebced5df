"""The values that make up one Zarr array: its metadata, and a key for each chunk."""

import json
from collections.abc import Sequence
from typing import Any

from relume_jax._formats.orbax.ocdbt import Values


class ArrayFiles:
    """Owns an array's metadata, both as it is stored and parsed."""

    def __init__(self, values: Values, name: str, zarr3: bool) -> None:
        self.metadata_key = "zarr.json" if zarr3 else ".zarray"
        if (text := values.get(f"{name}/{self.metadata_key}")) is None:
            raise ValueError(f"its {self.metadata_key} is missing")
        self.text = text
        self.metadata: dict[str, Any] = json.loads(text)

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
