"""What a reader sees of a run, even while a job saves and prunes."""

from dataclasses import replace

from relume._formats.steps import Listing
from relume._run.folder import Folder, Step


def live_steps(folder: Folder) -> list[int]:
    def look(listing: Listing) -> list[int]:
        return [step for step in listing.numbers if listing.live(step)]

    return folder.survey(look, is_settled=bool)


def describe_steps(folder: Folder) -> list[Step]:
    def look(listing: Listing) -> list[Step]:
        return [_describe(folder, listing, step) for step in listing.numbers]

    def is_settled(steps: list[Step]) -> bool:
        return any(step.status == "complete" for step in steps)

    return folder.survey(look, is_settled)


def _describe(folder: Folder, listing: Listing, step: int) -> Step:
    if (entry := listing.find(step)) is None:
        path = folder.path(listing.own_name(step))
        return Step(step, path, "incomplete", "its save has not finished")
    found = folder.describe(entry)
    return replace(found, status="abandoned") if entry.name in listing.abandoned else found
