"""Choosing the checkpoint to resume from, with all ranks agreeing."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from relume import _api as relume
from relume._data.paths import is_under
from relume._data.warn import warn
from relume._formats.reshaping.source import saved_paths
from relume._formats.steps import LISTINGS_TRIED, Entry, Listing
from relume._restore.restore import Opened
from relume._run.folder import Folder, Notes, confirmed, notes_in, verify_files
from relume._run.rewind import no_such_step
from relume._run.shares import Reserve, verify_share
from relume._run.strays import passed_over, refuse_lost_manifests, refuse_other_uses
from relume._run.take_over import take_over
from relume.plugin import Location, Ranked, Record, Team, build_fresh, spell

_log = logging.getLogger("relume")


@dataclass(frozen=True)
class Choice:
    """What `resume` is to restore. `entry` is None if there is no step."""

    entry: Entry | None
    listing: Listing | None
    """What rank 0 chose from."""
    damage: list[str]
    items: Sequence[str] = ()
    notes: Notes | None = None
    checkpoint: relume.Checkpoint | None = None
    """Still open, if its reader was given memory to keep the verified data in."""


def resume(
    folder: Folder,
    team: Team,
    skipped: set[int],
    step: int | None,
    target: Any,
    options: dict[str, Any],
    reserve: Reserve | None,
) -> tuple[Choice, Any]:
    """Choose a step and restore it. If a job prunes it meanwhile, choose again."""
    if team.size > 1:
        # Even with no memory to lend, a reader that stays open spares each rank a second look.
        reserve = reserve or (lambda size: None)
    attempts = 0
    while True:
        with team.failing_together():
            trust = options.get("trust", False)
            choice = choose(folder, team, skipped, step, trust=trust, reserve=reserve)
            if step is None:
                _account_for_the_rest(folder, team, choice)
            if (entry := choice.entry) is None:
                team.exchange("empty")
                return choice, build_fresh(target)
        try:
            with choice.checkpoint or nullcontext():
                return choice, _restore(folder, team, entry, choice, target, options)
        except (relume.NotFoundError, relume.CorruptError, FileNotFoundError):
            attempts += 1
            # Every rank has raised. Only with one alone is it certain that they raised the same.
            if team.size > 1 or attempts == LISTINGS_TRIED or not folder.is_gone(entry):
                raise


def _restore(
    folder: Folder,
    team: Team,
    entry: Entry,
    choice: Choice,
    target: Any,
    options: dict[str, Any],
) -> Any:
    place, items = folder.location / entry.name, choice.items
    with team.failing_together():
        if not entry.is_own:
            items, options = take_over(place, entry, items, target, options)
        require_items(place, items, target, team, options)
        team.exchange("chosen")
    source = Opened(place, choice.checkpoint) if choice.checkpoint else place
    return relume.restore(source, target, **options)


def choose(
    folder: Folder,
    team: Team,
    skipped: set[int],
    step: int | None = None,
    *,
    trust: bool = False,
    reserve: Reserve | None = None,
) -> Choice:
    """Find the newest sound step, or the one named. Damaged ones are added to `skipped`."""
    damage: dict[int, str] = {}
    vanished = 0
    while True:
        listing, entry = _next_candidate(folder, step, damage) if team.rank == 0 else (None, None)
        if (entry := team.exchange("choosing", entry, Entry | None)[0]) is None:
            return Choice(None, listing, [*damage.values()])
        keeps = reserve if entry.is_own else None
        checkpoint, problem = _verify(folder, entry, team, trust, keeps)
        problems = team.exchange(f"verified {entry.step}", problem, str | None)
        if None in problems:
            if (vanished := vanished + 1) == LISTINGS_TRIED:
                raise relume.NotFoundError(
                    f"rank {problems.index(None)} cannot see step {entry.step} of {folder}: the "
                    "ranks do not share that folder, or a job prunes each step before it is read"
                )
            continue
        if checkpoint and not any(problems):
            skipped.discard(entry.step)
            return Choice(
                entry,
                listing,
                [*damage.values()],
                items=_saved_items(checkpoint._reader.record),
                notes=notes_in(checkpoint.metadata),
                checkpoint=checkpoint if keeps else None,
            )
        problem = next(filter(None, problems))
        if step is not None:
            raise relume.CorruptError(problem)
        skipped.add(entry.step)
        damage[entry.step] = f"step {entry.step}: {problem}"
        _log.info("skipped %s", damage[entry.step])
        warn(f"resume skips the damaged {damage[entry.step]}", UserWarning)


def _account_for_the_rest(folder: Folder, team: Team, choice: Choice) -> None:
    """Refuse to call a folder empty that is not, and name the checkpoints that are passed over."""
    if choice.entry is None and choice.damage:
        heading = f"no checkpoint in {folder} is sound; use a copy, or a new folder"
        raise relume.CorruptError("\n".join([heading, *choice.damage]))
    text = ""
    if listing := choice.listing:
        if choice.entry is None:
            refuse_other_uses(folder)
            refuse_lost_manifests(folder, listing)
        text = passed_over(folder, listing, choice.entry.step if choice.entry else None)
    if text := team.exchange("passed over", text, str)[0]:
        warn(text)


def _next_candidate(
    folder: Folder, step: int | None, damage: dict[int, str]
) -> tuple[Listing, Entry | None]:
    if step is not None:
        listing = folder.list()
        if (entry := listing.find(step)) is None:
            raise no_such_step(listing, step)
        return listing, entry

    def look(listing: Listing) -> tuple[Listing, Entry | None]:
        entries = (entry for entry in listing.newest_first() if entry.step not in damage)
        return listing, next(entries, None)

    return folder.survey(look, is_settled=lambda found: found[1])


def _verify(
    folder: Folder, entry: Entry, team: Team, trust: bool, reserve: Reserve | None
) -> tuple[relume.Checkpoint | None, str | None]:
    """Give the checkpoint, or else the damage in this rank's share: None if the step is gone."""

    def verify() -> relume.Checkpoint:
        with ExitStack() as closing:
            checkpoint = relume.open(folder.location / entry.name, trust=trust)
            closing.enter_context(checkpoint)
            verify_share(checkpoint, team, reserve)
            if team.rank == 0:
                verify_files(checkpoint)
            if reserve:
                closing.pop_all()
            return checkpoint

    try:
        return confirmed(verify), ""
    except (relume.NotFoundError, FileNotFoundError):
        # A manifest that rank 0 has just seen is not damaged for being out of sight.
        return None, None
    except relume.CorruptError as error:
        if folder.is_gone(entry):
            return None, None
        return None, str(error).encode(errors="backslashreplace").decode()


def _saved_items(record: Record) -> list[str]:
    return _items(record.tree.first if isinstance(record.tree, Ranked) else record.tree)


def _items(tree: object) -> list[str]:
    return [spell([key]) for key in tree] if isinstance(tree, dict) else []


def require_items(
    path: Location, saved: Sequence[str], target: object, team: Team, options: dict[str, Any]
) -> None:
    """Refuse a target that would leave an item behind, which `restore` alone allows."""
    # In any other target, restore itself accounts for all that was saved.
    held = _items(target) if isinstance(target, dict) else list(saved)
    wanted = {item for items in team.exchange("items", held, tuple[str, ...]) for item in items}
    missing = [item for item in saved if item not in wanted]
    unexpected, sources = options.get("unexpected", "error"), options.get("sources")
    if unexpected == "ignore" or not missing:
        return
    if callable(sources):
        mine = sorted(relume.check(path, target, **options)._sources)
    else:
        mine = [saved for source in (sources or {}).values() for saved in saved_paths(source)]
    read = {source for paths in team.exchange("sources", mine, list[str]) for source in paths}
    if missing := [item for item in missing if not any(_overlap(item, path) for path in read)]:
        text = f"{path} holds items that the target lacks: {', '.join(missing)}"
        if unexpected != "warn":
            raise relume.ContractError(
                f"{text}; a run resumes whole, so add them, or pass unexpected='ignore'"
            )
        warn(text)


def _overlap(item: str, prefix: str) -> bool:
    return is_under(item, prefix.strip("/")) or is_under(prefix, item)
