"""The item of a Grain iterator: a JSON file for each process."""

import re
from typing import Any

from relume import CorruptError
from relume.plugin import Location, Ranked
from relume_jax._formats.orbax.metadata import read_json

HANDLER = "grain._src.python.checkpoint.handler.CheckpointHandler"
_FILE = re.compile(r"process_[0-9]+-of-([0-9]+)\.json")
_OF_A_DATA_LOADER = {"last_seen_indices", "sampler", "data_source"}


def file_name(rank: int, size: int) -> str:
    return f"process_{rank}-of-{size}.json"


def read_iterator(item: Location) -> Ranked | None:
    """Give each process's state as the iterator's `set_state` takes it, if this is such an item."""
    sizes = {int(found[1]) for found in map(_FILE.fullmatch, item.names) if found}
    if not sizes:
        return None
    if len(sizes) > 1 or 0 in sizes:
        raise CorruptError(f"{item} does not hold the iterators of one job; use another copy")
    size = sizes.pop()
    return Ranked({rank: _state(item / file_name(rank, size)) for rank in range(size)}, size, "ask")


def _state(file: Location) -> Any:
    state = read_json(file, Any)
    # The iterator of a `DataLoader` takes the text, and that of a dataset what the text says.
    return file.read() if isinstance(state, dict) and state.keys() >= _OF_A_DATA_LOADER else state
