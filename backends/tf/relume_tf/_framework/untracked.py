"""Finds the weights that a checkpoint of `tf.train` has only in an optimizer's list."""

from typing import Any

from relume import Source
from relume.plugin import Keys, Layout, Leaf, dig, materialise
from relume_tf._framework.kinds import Kind, kind_of
from relume_tf._framework.structure import Part, parts_of
from relume_tf._framework.unread import groups_named
from relume_tf._notes import UNTRACKED_WEIGHTS

_CAUSE = "Keras hides from tf.train the layers that are in lists and dicts"
_BY_POSITION = f"{_CAUSE}, so their weights are bound by position"
_OTHER_POSITIONS = (
    f"{_CAUSE}, so the file has their weights only by position among the trainable ones, "
    "and those positions differ here; build and freeze the model as it was saved"
)


class UntrackedLayout:
    """Gives each weight that the file lacks its place in that list as a default source."""

    def layout(self, model: Any, saved: dict[Any, Any]) -> Layout | None:
        # A file has at most one such group.
        found = next(groups_named(UNTRACKED_WEIGHTS, saved), None) if kind_of(model) else None
        if found is None:
            return None
        keys, group = found
        leaves: list[Leaf] = []
        materialise(group, leaves.append)
        needless = [leaf.path for leaf in leaves]
        places = _places(keys[:-1], parts_of(model), saved)
        if not places:
            return Layout(sources={}, needless=needless)
        if set(places.values()) != group.keys():
            # The group itself is no leaf, so a kept weight is not taken for another.
            nowhere = dict.fromkeys(places, Source(needless[0].rpartition("/")[0]))
            return Layout(sources=nowhere, needless=needless, objection=_OTHER_POSITIONS)
        sources = {weight: Source(group[place].path) for weight, place in places.items()}
        return Layout(sources=sources, needless=needless, warning=_BY_POSITION)


def _places(owner: Keys, parts: list[Part], saved: dict[Any, Any]) -> dict[Keys, int]:
    """Give each weight that the file lacks its place among its owner's trainable ones."""
    layers = {part.keys: part.value for part in parts if part.kind is Kind.LAYER}
    if owner not in layers:
        return {}
    variables = [part for part in parts if part.kind is Kind.VARIABLE]
    found = {id(part.value) for part in variables if dig(saved, part.keys) is not None}
    trained = map(id, layers[owner].trainable_variables)
    places = {variable: place for place, variable in enumerate(trained) if variable not in found}
    return {part.keys: places[id(part.value)] for part in variables if id(part.value) in places}
