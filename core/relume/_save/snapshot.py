"""What a save knows of one rank's state."""

from dataclasses import dataclass, field

from relume._data.leaf import Leaf
from relume._data.patterns import Patterns
from relume._data.record import Ranked, Record


@dataclass(eq=False)
class Snapshot:
    """One rank's state at one moment. `save` takes it in place of a state.

    Plain values are copied. Arrays are not: to save later, give each leaf in `record.stored` an
    `array` that holds a copy, with the same `boxes` and `distributed`.
    """

    record: Record
    """The state's structure and plain values, with a `Leaf` for each live array."""
    partials: dict[str, list[int]] = field(default_factory=dict)
    """For each omitted leaf, the fingerprint of each of this rank's boxes."""
    _indivisible: set[int] = field(default_factory=set)
    """The IDs of the containers that an object loads as a whole, so that ranks cannot share one."""
    _outside_models: set[Leaf] = field(default_factory=set)
    """The leaves of which `trainable=` says nothing, such as an optimizer's."""
    _patterns: list[Patterns] = field(default_factory=list)
    """The options' patterns. One is a typo only if it has matched on no rank."""
    _per_rank: list[Ranked] = field(default_factory=list)
    """The values that are per rank by nature. Each stands as that of rank 0 in a job of one."""
