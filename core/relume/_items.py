"""Pickles name these classes by this module, so it stays although they have moved."""

from relume._contracts.reconstruction import Build
from relume._data.items import RNG, PerRank

__all__ = ["RNG", "Build", "PerRank"]
