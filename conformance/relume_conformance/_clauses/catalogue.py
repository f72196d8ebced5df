"""The clauses of docs/reference/contract.md, in its order. Their numbers and titles are public.

A new clause takes the next number of its role, and no number is ever changed or used again.
"""

from typing import NamedTuple

from relume_conformance._clauses import (
    arrays,
    boxes,
    commits,
    damage,
    durability,
    extras,
    faults,
    formats,
    groups,
    lifetime,
    machine,
    models,
    objects,
    optimizers,
    plugins,
    scale,
    shards,
    structure,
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
    Clause("1.4", "Layouts", "plugin", plugins.layouts_pass_on),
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
    Clause("2.20", "Large arrays", "format", scale.large_arrays),
    Clause("2.21", "Many names", "format", scale.many_names),
    Clause("2.22", "Threads", "format", scale.threads),
    Clause("2.23", "Repetition", "format", scale.repetition),
    Clause("2.24", "A rival at any step", "format", commits.loses_any_race),
    Clause("2.25", "Loss of power", "format", durability.survives_power_loss),
    Clause("2.26", "Damage anywhere", "format", faults.damage_anywhere),
    Clause("2.27", "Failing storage", "format", faults.failing_storage),
    Clause("2.28", "Recognition", "format", extras.claims_only_its_own),
    Clause("2.29", "Conversion", "format", extras.converts),
    Clause("2.30", "Sources and growth", "format", extras.reshapes),
    Clause("2.31", "Files", "format", extras.holds_files),
    Clause("2.32", "Removal", "format", extras.removes),
    Clause("2.33", "Runs", "format", extras.serves_runs),
    Clause("2.34", "Files with no names", "format", extras.names_after_the_target),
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
    Clause("3.19", "Large arrays", "framework", needs_arrays(boxes.large_arrays)),
    Clause("3.20", "Parts of arrays", "framework", needs_arrays(boxes.in_parts)),
    Clause("3.21", "Views", "framework", needs_arrays(boxes.views)),
    Clause("3.22", "Threads", "framework", needs_arrays(boxes.threads)),
    Clause("3.23", "Many names", "framework", needs_arrays(lifetime.many_names)),
    Clause("3.24", "Repetition", "framework", needs_arrays(lifetime.repetition)),
    Clause("3.25", "Nesting and buffers", "framework", needs_arrays(structure.nesting)),
    Clause("3.26", "Other optimizers", "framework", needs_arrays(optimizers.other_optimizers)),
    Clause("3.27", "Renaming", "framework", needs_arrays(optimizers.renaming)),
    Clause("3.28", "Live objects", "framework", needs_arrays(structure.live_objects)),
    Clause("3.29", "Fine-tuning", "framework", needs_arrays(lifetime.fine_tuning)),
    Clause("3.30", "Freezing as saved", "framework", needs_arrays(lifetime.freezes_as_saved)),
    Clause("3.31", "Sources and growth", "framework", needs_arrays(optimizers.reshaping)),
    Clause("3.32", "Made and wrapped objects", "framework", objects.are_made_and_wrapped),
    Clause("4.1", "Finding the job", "group", groups.finds_job),
    Clause("4.2", "Gathering", "group", groups.gathers),
    Clause("4.3", "Private channel", "group", groups.private_channel),
    Clause("4.4", "Per-rank values", "group", groups.per_rank_values),
    Clause("4.5", "Absent rank", "group", groups.absent_rank),
    Clause("4.6", "Stopping together", "group", groups.stops_together),
)
CLAUSES = {clause.number: clause for clause in _IN_ORDER}
