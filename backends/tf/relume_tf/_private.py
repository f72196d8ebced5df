"""Every use of something that TensorFlow or Keras does not make public. It imports neither."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

# Where a layer files what its own attributes hold, and what `compile` and `fit` attach to it.
_BOOKKEEPING = frozenset(
    """
    _layers _metrics _seed_generators _trainable_variables _non_trainable_variables _variables
    _functional _operations _operations_by_depth _nodes _nodes_by_depth _inbound_nodes
    _outbound_nodes _compiled_trainable_state _loss_tracker _compile_loss _compile_metrics
    _jax_state _modules _parameters _torch_params _trainable_weights _non_trainable_weights
    _input_layers _output_layers _input_coordinates _output_coordinates _inbound_nodes_value
    _outbound_nodes_value _layer_call_argspecs _train_counter _test_counter _predict_counter
    _steps_per_execution _checkpoint _save_counter _attached_dependencies _root
    _tf_extension_type_fields keras_api
    """.split()  # noqa: SIM905
)
_SEED_GENERATOR = "global_seed_generator"


def is_bookkeeping(name: str) -> bool:
    return name in _BOOKKEEPING or name.startswith(("_self_", "_tf_fn"))


def attributes(owner: object) -> Iterator[tuple[str, Any]]:
    """Give what an object holds, by name. On Keras's torch backend, torch keeps the sublayers."""
    held = vars(owner)
    for name, value in (*held.items(), *held.get("_modules", {}).items()):
        if not is_bookkeeping(name):
            yield name, value


def own_variables(layer: Any) -> tuple[list[Any], list[Any]]:
    """Give the variables that a layer made to be trained, frozen or not, and then its others."""
    held = vars(layer)
    if "_trainable_weights" in held:
        return held["_trainable_weights"], held["_non_trainable_weights"]
    return held["_trainable_variables"], held["_non_trainable_variables"]


def set_own_trainable(layer: Any, trains: bool) -> None:
    """Set a layer's flag, where the property would set those of all that it holds too."""
    layer._trainable = trains
    if getattr(layer, "train_function", None) is not None:
        # It was traced with the variables that trained then.
        layer.train_function = None


def recompile_flags(model: Any) -> None:
    """Have tf_keras's `fit` use the layers' present flags, and not those of `compile`."""
    if hasattr(model, "_compiled_trainable_state"):
        # An assignment would have the model track each layer in it.
        vars(model)["_compiled_trainable_state"] = model._get_trainable_state()


def own_parts(layer: Any) -> list[Any]:
    """Give the layers and seed generators that a layer tracks, with or without an attribute."""
    if hasattr(layer, "_seed_generators"):
        return [*layer._layers, *layer._seed_generators]
    return list(layer._flatten_layers(include_self=False, recursive=False))


def is_graph(layer: Any) -> bool:
    """Say whether a model's structure is its list of layers: it is Sequential or functional."""
    return any(base.__name__ in ("Sequential", "Functional") for base in type(layer).__mro__)


def stored_value(variable: Any) -> Any:
    """Give the backend's own array of a Keras variable, or None while JAX's `fit` holds it."""
    return variable._value


def positions(optimizer: Any) -> dict[Hashable, int] | None:
    """Give the place in the slot lists for each `key_of` a variable, or None if it is unbuilt."""
    if hasattr(optimizer, "_trainable_variables_indices"):
        if not optimizer.built:
            return None
        # In older releases a loss-scaling optimizer leaves this to the one that it wraps.
        owner = getattr(optimizer, "inner_optimizer", optimizer)
        indices: dict[Hashable, int] = optimizer._trainable_variables_indices
        return indices or owner._trainable_variables_indices
    return getattr(optimizer, "_index_dict", None)


def key_of(optimizer: Any, variable: Any) -> Hashable:
    key: Hashable = optimizer._var_key(variable)
    return key


def name_at(optimizer: Any, position: int) -> str:
    variables = getattr(optimizer, "_trainable_variables", None)
    if not variables:
        return f"number {position}"
    return repr(getattr(variables[position], "path", variables[position].name))


def tracked_variables(optimizer: Any) -> list[Any]:
    """Give an optimizer's variables without those of the optimizers that it wraps."""
    return list(optimizer._variables)


def steps_taken(optimizer: Any) -> int:
    """Count the calls of `apply`. Under accumulation `iterations` counts only the updates."""
    counter = getattr(optimizer, "_iterations", None)
    return 0 if counter is None else int(counter.numpy())


def has_stepped(optimizer: Any) -> bool:
    # A loss-scaling optimizer counts in the one that it wraps.
    return steps_taken(getattr(optimizer, "inner_optimizer", optimizer)) > 0


def with_fixed_rate(optimizer: Any) -> Any:
    """Give a shallow copy whose `get_config` does not have to serialise a schedule."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), _learning_rate=0.0)
    if hasattr(optimizer, "inner_optimizer"):
        vars(twin)["inner_optimizer"] = with_fixed_rate(optimizer.inner_optimizer)
    return twin


def learning_rate(optimizer: Any) -> Any:
    """Give the variable, schedule or function itself, where the property gives its value."""
    return optimizer._learning_rate


def is_decayed(optimizer: Any, variable: Any) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def replica_count(optimizer: Any) -> int:
    strategy = getattr(optimizer, "_distribution_strategy", None)
    return int(strategy.num_replicas_in_sync) if strategy else 1


def building_scope(optimizer: Any) -> AbstractContextManager[object]:
    """Enter the strategy under which an optimizer was made."""
    strategy = getattr(optimizer, "_distribution_strategy", None)
    if strategy is None or sys.modules["tensorflow"].distribute.has_strategy():
        return nullcontext()
    scope: AbstractContextManager[object] = strategy.scope()
    return scope


class FileGroup(NamedTuple):
    """One object in a weights file."""

    path: str
    values: dict[str, Any]
    """By name, each variable that is stored, or None in place of a NumPy array."""


class _Names(dict[str, Any]):
    """Keeps no array, since those of a whole model or optimizer would add up to a copy of it."""

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, None if isinstance(value, np.ndarray | np.generic) else value)


def keras_file_groups(model: Any, library: str, passed_over: list[Any]) -> dict[int, FileGroup]:
    """Ask Keras or tf_keras where in a weights file it would store each object, by its `id`.

    It enters no object that is passed over, and gives the values that it would store for the rest.
    """
    saving_lib = import_module(f"{library}.src.saving.saving_lib")
    groups: dict[int, FileGroup] = {}
    made: list[FileGroup] = []

    class Recorder(saving_lib.H5IOStore):  # type: ignore[misc,name-defined]
        """A store that opens no file."""

        def __init__(self) -> None:
            pass

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: object = None) -> dict[str, Any]:
            made.append(FileGroup(path.strip("/"), _Names()))
            return made[-1].values

    class Visited(set[int]):
        """Keras adds each object here just after it has filled that object's group."""

        def add(self, identity: int) -> None:
            super().add(identity)
            if made:
                groups[identity] = made.pop()

    saving_lib._save_state(model, Recorder(), None, "", Visited(map(id, passed_over)))
    return groups


def stores_own_variables(layer: Any) -> bool:
    """Say whether a layer of tf_keras leaves `save_own_variables` as it is."""
    return bool(type(layer).save_own_variables.__qualname__ == "Layer.save_own_variables")


def operation_numbers(model: Any) -> dict[int, int]:
    """Give the place among all operations of each layer of a Keras 3 graph, by its `id`."""
    graph = vars(model).get("_functional") or model
    return {id(layer): place for place, layer in enumerate(getattr(graph, "_operations", ()))}


def global_seed_generator() -> Any:
    """Give Keras's global generator, or None. Making it would draw from Python's."""
    from keras.src.backend.common import global_state

    return global_state.get_global_attribute(_SEED_GENERATOR)


def set_global_seed_generator(generator: Any) -> None:
    from keras.src.backend.common import global_state

    global_state.set_global_attribute(_SEED_GENERATOR, generator)


def global_generator() -> Any:
    """Give TensorFlow's global generator, or None. Making it would initialise the devices."""
    from tensorflow.python.ops import stateful_random_ops

    return stateful_random_ops.global_generator


def _tensor_iterator(iterator: Any) -> Any:
    """Give the iterator that `as_numpy_iterator` wraps, or any other itself."""
    return getattr(iterator, "_iterator", iterator)


def iterator_tensors(iterator: Any) -> Any:
    return _tensor_iterator(iterator)._serialize_to_tensors()["_STATE"]


def set_iterator_tensors(iterator: Any, state: Any) -> None:
    _tensor_iterator(iterator)._restore_from_tensors({"_STATE": state})


def element_spec(iterator: Any) -> Any:
    return _tensor_iterator(iterator).element_spec


def repeated_shuffle_seeds(iterator: Any) -> list[tuple[int, int]]:
    """Give the seeds of each shuffle that a later `repeat` starts again. (0, 0) is no seed."""
    seeds = []
    waiting = [(_tensor_iterator(iterator)._dataset, False)]
    while waiting:
        dataset, repeated = waiting.pop()
        if repeated and hasattr(dataset, "_seed2"):
            seeds.append((int(dataset._seed), int(dataset._seed2)))
        repeated = repeated or type(dataset).__name__ == "_RepeatDataset"
        if dataset is not None:
            waiting += [(source, repeated) for source in dataset._inputs()]
    return seeds


def object_graph() -> Any:
    """Give an empty message of the kind that describes the objects in a checkpoint."""
    from tensorflow.core.protobuf import trackable_object_graph_pb2

    return trackable_object_graph_pb2.TrackableObjectGraph()


def eager_context() -> Any:
    """Give the object that reaches the key-value store of the coordination service."""
    from tensorflow.python.eager import context

    return context.context()


def collective_server() -> Any:
    """Give the cluster and this task's place in it, if a multi-worker strategy has joined one."""
    context = eager_context()
    return context._collective_ops_server_def if context.coordination_service else None
