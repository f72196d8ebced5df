"""The options of an optimizer, and its learning rate when that is not a variable."""

import sys
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np

from relume import ContractError
from relume.plugin import Scope
from relume_tf import _private
from relume_tf._framework.kinds import Kind, is_from, kind_of

_NOT_OPTIONS = ("name", "learning_rate", "jit_compile")


def options_of(owner: Any) -> dict[str, Any]:
    """Give the plain entries of `get_config` that are also attributes, and so can be set."""
    try:
        is_optimizer = kind_of(owner) is not None
        config = (
            _private.with_fixed_rate(owner).get_config() if is_optimizer else owner.get_config()
        )
    except (NotImplementedError, AttributeError):
        # A schedule of the user's own need not have one.
        config = {}
    names = [name for name in config if name not in _NOT_OPTIONS and hasattr(owner, name)]
    return {name: _plain(getattr(owner, name)) for name in names if _is_plain(getattr(owner, name))}


def set_options(owner: Any, options: dict[str, Any]) -> None:
    # A file may set only what the class itself calls an option.
    for name, present in options_of(owner).items():
        if name in options and options[name] != present:
            setattr(owner, name, options[name])


def warn_if_traced(optimizer: Any, scope: Scope) -> None:
    """Call this for an optimizer whose options or schedule a restore changes."""
    if _private.has_stepped(optimizer):
        scope.warn(
            "its options change, but a step that is already traced keeps the old ones; trace "
            "it again, for fit with model.make_train_function(force=True)"
        )


def options_in(config: dict[str, Any], owner: Any) -> dict[str, Any]:
    """Give those entries of a saved `get_config` that are options of this owner too."""
    return {n: config[n] for n in options_of(owner) if n in config and _is_plain(config[n])}


def twin_of(optimizer: Any) -> Any:
    """Make an unbuilt optimizer like this one with a fixed rate, or give None if that fails."""
    with suppress(TypeError, ValueError, LookupError), _private.building_scope(optimizer):
        return type(optimizer).from_config(_private.with_fixed_rate(optimizer).get_config())
    return None


def unused_twin(optimizer: Any, options: dict[str, Any]) -> Any:
    """Make an unbuilt optimizer like this one, which must have the options given."""
    if options_of(optimizer) == options and (twin := twin_of(optimizer)) is not None:
        return twin
    raise ContractError("it was saved unbuilt, and this one is built in another way; use a new one")


def schedule_of(optimizer: Any) -> dict[str, Any] | None:
    """Describe the learning rate's schedule, or give None if the rate is a variable."""
    rate = _private.learning_rate(optimizer)
    if kind_of(rate) is Kind.VARIABLE:
        return None
    return {"class": type(rate).__name__, "options": options_of(rate)}


def schedule_for(optimizer: Any, saved: dict[str, Any] | None) -> Any:
    """Make the schedule that was saved, or give None if the optimizer's own rate will do."""
    present = schedule_of(optimizer)
    if present == saved:
        return None
    if present and saved and present["class"] == saved["class"]:
        schedule = copy(_private.learning_rate(optimizer))
        set_options(schedule, saved["options"])
        return schedule
    if saved and is_from(optimizer, "keras"):
        schedules = sys.modules["keras"].optimizers.schedules
        cls = vars(schedules).get(saved["class"])
        if isinstance(cls, type) and schedules.LearningRateSchedule in cls.__mro__[1:]:
            with suppress(TypeError, ValueError):
                return cls(**saved["options"])
    was, now = _in_words(saved), _in_words(present)
    raise ContractError(f"its learning rate was {was} and is now {now}; make it as it was saved")


def _in_words(schedule: dict[str, Any] | None) -> str:
    return f"a {schedule['class']!a}" if schedule else "a number"


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.number | np.bool_)


def _plain(value: Any) -> Any:
    """Copy into builtin lists and tuples, since Keras wraps those that it tracks."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain(item) for item in value)
    return value
