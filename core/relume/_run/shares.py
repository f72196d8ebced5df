"""The ranks verify a checkpoint together, each a share of it."""

from typing import Protocol, runtime_checkable

from relume import _api as relume
from relume._data.balance import Balance
from relume.plugin import Team

_DAMAGE_SHOWN = 20


@runtime_checkable
class _SharesByFile(Protocol):
    """A reader that knows where its data lies. Shared by leaf, each rank would read every file."""

    def verify_share(self, rank: int, ranks: int) -> list[str]: ...


def verify_share(checkpoint: relume.Checkpoint, team: Team) -> None:
    """Raise `CorruptError` for damage in this rank's share."""
    leaves, reader = checkpoint.record.stored, checkpoint._reader
    if team.size == 1:
        checkpoint.verify(leaves)
    elif isinstance(reader, _SharesByFile):
        if damage := list(dict.fromkeys(reader.verify_share(team.rank, team.size))):
            raise relume.CorruptError("\n".join(damage[:_DAMAGE_SHOWN]))
    else:
        balance, ranks = Balance(team.size), range(team.size)
        largest_first = sorted(leaves, key=lambda leaf: -leaf.nbytes)
        checkpoint.verify(
            leaf for leaf in largest_first if balance.assign(leaf.nbytes, ranks) == team.rank
        )
