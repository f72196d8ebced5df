"""A variable of TensorFlow or Keras in a tree, with a leaf for each replica if they differ."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from relume import ContractError, UnsupportedError
from relume.plugin import Array, Box, Branch, Fields, Leaf, Scope, describe
from relume_tf import _private
from relume_tf._framework.kinds import is_from

Role = Literal["parameter", "slot", "buffer", "value"]

REPLICAS = "replicas"
_ELEMENTS_AT_ONCE = 1 << 22


class VariableArray(Array):
    """A variable, with what its model knows of it. The backend's own `Array` moves the data.

    Where that backend's arrays are immutable, as JAX's are, `finish` assigns the new one.
    """

    model: Any = None
    """The outermost Keras layer that holds the variable."""

    def __init__(self, variable: Any, inner: Array, role: Role, trainable: bool | None) -> None:
        self.shape, self.dtype, self.boxes = inner.shape, inner.dtype, inner.boxes
        self.value, self.role, self.trainable = variable, role, trainable
        self.framework = "keras" if is_from(variable, "keras") else "tf"
        self.distributed, self.staging = inner.distributed, inner.staging
        self.storage = id(variable) if inner.storage is None else inner.storage
        self._inner, self.pin_block = inner, inner.pin_block
        if role != "slot" and self.framework == "keras":
            self.set_trainable = partial(setattr, variable, "trainable")

    def get(self, box: Box) -> NDArray[Any]:
        return self._inner.get(box)

    def start_reading(self) -> Callable[[], object] | None:
        return self._inner.start_reading()

    def start_copy(self, box: Box, out: NDArray[Any]) -> Callable[[], object] | None:
        return self._inner.start_copy(box, out)

    def start_fingerprint(self, box: Box) -> Callable[[], int] | None:
        return self._inner.start_fingerprint(box)

    def buffer(self, box: Box) -> NDArray[Any]:
        return self._inner.buffer(box)

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        self._inner.put(box, buffer)

    def finish(self) -> object:
        restored = self._inner.finish()
        if self._inner.replaces is not None:
            self.value.assign(restored)
            # Letting go of the old value here keeps a JAX model from being held twice.
            self._inner = _backend_array(restored)
        return self.value

    def like(self, leaf: Leaf) -> Array:
        return self._inner.like(leaf)


def describe_variable(variable: Any) -> Array | Branch:
    """Describe a variable that no model holds."""
    trainable = bool(variable.trainable)
    role: Role = "parameter" if trainable else "value"
    if trainable or len(replicas_of(variable)) < 2:
        return cast("Array | Branch", variable_content(variable, role, trainable))
    return Branch(
        lambda scope: variable_content(variable, role, trainable, scope, scope.saved),
        lambda _: variable,
    )


def variable_content(
    variable: Any, role: Role, trainable: bool | None, scope: Scope | None = None, saved: Any = None
) -> Any:
    """Give one array if the replicas are alike, or were when saved, and otherwise one for each."""
    replicas = replicas_of(variable)
    if not replicas:
        return VariableArray(variable, _backend_array(_native(variable)), role, trainable)
    if replicas[0].dtype.name == "string":
        from relume_tf._framework.resources import describe_text

        return describe_text(variable)
    arrays = _tensorflow_arrays()

    def array(copies: Sequence[Any]) -> Array:
        return VariableArray(variable, arrays.Variable(copies, variable), role, trainable)

    saved_replicas = saved.get(REPLICAS) if isinstance(saved, dict) else None
    # A strategy keeps the replicas of parameters and slots alike.
    if role in ("parameter", "slot") or scope is None:
        return array(replicas)
    if len(replicas) == 1 and not saved_replicas:
        return array(replicas)

    apart = [array([replica]) for replica in replicas]
    summed = arrays.is_summed(_native(variable))
    if not scope.restoring:
        alike = not summed and all(_equal(apart[0], other) for other in apart[1:])
        return array(replicas) if alike else Fields({REPLICAS: apart})
    if not saved_replicas:
        return _first_takes_all(apart[0], replicas[1:]) if summed else array(replicas)
    if len(saved_replicas) == len(replicas):
        return Fields({REPLICAS: apart})
    if role != "buffer" or summed:
        raise ContractError(
            f"{variable.name} was saved with a value for each of {len(saved_replicas)} replicas, "
            f"and there are now {len(replicas)}; restore on as many, or leave it out of the target"
        )
    # On another number of replicas, all get the first one's statistics, such as a moving mean.
    # Each None takes what one of the others saved, and drops it.
    dropped = [None] * (len(saved_replicas) - 1)
    return Fields({REPLICAS: [array(replicas), *dropped]})


def replicas_of(variable: Any) -> Sequence[Any]:
    """Give the `tf.Variable` on each local device, or none on another backend of Keras."""
    native = _native(variable)
    return _tensorflow_arrays().replicas_of(native) if is_from(native, "tensorflow") else ()


@cache
def _tensorflow_arrays() -> Any:
    """Import TensorFlow only on meeting one of its variables, since Keras may run without it."""
    return import_module("relume_tf._framework.arrays")


def _native(variable: Any) -> Any:
    """Give what a Keras variable wraps, or a `tf.Variable` itself."""
    if not is_from(variable, "keras"):
        return variable
    if (value := _private.stored_value(variable)) is None:
        raise UnsupportedError(
            f"the variable {variable.path} has no value just now; inside a callback, reach the "
            "model through self.model, which brings its variables up to date"
        )
    return value


def _backend_array(value: Any) -> Array:
    array = describe(value)
    if not isinstance(array, Array):
        raise UnsupportedError(f"no installed backend knows a variable that holds a {type(value)}")
    return array


def _first_takes_all(first: Array, others: Sequence[Any]) -> Branch:
    """Restore one saved total into replicas that add up to it: all but the first get zero."""

    def clear_others(_: object) -> None:
        for replica in others:
            replica.assign(np.zeros(first.shape, first.dtype))

    return Branch(lambda scope: first, clear_others)


def _equal(one: Array, other: Array) -> bool:
    parts = Box.whole(one.shape).split(_ELEMENTS_AT_ONCE)
    return all(one.get(box).tobytes() == other.get(box).tobytes() for box in parts)
