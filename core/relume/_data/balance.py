"""Shares work among ranks, so that they finish together."""

from collections.abc import Sequence

import numpy as np


class Balance:
    """The bytes that each rank has been given so far. Give out the largest pieces first.

    Ranks that make the same calls get the same answers, so they need no message to agree.
    """

    def __init__(self, size: int) -> None:
        self._loads = np.zeros(size, np.int64)

    def assign(self, nbytes: int, ranks: Sequence[int]) -> int:
        """Give a piece to the least loaded of these ranks, which are in order, and say which."""
        if len(ranks) == 1:
            rank = ranks[0]
        elif len(ranks) == len(self._loads):
            rank = int(self._loads.argmin())
        else:
            rank = ranks[int(self._loads[list(ranks)].argmin())]
        self._loads[rank] += nbytes
        return rank
