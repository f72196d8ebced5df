"""The clauses of docs/contract.md, in its order. Their numbers and titles are public."""

from typing import NamedTuple

from relume_conformance._clauses import (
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
from relume_conformance._clauses.objects import needs_arrays
from relume_conformance._harness.trial import Check


class Clause(NamedTuple):
    """One promise of the contract, and the check that each subject in that role must pass."""

    number: str
    title: str
    role: str
    check: Check


_IN_ORDER = (
    Clause("1.1", "Roles", "plugin", plugins.offers_roles),
    Clause("1.2", "Declarations", "plugin", plugins.declarations_hold),
    Clause("1.3", "Light import", "plugin", plugins.imports_no_framework),
    Clause("2.1", "Writing", "format", formats.writing),
    Clause("2.2", "Structure", "format", formats.structure),
    Clause("2.3", "Bits", "format", formats.bits),
    Clause("2.4", "Every value restored", "format", formats.fills_target),
    Clause("2.5", "New process, moved folder", "format", formats.travels),
    Clause("2.6", "Version check", "format", formats.version_check),
    Clause("2.7", "Trainable IDs and ties", "format", formats.keeps_contract),
    Clause("2.8", "Lazy view", "format", formats.lazy_view),
    Clause("2.9", "No side effect", "format", formats.no_side_effect),
    Clause("2.10", "Object stores", "format", formats.remote),
    Clause("2.11", "Any layout", "format", shards.any_layout),
    Clause("2.12", "Several writers", "format", shards.several_writers),
    Clause("2.13", "Damage", "format", damage.is_detected),
    Clause("2.14", "No code runs", "format", damage.runs_no_code),
    Clause("2.15", "Existing checkpoints", "format", commits.spares_existing),
    Clause("2.16", "Overwriting", "format", commits.overwrites),
    Clause("2.17", "Failed save", "format", commits.failed_save),
    Clause("2.18", "Killed save", "format", commits.killed_save),
    Clause("2.19", "Any sequence", "format", machine.any_sequence),
    Clause("3.1", "Other objects", "framework", objects.come_back),
    Clause("3.2", "Bits", "framework", needs_arrays(arrays.bits)),
    Clause("3.3", "Every value restored", "framework", needs_arrays(arrays.fills_target)),
    Clause("3.4", "New arrays", "framework", needs_arrays(arrays.creates)),
    Clause("3.5", "Placement", "framework", needs_arrays(arrays.placement)),
    Clause("3.6", "Keep and cast", "framework", needs_arrays(arrays.keeps_and_casts)),
    Clause("3.7", "Abstract targets", "framework", needs_arrays(arrays.abstract_targets)),
    Clause("3.8", "Donation", "framework", needs_arrays(arrays.donation)),
    Clause("3.9", "Global generators", "framework", needs_arrays(arrays.global_generators)),
    Clause("3.10", "Trainable IDs", "framework", needs_arrays(models.trainable_ids)),
    Clause("3.11", "Ties", "framework", needs_arrays(models.ties)),
    Clause("3.12", "Exact continuation", "framework", needs_arrays(training.continues)),
    Clause("3.13", "New process, moved folder", "framework", needs_arrays(training.travels)),
    Clause("3.14", "Optimizers bind by ID", "framework", needs_arrays(training.binds_by_id)),
    Clause("3.15", "Build", "framework", needs_arrays(training.builds)),
    Clause("3.16", "No side effect", "framework", needs_arrays(training.no_side_effect)),
    Clause("3.17", "Refused restore", "framework", needs_arrays(training.refusal_changes_nothing)),
    Clause("3.18", "Resharding", "framework", needs_arrays(shards.resharding)),
    Clause("4.1", "Finding the job", "group", groups.finds_job),
    Clause("4.2", "Gathering", "group", groups.gathers),
    Clause("4.3", "Private channel", "group", groups.private_channel),
    Clause("4.4", "Per-rank values", "group", groups.per_rank_values),
    Clause("4.5", "Absent rank", "group", groups.absent_rank),
)
CLAUSES = {clause.number: clause for clause in _IN_ORDER}
