"""Choosing the checkpoint to resume from, with all ranks agreeing."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from typing import Any

from relume import _api as relume
from relume._data.balance import Balance
from relume._data.paths import is_under
from relume._run.folder import Folder
from relume.plugin import Leaf, Location, Ranked, Team, spell

_log = logging.getLogger("relume")


def newest_sound(folder: Folder, team: Team, skipped: set[int]) -> tuple[int, list[str]] | None:
    """Give a step and the names of its items, and add the damaged steps after it to `skipped`."""
    numbers = folder.numbers() if team.rank == 0 else []
    candidates = filter(folder.is_committed, reversed(numbers))
    damage = []
    while (step := team.exchange("choosing", next(candidates, None), int | None)[0]) is not None:
        items, problem = _verify(folder.at(step), team)
        problems = [text for text in team.exchange(f"verified {step}", problem, str) if text]
        if not problems:
            skipped.discard(step)
            return step, items
        skipped.add(step)
        damage.append(f"step {step}: {problems[0]}")
        _log.info("skipped %s", damage[-1])
        warnings.warn(f"resume skips the damaged {damage[-1]}", stacklevel=3)
    if damage:
        raise relume.CorruptError(
            "\n".join([f"no checkpoint in {folder} is sound; use a copy, or a new folder", *damage])
        )
    if team.rank == 0:
        folder.refuse_other_uses()
    return None


def _verify(path: Location, team: Team) -> tuple[list[str], str]:
    """Give the saved items, and the damage in this rank's share of the data."""
    try:
        with relume.open(path) as checkpoint:
            record = checkpoint.record
            checkpoint.verify(_share(record.stored, team))
    except relume.CorruptError as error:
        # A manifest that rank 0 has just seen is not damaged for being out of sight.
        if isinstance(error, relume.NotFoundError):
            raise
        return [], str(error).encode(errors="backslashreplace").decode()
    tree = record.tree.first if isinstance(record.tree, Ranked) else record.tree
    return _items(tree), ""


def _share(leaves: list[Leaf], team: Team) -> list[Leaf]:
    """Give the leaves that this rank verifies."""
    if team.size == 1:
        return leaves
    balance, ranks = Balance(team.size), range(team.size)
    largest_first = sorted(leaves, key=lambda leaf: -leaf.nbytes)
    return [leaf for leaf in largest_first if balance.assign(leaf.nbytes, ranks) == team.rank]


def _items(tree: object) -> list[str]:
    return [spell([key]) for key in tree] if isinstance(tree, dict) else []


def require_items(
    path: Location, saved: list[str], target: object, team: Team, options: dict[str, Any]
) -> None:
    """Refuse a target that would leave an item behind, which `restore` alone allows."""
    # In any other target, restore itself accounts for all that was saved.
    held = _items(target) if isinstance(target, dict) else saved
    wanted = {item for items in team.exchange("items", held, list[str]) for item in items}
    missing = [item for item in saved if item not in wanted]
    unexpected, sources = options.get("unexpected", "error"), options.get("sources")
    if unexpected == "ignore" or not missing:
        return
    if callable(sources):
        sources = relume.check(path, target, **options).redirected
    mine = [*sources.values()] if isinstance(sources, Mapping) else []
    read = {source for paths in team.exchange("sources", mine, list[str]) for source in paths}
    if missing := [item for item in missing if not any(_overlap(item, path) for path in read)]:
        text = f"{path} holds items that the target lacks: {', '.join(missing)}"
        if unexpected != "warn":
            raise relume.ContractError(
                f"{text}; a run resumes whole, so add them, or pass unexpected='ignore'"
            )
        warnings.warn(text, relume.InexactWarning, stacklevel=3)


def _overlap(item: str, prefix: str) -> bool:
    return is_under(item, prefix.strip("/")) or is_under(prefix, item)
