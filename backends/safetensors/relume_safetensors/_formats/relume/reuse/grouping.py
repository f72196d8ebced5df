"""Which pieces get files of their own, in the hope that a later step can take them.

A file is taken whole or not at all, so one piece that changes spoils the rest. These are guesses,
and a wrong one costs only a write.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from relume.plugin import Leaf
from relume_safetensors._formats.relume.layout import Key

SMALLEST_FILE = 16 << 10
"""Fewer bytes are written sooner than they are linked."""
_NEGLIGIBLE = 1 / 32
"""Of the bytes that are written anyway."""
_MINOR = 1 / 20
"""Of the bytes that have not changed."""


def may_be_frozen(leaf: Leaf) -> bool:
    """The guess for a leaf that has not been saved before."""
    return not leaf.trainable and leaf.role in ("parameter", "value")


def lasting_groups(
    sizes: Mapping[Key, int], unchanged: set[Key], restless: Collection[Key]
) -> list[set[Key]]:
    """Sort the unchanged pieces into at most two files. `restless` ones have changed before.

    Counters, scales and adapters are small and may change any time, so they are kept from the bulk.
    """
    rewritten = sum(size for key, size in sizes.items() if key not in unchanged)
    lasting = unchanged - _smallest(unchanged, sizes, rewritten * _NEGLIGIBLE)
    minor = _smallest(lasting, sizes, sum(sizes[key] for key in lasting) * _MINOR)
    minor |= lasting.intersection(restless)
    groups = lasting - minor, minor
    return [keys for keys in groups if sum(sizes[key] for key in keys) >= SMALLEST_FILE]


def _smallest(keys: set[Key], sizes: Mapping[Key, int], budget: float) -> set[Key]:
    """Give the smallest pieces that fit a budget together. Those of one size stay together."""
    limit = 0
    for size, count in sorted(Counter(sizes[key] for key in keys).items()):
        if (budget := budget - size * count) < 0:
            break
        limit = size
    return {key for key in keys if sizes[key] <= limit}
