"""The `omit` option: frozen parameters are stored as a fingerprint, and not as data."""

from relume._data.digests import fingerprint
from relume._data.errors import ContractError, listing
from relume._data.leaf import Leaf
from relume._data.patterns import Patterns
from relume._data.record import Record
from relume._data.warn import warn
from relume._live.fingerprints import partial_fingerprints
from relume._save.snapshot import Snapshot


def omit_frozen(snapshot: Snapshot, patterns: Patterns) -> None:
    record = snapshot.record
    chosen = _choose(record, patterns)
    arrays = {leaf: leaf.array for leaf in record.stored if leaf in chosen and leaf.array}
    sums = iter(partial_fingerprints([(x, box) for x in arrays.values() for box in x.boxes]))
    for leaf, array in arrays.items():
        parts = snapshot.partials[leaf.name] = [next(sums) for _ in array.boxes]
        leaf.fingerprint = fingerprint(parts)
    for leaf in record.leaves.values():
        leaf.fingerprint = record.owner(leaf).fingerprint


def _choose(record: Record, patterns: Patterns) -> set[Leaf]:
    """Give the owners of the data to leave out."""
    covered: dict[str, list[Leaf]] = {}
    for leaf in record.leaves.values():
        if (pattern := patterns.match(leaf.path)) is not None:
            covered.setdefault(pattern, []).append(leaf)
    _refuse_unknown(covered)

    named = [leaf for leaves in covered.values() for leaf in leaves]
    frozen = {record.owner(leaf) for leaf in named if leaf.trainable is False}
    # Data may change under any of its names, even one that no pattern covers.
    changing = {
        record.owner(leaf)
        for leaf in record.leaves.values()
        if leaf.trainable or leaf.role in ("buffer", "slot")
    }
    omitted = frozen - changing
    idle = [
        text for text, leaves in covered.items() if omitted.isdisjoint(map(record.owner, leaves))
    ]
    if idle:
        text = f"omit= leaves out nothing under {listing(idle)}: no parameter there is frozen"
        warn(text, UserWarning)
    return omitted


def _refuse_unknown(covered: dict[str, list[Leaf]]) -> None:
    flags = {text: {leaf.trainable for leaf in leaves} for text, leaves in covered.items()}
    if unknown := [text for text, found in flags.items() if None in found and False not in found]:
        raise ContractError(
            f"omit= leaves out only frozen parameters, and none under {listing(unknown)} is "
            "known to be frozen; say which leaves train with trainable="
        )
