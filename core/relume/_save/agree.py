"""The steps that turn each rank's snapshot into the one record that a format writes.

Rank 0 unites the offers and assigns the writers. Each other rank learns only its own share.
"""

from dataclasses import replace
from typing import NamedTuple

import msgspec

from relume._data.errors import ContractError
from relume._data.leaf import Leaf
from relume._data.record import Record, variant_name
from relume._formats.codec import Decoder, encode
from relume._ranks.team import Team
from relume._save.holders import leaf_of_rank
from relume._save.offer import Offer, make_offer
from relume._save.snapshot import Snapshot
from relume._save.unite import unite
from relume._save.writers import Assignment, Share, assign_only_writer


class Agreement(NamedTuple):
    """A record with this rank's arrays and the boxes that it writes, and the size of the whole."""

    record: Record
    nbytes: int


class _Summary(msgspec.Struct, array_like=True):
    """What rank 0 tells every rank. `tree` is the record's JSON, if the format needs it."""

    used_patterns: list[str]
    nbytes: int
    tree: bytes


def agree_on_record(
    snapshot: Snapshot, digests: dict[Leaf, str], team: Team, step: str, *, whole: bool
) -> Agreement:
    """With `whole`, every rank gets the whole record, and not rank 0 alone."""
    used = [text for patterns in snapshot._patterns for text in patterns.used()]
    if team.size == 1:
        record = Record(snapshot.record.tree, snapshot.record.leaves)
        assign_only_writer(record)
        nbytes = _nbytes(record)
    else:
        offer = make_offer(snapshot, digests, team, used)
        record, summary = _agree(snapshot, offer, team, step, whole)
        used, nbytes = summary.used_patterns, summary.nbytes
    if problems := [text for patterns in snapshot._patterns for text in patterns.problems(used)]:
        raise ContractError("; ".join(problems))
    return Agreement(record, nbytes)


def _agree(
    snapshot: Snapshot, offer: Offer, team: Team, step: str, whole: bool
) -> tuple[Record, _Summary]:
    gathered = team._gather(step, "offer", offer.parts())
    record, told, shares = None, b"", []
    if team.rank == 0:
        offers = [Offer.of_parts(parts) for parts in gathered]
        record = unite(offers)
        shares = _assignment(record, offers, team).shares
        told = msgspec.msgpack.encode(_summary(record, offers, whole))
    told, own = team._scatter("shares", told, shares)
    summary = msgspec.msgpack.decode(told, type=_Summary)
    share = msgspec.msgpack.decode(own, type=Share)

    if record is None and not whole:
        return _own_part(snapshot, share, team.rank), summary
    if record is None:
        decoder = Decoder()
        record = Record(decoder.decode(msgspec.json.decode(summary.tree)), decoder.leaves)
    for name, leaf in snapshot.record.leaves.items():
        if leaf.array and leaf.tied_to is None:
            leaf_of_rank(record, name, team.rank).array = leaf.array
    for name, boxes in share.items():
        record.leaves[name].boxes = boxes
    return record, summary


def _assignment(record: Record, offers: list[Offer], team: Team) -> Assignment:
    layouts = [offer.layout for offer in offers]
    assignment: Assignment | None = team._memory.get("assignment")
    if assignment and assignment.fits(record, layouts):
        assignment.complete(record)
    else:
        assignment = team._memory["assignment"] = Assignment(record, layouts)
    return assignment


def _summary(record: Record, offers: list[Offer], whole: bool) -> _Summary:
    lists = map(msgspec.msgpack.decode, {offer.used_patterns for offer in offers})
    return _Summary(
        used_patterns=sorted({text for used in lists for text in used}),
        nbytes=_nbytes(record),
        tree=msgspec.json.encode(encode(record.tree)) if whole else b"",
    )


def _own_part(snapshot: Snapshot, share: Share, rank: int) -> Record:
    """Give a record with no tree, and with only the leaves that this rank writes."""
    own, suffix = snapshot.record.leaves, variant_name("", rank)
    leaves = {
        name: replace(own.get(name) or own[name.removesuffix(suffix)], name=name, boxes=boxes)
        for name, boxes in share.items()
    }
    return Record(None, leaves)


def _nbytes(record: Record) -> int:
    return sum(leaf.nbytes for leaf in record.stored)
