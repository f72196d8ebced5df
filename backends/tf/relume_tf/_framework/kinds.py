"""Tells apart the objects of TensorFlow, Keras and tf_keras, importing none that is not in use."""

import sys
from enum import Enum, auto
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple


class Kind(Enum):
    """What an object is to relume, whichever of the three libraries it comes from."""

    VARIABLE = auto()
    OPTIMIZER = auto()
    METRIC = auto()
    LAYER = auto()
    RESOURCE = auto()
    """Something with a state of its own that is not a variable, such as an iterator."""
    HOLDER = auto()
    """Anything else whose attributes may hold variables."""


# The first match wins. Order matters, since a metric may be a layer, and nearly all are trackable.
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


_FRAMEWORKS = ("keras", "tf_keras", "tensorflow", "torch", "jax", "jaxlib", "numpy")


class _Lineage(NamedTuple):
    """What the bases of a class say of it. It is worked out once for each class."""

    kind: Kind | None
    libraries: frozenset[str]
    """The top-level package of each base."""
    keras_classes: frozenset[str]
    """The names of the bases that are from Keras or tf_keras."""
    is_trackable: bool


def kind_of(value: Any) -> Kind | None:
    return _lineage(value.__class__).kind


def is_a(value: Any, name: str) -> bool:
    """Say whether this is an instance of the class of that name, in Keras or in tf_keras."""
    return name in _lineage(value.__class__).keras_classes


def is_from(value: Any, library: str) -> bool:
    """Say whether this object's class, or one of its bases, is from that package."""
    return library in _lineage(value.__class__).libraries


def is_trackable(value: Any) -> bool:
    """Say whether `tf.train` sees an object, or would if Keras ran on TensorFlow."""
    cls: type = type(value)  # TensorFlow's wrapper of a dict gives `dict` as its `__class__`.
    lineage = _lineage(cls)
    is_seen_on_tensorflow = lineage.kind in (Kind.LAYER, Kind.VARIABLE, Kind.OPTIMIZER)
    return lineage.is_trackable or is_seen_on_tensorflow or isinstance(value, tuple)


def is_from_library(value: object) -> bool:
    """Say whether this object's own class is a framework's or Python's, and not the user's."""
    return is_library_class(type(value))


def is_library_class(kind: type) -> bool:
    library = str(kind.__module__).partition(".")[0]
    is_standard = library in sys.stdlib_module_names and library != "__main__"
    return is_standard or library in _FRAMEWORKS


@cache
def _lineage(cls: type) -> _Lineage:
    bases = [(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__]
    libraries = frozenset(library for library, _ in bases)
    kinds = (
        kind
        for kind, library, name in _CLASSES
        if library in libraries and issubclass(cls, attrgetter(name)(sys.modules[library]))
    )
    keras_classes = frozenset(name for library, name in bases if library in ("keras", "tf_keras"))
    is_trackable = ("tensorflow", "Trackable") in bases
    return _Lineage(next(kinds, None), libraries, keras_classes, is_trackable)
