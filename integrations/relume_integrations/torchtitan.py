"""For torchtitan: `run.resume(states, sources=from_dcp)` also takes over its DCP folders."""

from collections.abc import Collection

__all__ = ["from_dcp"]


def from_dcp(target: str, saved: Collection[str]) -> str | None:
    """Pass it as `sources=` to restore from a checkpoint that torchtitan itself wrote.

    torchtitan puts the model's weights at the root of a checkpoint, and this finds the target's
    item `model` there. It changes nothing for a checkpoint that has such an item, so it can stay in
    the program.
    """
    item, _, name = target.partition("/")
    return name if item == "model" and target not in saved and name in saved else None
