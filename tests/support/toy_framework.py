"""A framework small enough to read at a glance, for testing the core without a real one."""

from dataclasses import dataclass, field

import numpy as np

import relume
from relume.plugin import (
    Array,
    Backend,
    Box,
    Branch,
    Fields,
    FrameworkSpec,
    Stage,
    dig,
    hookimpl,
    nest,
)


class Tensor:
    """A mutable array. With `box` and `shape`, it is this rank's part of a larger one."""

    def __init__(self, values, *, role="value", trainable=None, box=None, shape=None):
        self.values = np.array(values)
        self.role, self.trainable, self.box = role, trainable, box
        self.shape = shape or self.values.shape
        self.bytes_given = 0


def parameter(values, trainable=True):
    return Tensor(values, role="parameter", trainable=trainable)


def buffer(values):
    return Tensor(values, role="buffer", trainable=False)


def shard(whole, index, count, axis=0, **options):
    """Give one of `count` nearly equal parts of an array. Some may be empty."""
    parts = np.array_split(whole, count, axis)
    offset = [0] * whole.ndim
    offset[axis] = sum(part.shape[axis] for part in parts[:index])
    box = Box(tuple(offset), parts[index].shape)
    return Tensor(parts[index], box=box, shape=whole.shape, **options)


class Immutable:
    """An array on a device, which a restore replaces. An abstract one has no values."""

    def __init__(self, values, device="host", *, abstract=False):
        self.values, self.device, self.abstract = np.array(values), device, abstract
        self.freed = False


class Model:
    def __init__(self, **parts):
        vars(self).update(parts)


class Optimizer:
    """Keeps one slot for each parameter, and a rate."""

    def __init__(self, parameters, fill=0.0, rate=0.1, on_load=lambda: None):
        self.slots = {
            p: Tensor(np.full_like(p.values, fill + i), role="slot")
            for i, p in enumerate(parameters)
        }
        self.rate, self.on_load = rate, on_load


class Stateful:
    """An object that the core knows only by its two methods."""

    def __init__(self, state=None, on_load=lambda: None):
        self.state, self.on_load = {} if state is None else state, on_load

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
        self.on_load()


@dataclass
class Staged:
    """An object that loads in a stage of its choice."""

    stage: Stage
    on_load: object = field(default=lambda: None)
    value: object = 0
    per_rank: object = None


class _TensorArray(Array):
    framework = "toy"

    def __init__(self, tensor):
        super().__init__(tensor.shape, tensor.values.dtype, tensor)
        self.role, self.trainable, self.storage = tensor.role, tensor.trainable, id(tensor)
        if tensor.box:
            self.boxes, self.distributed = (tensor.box,), True

    def buffer(self, box):
        return self.value.values[box.slices(self.boxes[0])]

    def get(self, box):
        self.value.bytes_given += box.size * self.dtype.itemsize
        return self.buffer(box)

    def like(self, leaf):
        return _TensorArray(Tensor(np.empty(leaf.shape, leaf.dtype), role=leaf.role))


class _ImmutableArray(Array):
    framework, staging = "toy", "whole"

    def __init__(self, old, shape, dtype):
        super().__init__(shape, dtype, old)
        self.replaces, self.abstract = old, old.abstract
        self._new = Immutable(np.empty(shape, dtype), old.device)

    def get(self, box):
        return self.value.values[box.slices()]

    def buffer(self, box):
        return np.empty(box.shape, self.dtype)

    def put(self, box, buffer):
        self._new.values[box.slices()] = buffer

    def release(self):
        self.value.freed = True

    def finish(self):
        return self._new

    def like(self, leaf):
        return _ImmutableArray(self.value, leaf.shape, leaf.dtype)


def _describe_model(model):
    def rebuild(parts):
        vars(model).update(parts)
        return model

    return Branch(lambda scope: Fields(vars(model)), rebuild)


def _describe_optimizer(optimizer):
    ids = {}

    def content(scope):
        among = scope.saved and scope.saved["slots"]
        ids.update({p: scope.id_of(p, among) for p in optimizer.slots})
        if None in ids.values():
            raise relume.ContractError("it owns a parameter outside the models; add that model")
        slots = nest({ids[p]: slot for p, slot in optimizer.slots.items()})
        return Fields(slots=slots, rate=optimizer.rate)

    def rebuild(state):
        optimizer.slots = {p: dig(state["slots"], keys) for p, keys in ids.items()}
        optimizer.rate = state["rate"]
        optimizer.on_load()
        return optimizer

    return Branch(content, rebuild, Stage.OPTIMIZER)


def _describe_staged(staged):
    def rebuild(state):
        staged.value = state["value"]
        staged.on_load()
        return staged

    return Branch(
        lambda scope: Fields(value=staged.value), rebuild, staged.stage, per_rank=staged.per_rank
    )


class Framework:
    def describe(self, value):
        match value:
            case Tensor():
                return _TensorArray(value)
            case Immutable():
                return _ImmutableArray(value, value.values.shape, value.values.dtype)
            case Model():
                return _describe_model(value)
            case Optimizer():
                return _describe_optimizer(value)
            case Staged():
                return _describe_staged(value)
        return None

    def create(self, leaf):
        return _TensorArray(Tensor(np.empty(leaf.shape, leaf.dtype)))

    def random_state(self):
        return None


@hookimpl
def relume_backend():
    capabilities = frozenset({"trainable", "ties", "sharding", "abstract", "donate"})
    toy = FrameworkSpec(
        name="toy", factory=Framework, modules=(__name__,), capabilities=capabilities
    )
    return Backend(api=1, frameworks=(toy,))
