"""One check for each clause of docs/contract.md."""

from collections.abc import Callable
from typing import NamedTuple

from relume_conformance._checks import (
    arrays,
    commits,
    damage,
    formats,
    groups,
    machine,
    models,
    objects,
    plugins,
    shards,
    training,
)
from relume_conformance._trial import Trial


class Clause(NamedTuple):
    number: str
    title: str
    role: str
    check: Callable[[Trial], None]


_SECTIONS: dict[str, dict[str, Callable[[Trial], None]]] = {
    "plugin": {
        "Roles": plugins.offers_roles,
        "Declarations": plugins.declarations_hold,
        "Light import": plugins.imports_no_framework,
    },
    "format": {
        "Writing": formats.writing,
        "Structure": formats.structure,
        "Bits": formats.bits,
        "Every value restored": formats.fills_target,
        "New process, moved folder": formats.travels,
        "Version check": formats.version_check,
        "Trainable IDs and ties": formats.keeps_contract,
        "Lazy view": formats.lazy_view,
        "No side effect": formats.no_side_effect,
        "Object stores": formats.remote,
        "Any layout": shards.any_layout,
        "Several writers": shards.several_writers,
        "Damage": damage.is_detected,
        "No code runs": damage.runs_no_code,
        "Existing checkpoints": commits.spares_existing,
        "Overwriting": commits.overwrites,
        "Failed save": commits.failed_save,
        "Killed save": commits.killed_save,
        "Any sequence": machine.any_sequence,
    },
    "framework": {"Other objects": objects.come_back}
    | objects.unless_it_has_no_arrays(
        {
            "Bits": arrays.bits,
            "Every value restored": arrays.fills_target,
            "New arrays": arrays.creates,
            "Placement": arrays.placement,
            "Keep and cast": arrays.keeps_and_casts,
            "Abstract targets": arrays.abstract_targets,
            "Donation": arrays.donation,
            "Global generators": arrays.global_generators,
            "Trainable IDs": models.trainable_ids,
            "Ties": models.ties,
            "Exact continuation": training.continues,
            "New process, moved folder": training.travels,
            "Optimizers bind by ID": training.binds_by_id,
            "Build": training.builds,
            "No side effect": training.no_side_effect,
            "Refused restore": training.refusal_changes_nothing,
            "Resharding": shards.resharding,
        }
    ),
    "group": {
        "Finding the job": groups.finds_job,
        "Gathering": groups.gathers,
        "Private channel": groups.private_channel,
        "Per-rank values": groups.per_rank_values,
        "Absent rank": groups.absent_rank,
    },
}

CLAUSES = {
    f"{section}.{index}": Clause(f"{section}.{index}", title, role, check)
    for section, (role, checks) in enumerate(_SECTIONS.items(), 1)
    for index, (title, check) in enumerate(checks.items(), 1)
}
