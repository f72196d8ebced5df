"""Shows a saved optimizer as its `state_dict`, for `Optimizer.load_state_dict` to take."""

from collections.abc import Iterator
from typing import Any

from relume.plugin import Keys, dig

_REQUIRED = {"class", "param_groups", "group_of", "state"}
_OPTIONAL = {"position_of", "extra"}


def with_torch_optimizers(tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(map(with_torch_optimizers, tree))
    if not isinstance(tree, dict):
        return tree
    if tree.keys() - _OPTIONAL == _REQUIRED:
        state_dict = _state_dict(tree)
        if state_dict is not None:
            return state_dict
    return type(tree)((key, with_torch_optimizers(child)) for key, child in tree.items())


def _state_dict(saved: dict[str, Any]) -> dict[Any, Any] | None:
    """Give None for a user's own dict that merely has the same keys."""
    groups, extra = saved["param_groups"], saved.get("extra", {})
    if type(groups) is not list or not all(isinstance(part, dict) for part in (extra, *groups)):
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
    for position, (keys, index) in enumerate(members):
        groups[index]["params"].append(position)
        if slots := dig(saved["state"], keys):
            state[position] = slots
    return {**extra, "state": state | extra.get("state", {}), "param_groups": groups}


def flatten(tree: object, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Undo `nest`."""
    if isinstance(tree, dict):
        for key, child in tree.items():
            yield from flatten(child, (*keys, key))
    else:
        yield keys, tree
