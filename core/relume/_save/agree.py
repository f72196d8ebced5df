"""The steps that turn each rank's snapshot into the one record that a format writes."""

from relume._data.errors import ContractError
from relume._data.record import Record
from relume._ranks.team import Team
from relume._save.holders import find_holders, leaf_of_rank
from relume._save.offer import Offer, make_offer
from relume._save.snapshot import Snapshot
from relume._save.unite import unite
from relume._save.writers import assign_only_writer, assign_writers


def agree_on_record(snapshot: Snapshot, team: Team, step: str) -> Record:
    """Give the job's record, with this rank's arrays and the boxes that it is to write."""
    used = [text for patterns in snapshot._patterns for text in patterns.used()]
    if team.size == 1:
        record = Record(snapshot.record.tree, snapshot.record.leaves)
        assign_only_writer(record)
    else:
        offers = team.exchange(step, make_offer(snapshot, team, used), Offer)
        record = unite(offers)
        holders = find_holders(record, offers)
        assign_writers(record, holders, team.rank, team.size)
        _attach_arrays(record, snapshot, team.rank)
        used = [text for offer in offers for text in offer.used_patterns]
    if problems := [text for patterns in snapshot._patterns for text in patterns.problems(used)]:
        raise ContractError("; ".join(problems))
    return record


def _attach_arrays(record: Record, snapshot: Snapshot, rank: int) -> None:
    for name, own in snapshot.record.leaves.items():
        if own.array and own.tied_to is None:
            leaf_of_rank(record, name, rank).array = own.array
