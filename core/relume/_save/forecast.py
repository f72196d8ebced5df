"""How much a run's first save will stage, guessed from a state that has not trained yet."""

from contextlib import suppress
from typing import NamedTuple

from relume._contracts.reconstruction import Stage
from relume._data.leaf import Array
from relume._save.block import can_spare
from relume._save.capture import open_models

_SLOTS = 2
"""For each parameter that trains, as Adam has. An optimizer makes them at its first step."""


class Forecast(NamedTuple):
    """The arrays of the models, and two sizes in bytes."""

    arrays: list[Array]
    likely: int
    most: int


def forecast(state: object, ranks: int) -> Forecast:
    nodes = []
    # Whatever is wrong with the state is for a save to say.
    with suppress(Exception):
        nodes = list(open_models(state).walk())
    found = (node.array for node in nodes if node.array)
    distinct = {array.storage or id(array): array for array in found}.values()
    arrays = [array for array in distinct if not (array.abstract or array.lends_memory)]
    has_optimizer = any(node.stage is Stage.OPTIMIZER for node in nodes)
    likely = frozen = 0
    for array in arrays:
        size = sum(box.size for box in array.boxes) * array.dtype.itemsize
        size //= 1 if array.distributed else ranks
        if array.trainable is False:
            frozen += size
        else:
            likely += size * (1 + _SLOTS if has_optimizer else 1)
    whole = likely + frozen
    # The frozen ones may be meant for `omit=`, on a host that all ranks share and would overfill.
    return Forecast(arrays, whole if can_spare(whole * ranks) else likely, most=whole * 5 // 4)
