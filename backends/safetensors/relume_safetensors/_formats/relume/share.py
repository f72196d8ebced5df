"""The data files that one rank puts in one checkpoint."""

from collections.abc import Iterator
from typing import Any

from relume.plugin import Location
from relume_safetensors._formats.relume.layout import Written
from relume_safetensors._formats.relume.writer import Staged, Tensors, write_file


class Share:
    """Writes each set of tensors that it is given to one new file."""

    def __init__(self, staged: Staged | None = None) -> None:
        self._staged = staged

    def store(
        self,
        tensors: Tensors,
        preamble: dict[str, Any],
        places: Iterator[Location],
        *,
        may_split: bool,
    ) -> list[Written]:
        """Put tensors in files at the next of these places. `preamble` opens each one's header."""
        return [write_file(next(places), tensors, preamble, self._staged)] if tensors else []
