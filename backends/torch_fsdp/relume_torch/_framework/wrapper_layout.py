"""How the `state_dict` of a wrapper that is no `Optimizer` arranges the optimizers in it.

relume stores those by parameter ID. With this, a `.pt` file shows them as the wrapper loads them.
"""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from relume.plugin import Keys
from relume_torch._formats.forms import Form, form_of, parts_of
from relume_torch._framework.attributes import state_attributes
from relume_torch._framework.holders import all_optimizers, holds_model
from relume_torch._framework.live_optimizer import has_torch_layout, is_zero

_PLAIN = (type(None), bool, int, float, str, dict, list, tuple)


def layout_of_wrapper(wrapper: Any, holder: Any) -> object:
    """Give None if it is just the optimizer's, or has more than optimizers and plain values.

    `holder` is the object whose groups and attributes are at the root of the saved tree.
    """
    if isinstance(wrapper, Optimizer) or not callable(getattr(wrapper, "state_dict", None)):
        return None
    # With a model it may go through DCP, which takes a real step. ZeRO's needs a collective.
    if any(holds_model(part) or is_zero(part) for part in all_optimizers(wrapper)):
        return None
    inner = {place: optimizer.state_dict() for place, optimizer in _optimizers(holder)}
    layout = _with_places(wrapper.state_dict(), inner)
    is_plain = all(type(part) in _PLAIN or form_of(part) for part in parts_of(layout))
    return layout if is_plain and layout != Form.OPTIMIZER.of({"place": ()}) else None


def _optimizers(holder: Any) -> Iterator[tuple[Keys, Optimizer]]:
    """Give each optimizer, and the keys that lead to it among the holder's attributes."""
    if isinstance(holder, Optimizer):
        yield (), holder
        return
    for name, part in state_attributes(holder).items():
        held: dict[Keys, object] = {(name,): part}
        if isinstance(part, dict | list | tuple):
            items = part.items() if isinstance(part, dict) else enumerate(part)
            held = {(name, key): item for key, item in items if type(key) in (int, str)}
        yield from ((place, own) for place, own in held.items() if isinstance(own, Optimizer))


def _with_places(tree: Any, inner: dict[Keys, Any]) -> Any:
    """Put a place for each optimizer's `state_dict`, and take that optimizer out of `inner`."""
    if type(tree) in (list, tuple):
        return type(tree)(_with_places(part, inner) for part in tree)
    if not isinstance(tree, dict):
        return tree
    for place, own in inner.items() if has_torch_layout(tree) else ():
        if _is_same(tree, own):
            del inner[place]
            return Form.OPTIMIZER.of({"place": place})
    return {key: _with_places(part, inner) for key, part in tree.items()}


def _is_same(some: dict[Any, Any], other: Any) -> bool:
    """Two calls of `state_dict` give new containers, with the very same tensors and options."""
    parts, others = parts_of(some), parts_of(other)
    return len(parts) == len(others) and all(
        part is own or isinstance(part, dict | list | tuple) or (type(part) is int and part == own)
        for part, own in zip(parts, others, strict=True)
    )
