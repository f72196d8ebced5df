"""What every optimizer's branch needs: a check of its class, and slots that find their weights."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from relume._contracts.reconstruction import Stage
from relume._data.errors import ContractError
from relume._data.leaf import Array, Leaf
from relume._data.paths import Keys, spell
from relume._data.record import Fields, dig, materialise, nest
from relume._plugins.roles import Branch, Scope

Slots = Mapping[Keys, Mapping[str, Any]]
"""For each parameter, by its name inside its model: what the optimizer keeps for it."""

_LEAVE_OUT = "leave the optimizer out of the target, or name it in keep="


def require_same_class(scope: Scope, optimizer: object) -> None:
    """Refuse the state of another class, whose slots may have the same names and mean other things.

    Call it in a `content` that gives `Fields`. A class that has moved to another module is still
    the same, and a file that names no class passes.
    """
    saved = scope.saved.kind if isinstance(scope.saved, Fields) else ""
    was, now = saved.rpartition(":")[2].rpartition(".")[2], type(optimizer).__name__
    if was and was != now:
        raise ContractError(
            f"it was saved from the class {was!a}, and the target's is {now!a}; use the same, or "
            f"{_LEAVE_OUT}"
        )


def slots_by_name(
    slots: Slots, create: Callable[[Leaf], Array], assign: Callable[[Slots], object]
) -> Branch:
    """Describe the slots of an optimizer that knows its parameters only by their names.

    Put the result in the optimizer's `Fields`. A restore calls `assign` with all the slots that
    were saved, under the names that their parameters have now, after `sources` and `grow`.
    `create` makes each array that the optimizer does not have yet.
    """
    names: dict[Keys, Keys] = {}
    """For each saved name, the present one."""

    def content(scope: Scope) -> Fields:
        notes = getattr(scope.saved, "notes", None)
        if not notes:
            names.update({name: name for name in slots})
            fields = nest({name: Fields(own) for name, own in slots.items()})
            fields.notes = None if scope.restoring else _notes(scope, slots)
            return fields
        names.update(_present_names(scope, notes, slots))
        return nest(
            (was, _targets(dig(scope.saved, was), slots.get(now, {}), create))
            for was, now in names.items()
        )

    def rebuild(restored: Fields) -> None:
        found = {now: dict(dig(restored, was)) for was, now in names.items()}
        # An array that is kept, and was yet to be made, is None. Its parameter starts afresh.
        assign({name: own for name, own in found.items() if not _has_none(own.values())})

    return Branch(content, rebuild, Stage.OPTIMIZER, role="slot")


def _has_none(values: Iterable[object]) -> bool:
    return any(value is None for value in values)


def _targets(saved: Fields, own: Mapping[str, Any], create: Callable[[Leaf], Array]) -> Fields:
    return Fields(
        {key: own[key] if key in own else materialise(part, create) for key, part in saved.items()}
    )


def _arrays_by_id(scope: Scope) -> dict[Keys, Array]:
    return {keys: array for array in scope.arrays() if (keys := scope.id_of(array.value))}


def _models(names: Collection[Keys], ids: Iterable[Keys]) -> list[Keys]:
    """Give the places that hold the most of these names. A model and its average both do."""
    counts = Counter(keys[:at] for keys in ids for at in range(len(keys)) if keys[at:] in names)
    most = max(counts.values(), default=0)
    return [model for model, count in counts.items() if count == most]


def _notes(scope: Scope, slots: Slots) -> dict[str, Any]:
    """Record where the model stands, and the shape of each parameter that is found in it."""
    arrays = _arrays_by_id(scope)
    models = _models(slots, arrays)

    def shape(name: Keys) -> list[int] | None:
        array = arrays.get((*models[0], *name)) if models else None
        return None if array is None else list(array.shape)

    return {
        "models": [list(model) for model in models],
        "parameters": [[list(name), shape(name)] for name in slots],
    }


def _present_names(scope: Scope, notes: dict[str, Any], slots: Slots) -> dict[Keys, Keys]:
    """Give each saved name's present one. One whose parameter is gone is left as unexpected."""
    shapes = {tuple(name): shape for name, shape in notes["parameters"]}
    answers = []
    for model in map(tuple, notes["models"]):
        if readers := _readers(scope, model, shapes):
            _require_shapes(scope, readers, shapes)
            ids = {name: keys for name, (keys, _) in readers.items()}
            depth = len(_present_model(model, ids, slots))
            answers.append({name: keys[depth:] for name, keys in ids.items()})
    if not answers:
        return {name: name for name in shapes}
    if any(answer != answers[0] for answer in answers):
        places = " or ".join(spell(model) for model in notes["models"])
        raise ContractError(
            f"it may belong to {places}, whose parameters are renamed differently; rename them "
            f"alike, or {_LEAVE_OUT}"
        )
    return {name: name for name, shape in shapes.items() if shape is None} | answers[0]


def _readers(scope: Scope, model: Keys, names: Collection[Keys]) -> dict[Keys, tuple[Keys, Array]]:
    """Give the ID and the array that each saved parameter of a model is restored into."""
    among = nest({(*model, *name): None for name in names})
    readers: dict[Keys, tuple[Keys, Array]] = {}
    for keys, array in _arrays_by_id(scope).items():
        saved = scope.id_of(array.value, among) or ()
        name = saved[len(model) :]
        # Where an average starts from the model's weights, the model is the one that trains.
        is_preferred = name not in readers or keys == saved
        if saved[: len(model)] == model and name in names and is_preferred:
            readers[name] = keys, array
    return readers


def _require_shapes(
    scope: Scope, readers: dict[Keys, tuple[Keys, Array]], shapes: dict[Keys, Any]
) -> None:
    """A slot that follows `grow` has its new shape by now. One of a kept weight has not."""
    for name, (keys, array) in readers.items():
        was = tuple(shapes[name] or ())
        own = [part.shape for part in dig(scope.saved, name).values() if isinstance(part, Leaf)]
        if was and was != array.shape and was in own:
            raise ContractError(
                f"its slots for {spell(keys)} have the shape {was}, and that parameter now has "
                f"{array.shape}; {_LEAVE_OUT}"
            )


def _present_model(saved: Keys, ids: dict[Keys, Keys], slots: Slots) -> Keys:
    """Find where the model stands in the target, from the optimizer's own names if it has any."""
    places = _models(slots, ids.values()) or {saved, *_models(ids, ids.values())}
    fitting = [at for at in places if all(keys[: len(at)] == at for keys in ids.values())]
    if len(fitting) != 1:
        raise ContractError(
            f"its model was at {spell(saved)!a}, and nothing shows where it is now; initialise "
            f"the optimizer before the restore, or {_LEAVE_OUT}"
        )
    return fitting[0]
