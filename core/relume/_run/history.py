"""What a reader sees of a run, even while a job saves and prunes."""

from dataclasses import replace
from itertools import islice

from relume._formats.steps import Listing
from relume._run.folder import Folder, Step


def live_steps(folder: Folder) -> list[int]:
    def look(listing: Listing) -> list[int]:
        return [step for step in listing.numbers if listing.live(step)]

    return folder.survey(look, is_settled=bool)


def describe_steps(folder: Folder, last: int | None) -> list[Step]:
    def look(listing: Listing) -> list[Step]:
        numbers = listing.numbers if last is None else _reaching_back(listing, last)
        found = (_describe(folder, listing, step) for step in numbers)
        return [
            step
            for step in found
            if step.status != "incomplete" or not folder.is_empty_prefix(step.step)
        ]

    def is_settled(steps: list[Step]) -> bool:
        return any(step.status == "complete" for step in steps)

    return folder.survey(look, is_settled)


def _reaching_back(listing: Listing, count: int) -> list[int]:
    """Give the numbers from the oldest of the `count` newest steps on, and any abandoned ones."""
    newest = [entry.step for entry in islice(listing.newest_first(), count)]
    start = newest[-1] if len(newest) == count else 0
    names = {step: entry.name for step, entry in listing.foreign.items()}
    return [
        step
        for step in listing.numbers
        if step >= start or listing.abandoned.keys() & {listing.own_name(step), names.get(step)}
    ]


def _describe(folder: Folder, listing: Listing, step: int) -> Step:
    if (entry := listing.find(step)) is None:
        path = folder.path(listing.own_name(step))
        return Step(step, path, "incomplete", "its save has not finished")
    found = folder.describe(entry)
    return replace(found, status="abandoned") if entry.name in listing.abandoned else found
