"""Puts each rank's values back into its skeleton.

Ranks with one skeleton share every part in which their values agree, as one object. That is what
lets a thousand trees be united in little more time than one.
"""

from collections.abc import Iterator, Sequence
from copy import copy

from relume._save.offer import ArrayPart, Offer, Part, PerRankPart, Value, decode_skeleton

_Route = tuple[int, ...]
"""The numbers of the children that lead to a blank."""


def trees_of(offers: Sequence[Offer]) -> list[Part]:
    models: dict[bytes, _Model] = {}
    for offer in offers:
        if offer.skeleton not in models:
            models[offer.skeleton] = _Model(offer)
    return [models[offer.skeleton].with_values(offer.values) for offer in offers]


class _Model:
    """The tree of the first rank that has a skeleton, from which the others' are made."""

    def __init__(self, offer: Offer) -> None:
        self._tree: Part = decode_skeleton(offer.skeleton)
        self._values = offer.values
        blanks = list(_blanks(self._tree, ()))
        self._routes = [route for route, _ in blanks]
        for (_, part), value in zip(blanks, offer.values, strict=True):
            _fill(part, value)

    def with_values(self, values: list[bytes]) -> Part:
        if values == self._values:
            return self._tree
        copies: dict[_Route, Part] = {(): _unshared(self._tree)}
        for route, value, first in zip(self._routes, values, self._values, strict=True):
            if value != first:
                _fill(_own_part(route, copies), value)
        return copies[()]


def _blanks(part: Part, route: _Route) -> Iterator[tuple[_Route, Part]]:
    if isinstance(part, Value):
        yield route, part
    elif isinstance(part, ArrayPart):
        if part.digest is not None:
            yield route, part
    else:
        if isinstance(part, PerRankPart) and not part.ranks:
            yield route, part
        for number, child in enumerate(part.children):
            yield from _blanks(child, (*route, number))


def _fill(part: Part, value: bytes) -> None:
    if isinstance(part, Value):
        part.json = value
    elif isinstance(part, ArrayPart):
        part.digest = value
    else:
        assert isinstance(part, PerRankPart)
        part.ranks = [int(value)]


def _own_part(route: _Route, copies: dict[_Route, Part]) -> Part:
    """Give a part that one rank may change, copying it and those above it if need be."""
    if route not in copies:
        parent = _own_part(route[:-1], copies)
        assert not isinstance(parent, Value | ArrayPart)
        copies[route] = parent.children[route[-1]] = _unshared(parent.children[route[-1]])
    return copies[route]


def _unshared(part: Part) -> Part:
    own = copy(part)
    if not isinstance(own, Value | ArrayPart):
        own.children = list(own.children)
    return own
