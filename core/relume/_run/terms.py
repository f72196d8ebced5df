"""The ranks settle the terms of a save: each says what it brings, and rank 0 decides."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from relume import _api as relume
from relume._ranks.groups import with_tags_under
from relume._run.folder import Folder
from relume._run.gate import Admission
from relume._run.omitted import Parts, gather_parts
from relume._run.reuse import Earlier
from relume._save.steps import EarlierSteps
from relume.plugin import Group, Location, Snapshot, Team


@dataclass(frozen=True, kw_only=True)
class Terms:
    """How one save goes ahead. All ranks have the same, but only rank 0 has the `admission`."""

    location: Location
    overwrite: bool
    earlier: EarlierSteps | None
    channel: Group | None
    """The ranks, with tags of their own, so that a save in flight meets no other call."""
    ends_program: bool
    admission: Admission | None


class _Intent(msgspec.Struct, array_like=True):
    """What a rank brings to a save, or what any of them does."""

    omits: bool
    patterns_used: list[str]
    ends_program: bool


class _Decision(msgspec.Struct, array_like=True):
    """What rank 0 tells the others. It has names, since each rank has its own way to the folder."""

    channel: str
    name: str
    overwrite: bool
    earlier: Earlier | None


def settle_terms(
    team: Team,
    folder: Folder,
    step: int,
    snapshot: Snapshot,
    *,
    channel: str,
    ends_program: bool,
    admit: Callable[[list[Parts]], Admission],
) -> Terms:
    """Every rank calls it. Only rank 0's `channel` counts, and only its `admit` is called.

    `admit` is given each rank's omitted leaves, and raises to refuse the save.
    """
    used = [text for patterns in snapshot._patterns for text in patterns.used()]
    mine = _Intent(bool(snapshot.partials), used, ends_program)
    intent = team._combine(f"saving step {step}", mine, _of_any_rank, (_Intent, _Intent))
    _refuse_faulty_patterns(snapshot, intent.patterns_used)
    omitted = gather_parts(snapshot, team) if intent.omits else []

    admission = admit(omitted) if team.rank == 0 else None
    decision = admission and _Decision(
        channel, folder.own_name(step), bool(admission.overwrite), admission.earlier
    )
    decided: _Decision = team.exchange("admitted", decision, _Decision | None)[0]
    return Terms(
        location=folder.location / decided.name,
        overwrite=decided.overwrite,
        earlier=decided.earlier and _places_of(decided.earlier, folder),
        channel=with_tags_under(f"run-{decided.channel}-", team.group) if team.group else None,
        ends_program=intent.ends_program,
        admission=admission,
    )


def _of_any_rank(intents: list[_Intent]) -> _Intent:
    return _Intent(
        omits=any(each.omits for each in intents),
        patterns_used=sorted({text for each in intents for text in each.patterns_used}),
        ends_program=any(each.ends_program for each in intents),
    )


def _refuse_faulty_patterns(snapshot: Snapshot, used_on_any_rank: list[str]) -> None:
    problems = [text for each in snapshot._patterns for text in each.problems(used_on_any_rank)]
    if problems:
        raise relume.ContractError("; ".join(problems))


def _places_of(names: Earlier, folder: Folder) -> EarlierSteps:
    previous, source = (folder.location / name if name else None for name in names)
    return previous, source
