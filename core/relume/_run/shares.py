"""The ranks verify a checkpoint together, each a share of it."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from relume import _api as relume
from relume._data.balance import Balance
from relume.plugin import Team

_DAMAGE_SHOWN = 20
Reserve = Callable[[int], memoryview | None]
"""Gives memory in which a reader keeps what it verifies until it is closed, if there is room."""


@runtime_checkable
class _SharesByFile(Protocol):
    """A reader that knows where its data lies. Shared by leaf, each rank would read every file.

    Only the default format's takes `reserve`, and only its steps are read with one.
    """

    def verify_share(self, rank: int, ranks: int, reserve: Reserve = ...) -> list[str]: ...


def verify_share(checkpoint: relume.Checkpoint, team: Team, reserve: Reserve | None) -> None:
    """Raise `CorruptError` for damage in this rank's share."""
    reader = checkpoint._reader
    leaves = reader.record.stored
    if isinstance(reader, _SharesByFile) and (reserve or team.size > 1):
        share = team.rank, team.size
        found = reader.verify_share(*share, reserve) if reserve else reader.verify_share(*share)
        if damage := list(dict.fromkeys(found)):
            raise relume.CorruptError("\n".join(damage[:_DAMAGE_SHOWN]))
    elif team.size == 1:
        checkpoint.verify(leaves)
    else:
        balance, ranks = Balance(team.size), range(team.size)
        largest_first = sorted(leaves, key=lambda leaf: -leaf.nbytes)
        checkpoint.verify(
            leaf for leaf in largest_first if balance.assign(leaf.nbytes, ranks) == team.rank
        )
