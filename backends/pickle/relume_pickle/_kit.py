"""What the conformance suite tests `Pickled` with. It has no arrays of its own."""

from fractions import Fraction
from typing import Any

from relume_pickle._pickled import Pickled


class PickleKit:
    """Objects that only pickle can store: an immutable one, and an iterator with a position."""

    def objects(self, seed: int) -> list[Any]:
        return [Pickled(Fraction(seed, 7)), Pickled(iter(range(seed, seed + 3)))]

    def observe(self, pickled: Any) -> object:
        return str(pickled.value) if isinstance(pickled.value, Fraction) else list(pickled.value)
