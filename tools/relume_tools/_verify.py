"""`relume verify`: reads all of a checkpoint, and names what is damaged."""

from relume import Checkpoint, CorruptError, Leaf
from relume_tools import _terminal as terminal
from relume_tools._files import batches, open_newest

_BATCH_BYTES = 256 << 20


def _damage(checkpoint: Checkpoint, leaves: list[Leaf]) -> list[str]:
    try:
        checkpoint.verify(leaves)
    except CorruptError as error:
        return str(error).splitlines()
    return []


def verify(path: str, *, trust: bool, as_json: bool) -> bool:
    """Print the findings, and say whether the checkpoint is sound."""
    try:
        checkpoint = open_newest(path, trust=trust)
    except CorruptError as error:
        if not as_json:
            raise
        unknown: dict[str, object] = {"format": None, "checksums": None, "damaged_leaves": []}
        terminal.print_json({"path": path, "ok": False, "damage": [str(error)], **unknown})
        return False
    stored = checkpoint.record.stored
    total, damage, damaged = sum(leaf.nbytes for leaf in stored), [], []
    with checkpoint, terminal.progress("Verifying", total) as advance:
        for named in batches({leaf.name: leaf for leaf in stored}, _BATCH_BYTES):
            batch = list(named.values())
            if found := _damage(checkpoint, batch):
                damage += found
                # One missing file is one message, however many leaves were in it.
                damaged += [leaf.name for leaf in batch if _damage(checkpoint, [leaf])]
            advance(sum(leaf.nbytes for leaf in batch))
        checksums = None if damage else checkpoint.verify([])
    if as_json:
        report = {"path": checkpoint.path, "ok": not damage, "damage": [*dict.fromkeys(damage)]}
        about = {"format": checkpoint.format, "checksums": checksums, "damaged_leaves": damaged}
        terminal.print_json(report | about)
        return not damage
    where, arrays = terminal.place(checkpoint.path), terminal.plural(len(stored), "array")
    if damage:
        terminal.say(f"{where} is damaged.", fg="red", bold=True)
        for line in dict.fromkeys(damage):
            terminal.say(terminal.place(line))
        terminal.say(f"{len(damaged):,} of {arrays} cannot be read{':' if damaged else '.'}")
        for name in damaged:
            terminal.say(f"  {name}")
    elif checksums:
        terminal.say(f"{where} is sound: {arrays}, {terminal.size(total)}, all checksums match.")
    else:
        terminal.say(f"{where} can be read: {arrays}, {terminal.size(total)}.")
        terminal.say(
            f"This {checkpoint.format} file has no checksums, so changed values go unseen."
        )
    return not damage
