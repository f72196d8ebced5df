"""Warns where a restore of an optimizer goes ahead with less than all of its state."""

from operator import itemgetter
from typing import Any

from torch.optim import Optimizer

from relume import Leaf
from relume.plugin import dig
from relume_torch._formats.forms import Form, form_of
from relume_torch._formats.torch.optimizers import flatten
from relume_torch._framework.holders import optimizers_in
from relume_torch._framework.live_optimizer import LiveOptimizer, options_of
from relume_torch._framework.owner import Owner
from relume_torch._framework.remainder import warn_of_lacking
from relume_torch._private.optimizers import customises_state


def warn_of_gaps(live: LiveOptimizer, owner: Owner) -> None:
    saved, warn = owner.scope.saved, owner.scope.warn
    if "attributes" not in saved and saved.get("state") and _hides_inner_state(live.holder):
        warn("the file lacks the state of the optimizer inside it, which stays as it is")
    if "class" not in saved:
        return
    # What has a `state_dict` of its own has said there what its state is.
    if "attributes" not in saved and not customises_state(live.holder):
        warn_of_lacking(owner, live.holder)
    if _has_unbound_arrays(saved.get("attributes")) and _is_reordered(owner):
        warn(
            "its parameters are in another order, and some of its attributes hold tensors that "
            "may count on the old one; give them in the saved order"
        )
    if not saved.get("state") and any(map(len, options := _later_options(live, saved))):
        warn(
            f"it was saved before its first step, and keeps {sorted(set().union(*options))!a} in "
            "its groups from later ones; restore into a new optimizer"
        )


def _hides_inner_state(optimizer: Any) -> bool:
    if getattr(type(optimizer), "state_dict", None) is not Optimizer.state_dict:
        return False
    # Its own loading may hand its slots on to the inner one, if they shared them from the start.
    return any(
        getattr(inner, "state", None) is not optimizer.state for inner in optimizers_in(optimizer)
    )


def _is_reordered(owner: Owner) -> bool:
    saved = owner.scope.saved
    places = saved.get("position_of", saved.get("group_of"))
    before = [keys for keys, _ in sorted(flatten(places), key=itemgetter(1))]
    now = [entry.keys for entry in owner.trained if dig(places, entry.keys) is not None]
    # Under a pipeline, the other ranks' parameters are listed too.
    known = set(now)
    return now != [keys for keys in before if keys in known]


def _has_unbound_arrays(saved: object) -> bool:
    if isinstance(saved, Leaf):
        return bool(saved.shape)
    if isinstance(saved, dict):
        is_bound = "group_of" in saved or form_of(saved) not in (None, Form.HELPER)
        return not is_bound and any(map(_has_unbound_arrays, saved.values()))
    return isinstance(saved, list | tuple) and any(map(_has_unbound_arrays, saved))


def _later_options(live: LiveOptimizer, saved: dict[Any, Any]) -> list[set[Any]]:
    """Give the options of each group that a used optimizer has added for itself."""
    if not any(isinstance(slots, dict) and slots for slots in live.slots.values()):
        return []
    known = {name for group in saved["param_groups"] for name in group}
    known |= {"initial_lr", *getattr(live.holder, "defaults", ())}
    return [options_of(group).keys() - known for group in live.groups]
