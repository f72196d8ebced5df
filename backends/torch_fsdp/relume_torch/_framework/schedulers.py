"""Schedulers of an optimizer's rate. The rate itself is the optimizer's state.

The saved tree is the scheduler's `state_dict`. What that leaves out is under one more key, as
`attributes` and `wrappers`, which are those of `remainder`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from relume import ContractError
from relume.plugin import Branch, Fields, Scope, Stage, describe
from relume_torch._formats.forms import SCHEDULER_REST, SCHEDULER_WHOLE, parts_of
from relume_torch._framework.attributes import attributes_of, is_code, state_attributes
from relume_torch._framework.classes import package_of
from relume_torch._framework.companions import Companions
from relume_torch._framework.holders import is_scheduler, schedulers_in
from relume_torch._framework.kept_rates import warn_of_kept_rates
from relume_torch._framework.owner import Owner
from relume_torch._framework.packing import Packer
from relume_torch._framework.remainder import list_wrappers, load_wrappers, offer_wrappers
from relume_torch._framework.unpacking import Pending, Unpacker, refuse_unmade, settle
from relume_torch._private.optimizers import inner_schedulers

_KIND = "torch.optim.lr_scheduler:"


def describe_scheduler(scheduler: Any, around: frozenset[int] = frozenset()) -> Branch:
    live = _LiveScheduler(scheduler, around)
    functions = None if around else partial(_attributes_inside, scheduler)
    return Branch(live.content, live.rebuild, Stage.STATE, replaced=True, functions=functions)


class _LiveScheduler:
    """One scheduler, for one save or restore. `content` notes what `rebuild` needs."""

    def __init__(self, scheduler: Any, around: frozenset[int]) -> None:
        self._outermost, self._around = scheduler, around
        self._withheld: dict[str, object] = {}
        """The entries of the target's `state_dict` that it gets back as they are."""

    def content(self, scope: Scope) -> object:
        layers = _unwrap(self._outermost)
        saved_kind = getattr(scope.saved, "kind", "")
        if saved_kind == _KIND + _full_name(self._outermost):
            # It is from before wrappers were seen through.
            layers = layers[:1]
        around = self._around | set(map(id, layers))
        self._owner = Owner(layers, scope, _describe_inner, around)
        scheduler = layers[-1]
        own = scheduler.state_dict() if hasattr(scheduler, "load_state_dict") else {}
        if scope.restoring and not isinstance(own, dict) and not isinstance(scope.saved, dict):
            return own
        state = Fields(own) if isinstance(own, dict) else Fields({SCHEDULER_WHOLE: own})
        # torch's own loading of what `relume.load` gave makes an attribute of it.
        state.pop(SCHEDULER_REST, None)
        for key in list(state):
            if self._is_withheld(key, state[key]):
                self._withheld[key] = state.pop(key)
        state.kind = _KIND + _full_name(scheduler)
        if scope.restoring:
            _check_scheduler(scope, state, scheduler)
        if rest := self._offer_rest(scope.saved) if scope.restoring else self._list_rest(state):
            state[SCHEDULER_REST] = rest
        return state

    def rebuild(self, state: Any) -> object:
        scheduler, rest = self._owner.layers[-1], None
        if isinstance(state, dict):
            rest = state.pop(SCHEDULER_REST, None)
            state = state.get(SCHEDULER_WHOLE, {**state, **self._withheld})
        if hasattr(scheduler, "load_state_dict"):
            loaded = scheduler.load_state_dict(state)
            if isinstance(loaded, type(scheduler)) and loaded is not scheduler:
                # An immutable one gives a new object, and wrappers may hold the old one.
                for name, part in attributes_of(loaded).items():
                    object.__setattr__(scheduler, name, part)
        settle(rest)
        if not self._around:
            warn_of_kept_rates(scheduler, self._owner.scope)
        return self._outermost

    def _is_withheld(self, key: str, value: object) -> bool:
        """A function is code and not state, as with LambdaLR. A helper goes with the attributes."""
        if is_code(value):
            return True
        scheduler, scope = self._owner.layers[-1], self._owner.scope
        if key not in attributes_of(scheduler) or not any(map(_is_object, parts_of(value))):
            return False
        return not (isinstance(scope.saved, dict) and key in scope.saved)

    def _list_rest(self, state: Fields) -> Fields:
        owner, rest = self._owner, Fields()
        scheduler, packer = owner.layers[-1], Packer(owner)
        own = state_attributes(scheduler)
        covered = {
            name
            for name in own.keys() & state.keys()
            if state[name] is own[name] or not _hides_schedulers(scheduler, own[name])
        }
        if attributes := packer.attributes(scheduler, without={*covered, SCHEDULER_REST}):
            rest["attributes"] = attributes
        packer.report()
        if wrappers := list_wrappers(owner, with_state_dict=False):
            rest["wrappers"] = wrappers
        return rest

    def _offer_rest(self, saved: dict[Any, Any]) -> Branch | None:
        owner, rest, parts = self._owner, saved.get(SCHEDULER_REST, {}), Fields()
        unpacker = Unpacker(owner, Companions())
        # A bare `state_dict` may well be the wrapper's own.
        if (getattr(saved, "kind", "") and len(owner.layers) > 1) or "wrappers" in rest:
            parts["wrappers"] = offer_wrappers(owner, unpacker, rest.get("wrappers", {}))
        if "attributes" in rest:
            parts["attributes"] = unpacker.attributes(rest["attributes"], owner.layers[-1])

        def load(restored: Fields) -> None:
            load_wrappers(owner, restored.get("wrappers", Fields()))
            settle(restored.get("attributes"))

        branch = Branch(lambda scope: parts, lambda got: Pending(lambda: load(got)), Stage.STATE)
        return branch if rest else None


def _attributes_inside(scheduler: Any) -> dict[str, object]:
    """Give its attributes and those of the schedulers in it, alike with and without wrappers."""
    schedulers = [_unwrap(scheduler)[-1]]
    for holder in schedulers:
        schedulers += [
            new for new in schedulers_in(holder) if all(new is not s for s in schedulers)
        ]
    return {
        f"{number}.{name}" if number else name: value
        for number, each in enumerate(schedulers)
        for name, value in attributes_of(each).items()
    }


def _describe_inner(value: object, around: frozenset[int]) -> Branch | None:
    return describe_scheduler(value, around) if is_scheduler(value) else None


def _unwrap(scheduler: Any) -> list[Any]:
    """Give the wrappers whose `state_dict` is that of the one scheduler inside, and then it."""
    layers = [scheduler]
    while len(inner := schedulers_in(layers[-1])) == 1 and not any(inner[0] is x for x in layers):
        outer = layers[-1]
        if isinstance(outer, LRScheduler) and type(outer).state_dict is LRScheduler.state_dict:
            break
        if _keys_of(outer) is None or _keys_of(outer) != _keys_of(inner[0]):
            break
        layers.append(inner[0])
    return layers


def _keys_of(scheduler: Any) -> set[Any] | None:
    state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else None
    return set(state) if isinstance(state, dict) else None


def _is_object(value: object) -> bool:
    """Say whether a value is code or an object that relume has no other way to store."""
    is_instance = hasattr(value, "__dict__") and not isinstance(value, dict | list | tuple)
    return is_code(value) or (is_instance and describe(value) is None)


def _hides_schedulers(holder: object, value: object) -> bool:
    """Say whether a value has a scheduler of which its holder's `state_dict` may lack a part."""
    inner = [part for part in parts_of(value) if is_scheduler(part)]
    return bool(inner) and any(package_of(type(one)) != "torch" for one in (holder, *inner))


def _full_name(scheduler: object) -> str:
    inner = ", ".join(map(_full_name, inner_schedulers(scheduler)))
    return f"{type(scheduler).__name__}({inner})" if inner else type(scheduler).__name__


def _check_scheduler(scope: Scope, own: Fields, scheduler: object) -> None:
    saved, name = scope.saved, _full_name(scheduler)
    if not isinstance(saved, dict):
        raise ContractError(f"the target is a {name}, and no scheduler was saved there")
    if kind := getattr(saved, "kind", ""):
        if kind != own.kind:
            raise ContractError(
                f"it was saved from a {kind.removeprefix(_KIND)!a}, and the target is a {name!a}; "
                "build the same scheduler"
            )
    else:
        refuse_unmade({key: saved[key] for key in own if key in saved}, own, scope.trust)
        # A bare state_dict names no class, so the names of its public settings have to tell.
        settings = {str(key) for key in saved if not str(key).startswith("_")} - {"verbose"}
        expected = {str(key) for key in own if not str(key).startswith("_")}
        is_alike = settings <= expected or expected <= settings
        if isinstance(scheduler, LRScheduler) and not is_alike:
            raise ContractError(
                f"it was saved with the settings {sorted(settings)!a}, and a {name} has "
                f"{sorted(expected)}; build the same scheduler"
            )
    before, now = saved.get("base_lrs"), own.get("base_lrs")
    if isinstance(before, list) and isinstance(now, list) and len(before) != len(now):
        raise ContractError(
            f"it was saved for {len(before)} parameter groups, and the target has {len(now)}; "
            "build the same groups"
        )
