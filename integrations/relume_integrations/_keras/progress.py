"""The state of Keras's callbacks, which have no protocol for it: what has changed in them."""

import io
from collections import deque
from collections.abc import Iterator
from numbers import Number
from typing import Any

import keras
import numpy as np

from relume.plugin import Branch, Scope, Stage
from relume_integrations._draws import is_generator

_COUNTERS = ("wait", "best", "best_epoch", "best_weights", "stopped_epoch", "cooldown_counter")
"""Those of Keras's own callbacks. They are saved even while they have their first values."""
_SET_BY_FIT = ("_model", "params")
_SIGNED_ONCE = "min_delta"
"""A setting of Keras's own callbacks. They change its sign when they first see their metric."""
_CONTAINERS = (list, tuple, set, deque)
_OWN_STATE = "state_dict"


class Progress:
    """One callback as an item of a state. It owns its attributes' first fingerprints.

    An attribute that has not changed is a setting, and a resumed program may give another.
    """

    def __init__(self, callback: Any) -> None:
        self.callback = callback
        self._first = {name: _fingerprint(part) for name, part in self._attributes().items()}
        self._restored: set[str] = set()

    def changed(self) -> list[str]:
        """Name the attributes that hold state."""
        return [
            name
            for name, value in self._attributes().items()
            if name in self._restored or self._first.get(name) != _fingerprint(value)
        ]

    def describe(self) -> Branch:
        return Branch(self._content, self._rebuild, Stage.STATE, replaced=True)

    def _attributes(self) -> dict[str, Any]:
        held = vars(self.callback)
        settings = (*_SET_BY_FIT, _SIGNED_ONCE) if "monitor_op" in held else _SET_BY_FIT
        return {name: part for name, part in held.items() if name not in settings}

    def _content(self, scope: Scope) -> dict[str, Any]:
        held = self._attributes()
        if scope.restoring:
            saved = scope.saved if isinstance(scope.saved, dict) else {}
            return {name: held[name] for name in saved if _loads_itself(held.get(name))}
        state = {name: held[name] for name in _COUNTERS if name in held}
        if _has_state(self.callback):
            return state | {_OWN_STATE: self.callback.state_dict()}
        for name in self.changed():
            if _is_variable(held[name]):
                state[name] = keras.ops.convert_to_numpy(held[name])
            elif _is_plain(held[name]) or _loads_itself(held[name]):
                state[name] = held[name]
            else:
                scope.warn(
                    f"{type(self.callback).__name__}.{name} has changed, and is not saved; give "
                    "the callback state_dict and load_state_dict"
                )
        return state

    def _rebuild(self, state: dict[str, Any]) -> object:
        held = vars(self.callback)
        for name, value in state.items():
            if name == _OWN_STATE:
                self.callback.load_state_dict(value)
            elif _is_variable(held.get(name)):
                held[name].assign(value)
            else:
                held[name] = value
        self._restored.update(state)
        return self.callback


def may_steer_training(callback: Any) -> bool:
    """Say whether a callback's state matters. Most of Keras's own only report."""
    builtin = keras.callbacks
    steering = (builtin.EarlyStopping, builtin.ReduceLROnPlateau)
    if isinstance(callback, steering) or getattr(callback, "save_best_only", False):
        return True
    return not type(callback).__module__.startswith("keras.")


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _loads_itself(value: object) -> bool:
    return is_generator(value) or _has_state(value)


def _is_variable(value: object) -> bool:
    return hasattr(value, "assign") and hasattr(value, "numpy")


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, _CONTAINERS):
        return all(map(_is_plain, value))
    return isinstance(value, str | bytes | Number | np.ndarray | np.generic | None)


def _fingerprint(value: Any, depth: int = 3) -> object:
    """Give what compares equal for as long as a value has not changed."""
    if isinstance(value, dict) and depth:
        return [(key, _fingerprint(part, depth - 1)) for key, part in value.items()]
    if isinstance(value, _CONTAINERS) and depth:
        return [_fingerprint(part, depth - 1) for part in value]
    if _is_variable(value) or keras.ops.is_tensor(value):
        value = keras.ops.convert_to_numpy(value)
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.tobytes())
    if _is_plain(value):
        return None if value is None else repr(value)
    if _loads_itself(value):
        # It is always saved.
        return object()
    if isinstance(value, keras.Layer):
        return [_fingerprint(weight) for weight in value.weights]
    if callable(value) or isinstance(value, io.IOBase):
        return None
    if isinstance(value, Iterator):
        # Nothing shows how far it has come.
        return object()
    if depth <= 0:
        return id(value)
    return id(value), _fingerprint(getattr(value, "__dict__", None), depth - 1)
