"""Going back to a step. The later ones stay where they are, and one record disowns them."""

from collections.abc import Collection

from relume import _api as relume
from relume._data.errors import listing as enumeration
from relume._formats.rewinds import read_abandoned, write_abandoned
from relume._formats.steps import Listing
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
    later = [
        each for number in listing.numbers if number > step for each in listing.entries(number)
    ]
    abandoned = {entry.name: step for entry in later}
    for name, fork in listing.abandoned.items():
        if name in listing.names and not (target and name == target.name):
            abandoned[name] = min(fork, step)
    if abandoned != listing.abandoned:
        write_abandoned(folder.location, abandoned)
    return sorted({entry.step for entry in later if entry.name not in listing.abandoned})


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
