"""Notes how `tf.train` reaches the parts of an object, for the format `tf`."""

from functools import cache
from typing import Any

from relume.plugin import Keys, spell
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_a, is_from, is_trackable
from relume_tf._framework.slots import Members
from relume_tf._framework.structure import Part, given_name, with_owners


def routes_of(parts: list[Part]) -> dict[str, str | None]:
    """Give the note `ROUTES`. It leaves out the parts that hold nothing."""
    holders = {
        part.keys[:depth]
        for part in parts
        if part.kind not in (Kind.LAYER, Kind.HOLDER)
        for depth in range(len(part.keys) + 1)
    }
    owners = {part.keys: part.value for part in parts}
    numbers_in = cache(lambda keys: _private.operation_numbers(owners[keys]))
    routes: dict[str, str | None] = {}
    for part, owner in with_owners(parts):
        if part.keys not in holders:
            continue
        steps = part.keys[len(owner.keys) :]
        if steps[0] == "layers" and _private.is_graph(owner.value):
            if is_from(owner.value, "tf_keras"):
                routes[spell(part.keys)] = f"layer-{steps[1]}"
            else:
                number = numbers_in(owner.keys).get(id(part.value))
                routes[spell(part.keys)] = _route_to_operation(owner.value, number)
        elif steps == ("weights", _tracked_name(owner.value, part)):
            routes[spell(part.keys)] = str(steps[1])
        elif not (is_trackable(part.value) and _is_followed(owner.value, steps)):
            routes[spell(part.keys)] = None
    return routes


def optimizer_routes(optimizer: Any, members: Members) -> dict[str, Any]:
    """Give the note `OPTIMIZER_ROUTES`."""
    places = {id(v): place for place, v in enumerate(_private.tracked_variables(optimizer))}
    attributes = _attributes(optimizer)
    listed = {}
    for name, slot in members.slots.items():
        # A plain list is one that TensorFlow would wrap, if Keras ran on it.
        held = attributes[name.lstrip("_")]
        if type(held) is not list and not is_trackable(held):
            listed[name] = [places.get(id(variable)) for variable in slot]
    inner = [keys[0] if len(keys) == 1 else None for keys in members.inner_paths]
    return {"inner": inner, "listed": listed}


def _attributes(owner: Any) -> dict[str, Any]:
    return {name.lstrip("_"): value for name, value in _private.attributes(owner)}


def _route_to_operation(model: Any, number: int | None) -> str | None:
    """A Keras 3 model tracks its operations, and a Sequential does so through a functional one."""
    if number is None:
        return None
    route = f"_operations/{number}"
    return f"_functional/{route}" if is_a(model, "Sequential") else route


def _tracked_name(owner: Any, part: Part) -> str | None:
    """tf_keras tracks what `add_weight` makes by its name, even if no attribute holds it."""
    is_tracked = part.kind is Kind.VARIABLE and is_from(owner, "tf_keras")
    return given_name(part.value) if is_tracked else None


def _is_followed(owner: Any, steps: Keys) -> bool:
    """Say whether `tf.train` sees each of the containers on the way from an owner to its part."""
    if len(steps) == 1:
        return True
    container: Any = _attributes(owner).get(str(steps[0]).lstrip("_"))
    for key in steps[1:]:
        if not is_trackable(container):
            return False
        try:
            container = container[key]
        except (LookupError, TypeError):
            return False
    return True
