"""Shows a saved optimizer as its `state_dict`, for `Optimizer.load_state_dict` to take."""

from collections.abc import Iterator
from copy import copy
from functools import reduce
from operator import getitem
from typing import Any

from relume.plugin import Keys, Leaf, dig
from relume_torch._formats.forms import SCHEDULER_REST, SCHEDULER_WHOLE, Form, form_of, parts_of
from relume_torch._formats.torch.versions import set_aside, with_aside

_REQUIRED = {"class", "param_groups", "group_of", "state"}
_BESIDE = ("attributes", "parameters", "state_dict", "wrappers")
_OPTIONAL = {"position_of", "extra", "raw_slots", "shares_slots", "layout", *_BESIDE}
_CONTAINERS = ("state", "param_groups")


def with_torch_optimizers(tree: Any, *, by_name: bool = False) -> Any:
    """With `by_name`, parameters are known as DCP's `get_state_dict` knows them, not by number."""
    if type(tree) in (list, tuple):
        return type(tree)(with_torch_optimizers(part, by_name=by_name) for part in tree)
    if not isinstance(tree, dict):
        return tree
    if tree.keys() - _OPTIONAL == _REQUIRED:
        state_dict = _state_dict(tree, by_name)
        if state_dict is not None:
            return _with_remainder(state_dict, tree, by_name)
    if SCHEDULER_REST in tree or tree.keys() == {SCHEDULER_WHOLE}:
        return _as_scheduler(tree)
    # A copy keeps the `_metadata` of a module's state dict.
    converted = copy(tree)
    for key, child in tree.items():
        converted[key] = with_torch_optimizers(child, by_name=by_name)
    return converted


def _as_scheduler(saved: dict[Any, Any]) -> Any:
    own = {key: part for key, part in saved.items() if key != SCHEDULER_REST}
    return _carrying(own.get(SCHEDULER_WHOLE, own), saved.get(SCHEDULER_REST), otherwise=saved)


def _carrying(shown: Any, rest: object, *, otherwise: object) -> Any:
    """The file must hold every tensor, so those that torch has no place for go with a dict."""
    if _tensors_in(rest) <= _tensors_in(shown):
        return shown
    if isinstance(shown, dict):
        return with_aside(shown, [rest, set_aside(shown)])
    for index, part in enumerate(shown) if type(shown) in (list, tuple) else ():
        if (carrier := _carrying(part, rest, otherwise=None)) is not None:
            return type(shown)((*shown[:index], carrier, *shown[index + 1 :]))
    return otherwise


def _state_dict(saved: dict[str, Any], by_name: bool) -> dict[Any, Any] | None:
    """Give None for a user's own dict that merely has the same keys."""
    groups, extra = saved["param_groups"], saved.get("extra", {})
    dicts = extra, saved.get("attributes", {}), saved.get("wrappers", {})
    if type(groups) is not list or not all(isinstance(part, dict) for part in (*dicts, *groups)):
        return None
    members = list(flatten(saved["group_of"]))
    if not all(type(index) is int and 0 <= index < len(groups) for _, index in members):
        return None

    def group_and_position(member: tuple[Keys, int]) -> tuple[int, int]:
        keys, group = member
        return group, dig(saved.get("position_of"), keys) or 0

    members.sort(key=group_and_position)
    groups = [group | {"params": []} for group in groups]
    state = {}
    names = _names([keys for keys, _ in members]) if by_name else range(len(members))
    for name, (keys, index) in zip(names, members, strict=True):
        groups[index]["params"].append(name)
        if slots := dig(saved["state"], keys):
            state[name] = slots
    if by_name:
        # An optimizer that was made from `named_parameters()` asks for these too.
        groups = [group | {"param_names": group["params"]} for group in groups]
    return {**extra, "state": state | extra.get("state", {}), "param_groups": groups}


def _names(ids: list[Keys]) -> list[str]:
    """Name parameters as their model does. Those of several models have its key in front."""
    is_one_model = len({keys[:-1] for keys in ids}) == 1
    return [".".join(map(str, keys[-1:] if is_one_model else keys)) for keys in ids]


def _with_remainder(state_dict: dict[Any, Any], saved: dict[str, Any], by_name: bool) -> Any:
    """Show a wrapper as its own `state_dict` would, as far as that is known."""
    beside = with_torch_optimizers(
        {key: saved[key] for key in _BESIDE if key in saved}, by_name=by_name
    )
    parts = beside.get("attributes", {}).values()
    inner = [part for part in parts if isinstance(part, dict) and part.keys() >= {*_CONTAINERS}]
    within = state_dict
    if len(inner) == 1:
        within = _sharing(inner[0], state_dict, saved)
        if not state_dict["state"]:
            state_dict = within
    layouts = [beside.get("state_dict")]
    layouts += [wrapper.get("state_dict") for wrapper in beside.get("wrappers", {}).values()]
    layout = next((part for part in layouts if isinstance(part, dict)), None)
    shown = state_dict
    if layout is not None:
        shown = _filled(layout, within)
        if _is_placeholder(layout):
            shown |= {key: state_dict[key] for key in _CONTAINERS}
        else:
            beside["own"] = state_dict
    shown = _carrying(shown, beside, otherwise=shown)
    if "layout" not in saved:
        return shown
    arranged = _arranged(saved["layout"], state_dict, beside.get("attributes"))
    return _carrying(arranged, [state_dict, beside], otherwise=shown)


def _arranged(layout: Any, root: dict[Any, Any], attributes: Any) -> Any:
    if form_of(layout) is Form.OPTIMIZER:
        return reduce(getitem, layout["place"], attributes) if layout["place"] else root
    if isinstance(layout, dict):
        return {key: _arranged(part, root, attributes) for key, part in layout.items()}
    if type(layout) in (list, tuple):
        return type(layout)(_arranged(part, root, attributes) for part in layout)
    return layout


def _tensors_in(tree: Any) -> set[int]:
    found = set()
    for part in parts_of(tree):
        if hasattr(part, "data_ptr") or type(part) is Leaf:
            found.add(id(part))
        elif (aside := set_aside(part)) is not None:
            found |= _tensors_in(aside)
    return found


def _sharing(inner: dict[Any, Any], outer: dict[Any, Any], saved: Any) -> dict[Any, Any]:
    """Give an inner optimizer the options and slots that are stored with its wrapper."""
    groups = inner["param_groups"]
    if len(groups) == len(outer["param_groups"]):
        pairs = zip(groups, outer["param_groups"], strict=True)
        groups = [shared if own.keys() == {"params"} else own for own, shared in pairs]
    parts = saved["attributes"].values()
    shares_slots = any(isinstance(part, dict) and "shares_slots" in part for part in parts)
    return inner | {"param_groups": groups, "state": (outer if shares_slots else inner)["state"]}


def _is_placeholder(tree: dict[Any, Any]) -> bool:
    return all(form_of(tree.get(key)) is Form.NOT_STATE for key in _CONTAINERS)


def _filled(layout: Any, optimizer: dict[Any, Any]) -> Any:
    if not isinstance(layout, dict):
        return layout
    filled = {key: _filled(part, optimizer) for key, part in layout.items()}
    return filled | {key: optimizer[key] for key in _CONTAINERS if _is_placeholder(layout)}


def flatten(tree: object, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Undo `nest`."""
    if isinstance(tree, dict):
        for key, child in tree.items():
            yield from flatten(child, (*keys, key))
    else:
        yield keys, tree
