"""Going back to a step. The later ones stay where they are, and one record disowns them."""

from collections.abc import Collection

from relume import _api as relume
from relume._data.errors import listing as enumeration
from relume._formats.rewinds import read_abandoned, write_abandoned
from relume._formats.steps import Entry, Listing
from relume._run.fence import claims_in
from relume._run.folder import Folder

_STEPS_NAMED = 20


def rewind(folder: Folder, step: int) -> list[int]:
    """Make a step the newest, and give those that this abandons."""
    listing = folder.list()
    target = listing.find(step)
    if target is None and step > 0:
        raise no_such_step(listing, step)
    if target and (found := folder.describe(target)).status == "damaged":
        raise relume.CorruptError(f"{found.problem}, or rewind to an earlier step")
    steps = _abandon_after(step, target, listing)
    if steps:
        # A job may have made a whole save between that listing and the record.
        steps |= _abandon_after(step, target, folder.list())
    return sorted(steps)


def _abandon_after(step: int, target: Entry | None, listing: Listing) -> set[int]:
    """Record the later steps, with any that is being saved. Give the finished ones that are new."""
    later = [
        each for number in listing.numbers if number > step for each in listing.entries(number)
    ]
    in_flight = [listing.own_name(claim.step) for claim in claims_in(listing) if claim.step > step]
    abandoned = dict.fromkeys([*(entry.name for entry in later), *in_flight], step)
    for name, fork in listing.abandoned.items():
        if name in listing.names and not (target and name == target.name):
            abandoned[name] = min(fork, step)
    if abandoned != listing.abandoned:
        write_abandoned(listing.folder, abandoned)
    return {entry.step for entry in later if entry.name not in listing.abandoned}


def abandon_if_rewound(step: int, before: Listing, after: Listing) -> int | None:
    """Abandon a step if the run was rewound below it during its save. Give where the run went."""
    name = after.own_name(step)
    forks = [fork for each, fork in after.abandoned.items() if each not in before.abandoned]
    if (fork := min(forks, default=step)) >= step:
        return None
    if name not in after.abandoned:
        write_abandoned(after.folder, after.abandoned | {name: fork})
    return fork


def strike_off(folder: Folder, names: Collection[str]) -> None:
    """Take names off the record, once their abandoned checkpoints are replaced or gone."""
    if names:
        # It is read afresh, since another process may have rewound the run meanwhile.
        abandoned = read_abandoned(folder.location)
        rest = {name: fork for name, fork in abandoned.items() if name not in names}
        write_abandoned(folder.location, rest)


def no_such_step(listing: Listing, step: int) -> relume.Error:
    steps = [entry.step for entry in listing.newest_first()]
    known = f"name one of {enumeration(steps, _STEPS_NAMED)}" if steps else "it holds no steps"
    return relume.NotFoundError(f"{listing.folder} has no step {step}; {known}")
