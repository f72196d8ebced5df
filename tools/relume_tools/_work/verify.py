"""Reads all of a checkpoint, and names what is damaged."""

from dataclasses import dataclass

from relume import Checkpoint, CorruptError, Leaf
from relume_tools._state.sizes import Progress, batches

_BATCH_BYTES = 256 << 20


@dataclass(frozen=True)
class Findings:
    """What reading one whole checkpoint showed."""

    arrays: int
    nbytes: int
    damage: list[str]
    """Each message once. It is empty if all could be read."""
    damaged_leaves: list[str]
    checksums: bool | None
    """Whether there were checksums to compare with. None if there is damage."""


def _damage(checkpoint: Checkpoint, leaves: list[Leaf]) -> list[str]:
    try:
        checkpoint.verify(leaves)
    except CorruptError as error:
        return str(error).splitlines()
    return []


def examine(checkpoint: Checkpoint, *, progress: Progress) -> Findings:
    stored = checkpoint.record.stored
    total = sum(leaf.nbytes for leaf in stored)
    damage: list[str] = []
    damaged_leaves: list[str] = []
    with progress("Verifying", total) as advance:
        for named in batches({leaf.name: leaf for leaf in stored}, _BATCH_BYTES):
            batch = list(named.values())
            if found := _damage(checkpoint, batch):
                damage += found
                # A missing file is one message that names no leaf, so each is tried alone.
                damaged_leaves += [leaf.name for leaf in batch if _damage(checkpoint, [leaf])]
            advance(sum(leaf.nbytes for leaf in batch))
        checksums = None if damage else checkpoint.verify([])
    return Findings(
        arrays=len(stored),
        nbytes=total,
        damage=list(dict.fromkeys(damage)),
        damaged_leaves=damaged_leaves,
        checksums=checksums,
    )
