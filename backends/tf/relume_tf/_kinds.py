"""Tells apart the objects of TensorFlow, Keras and tf_keras, importing none that is not in use."""

import sys
from enum import Enum, auto
from functools import cache
from operator import attrgetter


class Kind(Enum):
    VARIABLE = auto()
    OPTIMIZER = auto()
    METRIC = auto()
    LAYER = auto()
    RESOURCE = auto()
    """Something with a state of its own that is not a variable, such as an iterator."""
    HOLDER = auto()
    """Anything else whose attributes may hold variables."""


# The first match wins, because nearly all of these are also the last.
_CLASSES = (
    (Kind.VARIABLE, "keras", "Variable"),
    (Kind.VARIABLE, "tensorflow", "Variable"),
    (Kind.OPTIMIZER, "keras", "optimizers.Optimizer"),
    (Kind.OPTIMIZER, "tf_keras", "optimizers.Optimizer"),
    (Kind.OPTIMIZER, "tf_keras", "optimizers.legacy.Optimizer"),
    (Kind.OPTIMIZER, "tf_keras", "mixed_precision.LossScaleOptimizer"),
    (Kind.METRIC, "keras", "Metric"),
    (Kind.METRIC, "tf_keras", "metrics.Metric"),
    (Kind.LAYER, "keras", "Layer"),
    (Kind.LAYER, "tf_keras", "layers.Layer"),
    (Kind.HOLDER, "keras", "random.SeedGenerator"),
    (Kind.RESOURCE, "tensorflow", "random.Generator"),
    (Kind.RESOURCE, "tensorflow", "data.Iterator"),
    (Kind.RESOURCE, "tensorflow", "data.NumpyIterator"),
    (Kind.RESOURCE, "tensorflow", "lookup.experimental.MutableHashTable"),
    (Kind.RESOURCE, "tensorflow", "lookup.experimental.DenseHashTable"),
    (Kind.HOLDER, "tensorflow", "__internal__.tracking.AutoTrackable"),
)


@cache
def kind_of(cls: type) -> Kind | None:
    libraries = _libraries(cls)
    for kind, library, name in _CLASSES:
        if library in libraries and issubclass(cls, attrgetter(name)(sys.modules[library])):
            return kind
    return None


def is_a(value: object, name: str) -> bool:
    """Say whether this is an instance of the class of that name, in Keras or in tf_keras."""
    return name in _library_classes(type(value))


def is_from(value: object, library: str) -> bool:
    return library in _libraries(type(value))


@cache
def _library_classes(cls: type) -> frozenset[str]:
    ours = ("keras.", "tf_keras.")
    return frozenset(base.__name__ for base in cls.__mro__ if base.__module__.startswith(ours))


@cache
def _libraries(cls: type) -> frozenset[str]:
    return frozenset(str(base.__module__).partition(".")[0] for base in cls.__mro__)
