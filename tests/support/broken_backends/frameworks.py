"""A sound framework on NumPy, and one variant for each way in which frameworks go wrong."""

import os
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

import relume
from broken_backends.catalogue import backend
from relume.plugin import (
    Array,
    Box,
    Branch,
    Fields,
    FrameworkSpec,
    Stage,
    dig,
    nest,
    require_same_class,
)


@dataclass(eq=False)
class Native:
    owner: str
    """Every variant claims this module, and takes only its own objects."""


@dataclass(eq=False)
class Tensor(Native):
    """Immutable. With no data it is abstract, or freed."""

    shape: tuple
    dtype: Any
    data: Any
    device: int = 0
    axis: int | None = None

    @property
    def T(self):
        return Tensor(self.owner, self.shape[::-1], self.dtype, self.data.T, self.device)

    def __array_namespace__(self):
        return np

    def astype(self, dtype):
        return Tensor(self.owner, self.shape, np.dtype(dtype), self.data.astype(dtype), self.device)

    def boxes(self):
        if self.axis is None:
            return [Box.whole(self.shape)]
        steps = np.eye(len(self.shape), dtype=int)[self.axis]
        shape = tuple(1 if step else side for step, side in zip(steps, self.shape, strict=True))
        return [Box(tuple((steps * at).tolist()), shape) for at in range(self.shape[self.axis])]


@dataclass(eq=False)
class Parameter(Native):
    data: Any
    trainable: bool


@dataclass(eq=False)
class Model(Native):
    parameters: dict


@dataclass(eq=False)
class Optimizer(Native):
    moments: dict
    pending: dict
    clock: dict = field(default_factory=lambda: {"microbatches": 0})
    decay: float = 0.9


@dataclass(eq=False)
class Tally(Native):
    count: int


GENERATORS = {}


class TensorArray(Array):
    def __init__(self, tensor):
        super().__init__(tensor.shape, tensor.dtype, tensor)
        self.framework, self.replaces, self.boxes = tensor.owner, tensor, tensor.boxes()
        self.abstract = tensor.data is None
        self.made = np.zeros(self.shape, self.dtype)

    def get(self, box):
        return self.value.data[box.slices()]

    def buffer(self, box):
        return self.made[box.slices()]

    def release(self):
        self.value.data = None

    def finish(self):
        old = self.value
        return Tensor(old.owner, self.shape, self.dtype, self.made, old.device, old.axis)

    def like(self, leaf):
        return type(self)(Tensor(self.framework, leaf.shape, leaf.dtype, None, self.value.device))


class ParameterArray(Array):
    role = "parameter"

    def __init__(self, parameter):
        super().__init__(parameter.data.shape, parameter.data.dtype, parameter)
        self.framework, self.trainable = parameter.owner, parameter.trainable
        self.storage = id(parameter)

    def get(self, box):
        return self.value.data[box.slices()]

    buffer = get

    def set_trainable(self, trains):
        self.value.trainable = trains


class Kit:
    dtypes = ("bool", "int32", "float16", "float32", "float64")
    places = 2

    def __init__(self, owner):
        self.owner = owner

    def array(self, values, place):
        return Tensor(self.owner, values.shape, values.dtype, values.copy(), place)

    def values(self, array):
        return array.data

    def place(self, array):
        return array.device

    def objects(self, seed):
        return [Tally(self.owner, seed)]

    def observe(self, tally):
        return tally.count

    def seed(self, seed):
        GENERATORS.clear()
        GENERATORS[self.owner] = np.random.default_rng(seed)

    def draw(self):
        return GENERATORS[self.owner].random(4)

    def model(self, weights, frozen):
        shared = {
            id(v): Parameter(self.owner, v.copy(), k not in frozen) for k, v in weights.items()
        }
        return Model(self.owner, {name: shared[id(values)] for name, values in weights.items()})

    def weights(self, model):
        return {name: parameter.data for name, parameter in model.parameters.items()}

    def optimizer(self, model):
        training = [parameter for parameter in model.parameters.values() if parameter.trainable]
        moments = {parameter: np.zeros_like(parameter.data) for parameter in training}
        pending = {parameter: np.zeros_like(parameter.data) for parameter in training}
        return Optimizer(self.owner, moments, pending)

    def step(self, model, optimizer, batch):
        for _, parameter in sorted(model.parameters.items()):
            before, batch = batch, np.tanh(batch @ parameter.data) * self.draw()
            if parameter.trainable:
                optimizer.pending[parameter] += before.T @ batch
        optimizer.clock["microbatches"] += 1
        if optimizer.clock["microbatches"] % 2 == 0:
            for parameter, moment in optimizer.moments.items():
                moment[...] = optimizer.decay * moment + optimizer.pending[parameter]
                parameter.data -= 0.01 * moment
                optimizer.pending[parameter][...] = 0
        return model, optimizer

    def structures(self, seed):
        return [self.model({name: np.full(2, seed) for name in ("scale", "_mean")}, ["_mean"])]

    def shard(self, values, axis):
        return Tensor(self.owner, values.shape, values.dtype, values, 0, axis)

    def shards(self, array):
        return [(box.offset, array.data[box.slices()]) for box in array.boxes()]

    def abstract(self, array):
        return Tensor(self.owner, array.shape, array.dtype, None, array.device)

    def freed(self, array):
        return array.data is None


@backend()
class ToyFramework:
    capabilities = frozenset({"trainable", "ties", "sharding", "abstract", "donate", "random"})
    tensor, parameter, kit = TensorArray, ParameterArray, Kit

    @classmethod
    def roles(cls):
        spec = FrameworkSpec(
            name=cls.__name__,
            factory=cls,
            capabilities=cls.capabilities,
            modules=("broken_backends",),
            kit=partial(cls.kit, cls.__name__),
        )
        return {"frameworks": (spec,)}

    def describe(self, value):
        if getattr(value, "owner", None) != type(self).__name__:
            return None
        return getattr(self, type(value).__name__.lower())(value)

    def create(self, leaf):
        return self.tensor(Tensor(type(self).__name__, leaf.shape, leaf.dtype, None))

    def random_state(self):
        # Every variant is asked in every run, so those that are not in use stay out of it.
        return GENERATORS.get(type(self).__name__)

    def tally(self, tally):
        return Branch(lambda scope: tally.count, partial(Tally, tally.owner))

    def model(self, model):
        return Branch(lambda scope: Fields(model.parameters), lambda _: model)

    def optimizer(self, optimizer):
        def content(scope):
            self.require_class(scope, optimizer)
            slots = {name: self.slots(optimizer, name, scope) for name in ("moments", "pending")}
            return Fields(slots, clock=optimizer.clock, options=self.options(optimizer))

        def rebuild(restored):
            vars(optimizer).update(restored["options"])
            return optimizer

        return Branch(content, rebuild, Stage.OPTIMIZER)

    def require_class(self, scope, optimizer):
        require_same_class(scope, optimizer)

    def options(self, optimizer):
        return {"decay": optimizer.decay}

    def slots(self, optimizer, name, scope):
        saved = dig(scope.saved, (name,))
        return nest((scope.id_of(p, saved), slot) for p, slot in getattr(optimizer, name).items())


@backend("3.1", "the restored objects")
class ForgetsAnObject(ToyFramework):
    def tally(self, tally):
        return Branch(lambda scope: tally.count, lambda _: tally)


@backend()
class RecordsItsSeeds(ToyFramework):
    """Sound. It lists the cases of clause 3.1 in the file that SEEDS_FILE names."""

    class kit(Kit):
        def objects(self, seed):
            with open(os.environ["SEEDS_FILE"], "a") as file:
                print(seed, file=file)
            return super().objects(seed)


@backend("3.2", "the saved arrays")
class FlushesSubnormals(ToyFramework):
    class tensor(TensorArray):
        def get(self, box):
            values = super().get(box)
            return np.where(abs(values) < 1e-38, 0, values) if self.dtype == "f4" else values


@backend("3.2", "its kit makes no arrays")
class HidesItsArrays(ToyFramework):
    capabilities = frozenset()

    class kit:
        def __init__(self, owner):
            self.objects = lambda seed: [Kit(owner).array(np.array(seed), 0)]

    def create(self, leaf):
        raise relume.UnsupportedError("there are no arrays here")


@backend("3.3", "the restored arrays")
class ReusesItsBuffers(ToyFramework):
    class tensor(TensorArray):
        def __init__(self, tensor):
            super().__init__(tensor)
            self.made = self.pooled(self.shape, self.dtype)

        pooled = staticmethod(cache(np.zeros))


@backend("3.4", "came back as NumPy's")
class CreatesNumpyArrays(ToyFramework):
    def create(self, leaf):
        array = super().create(leaf)
        array.finish = lambda: array.made
        return array


@backend("3.5", "was 1 and is now 0")
class AssumesOneDevice(ToyFramework):
    class tensor(TensorArray):
        def finish(self):
            return Tensor(self.framework, self.shape, self.dtype, self.made, 0, self.value.axis)


@backend("3.6", "must raise ContractError")
class CastsSilently(ToyFramework):
    class tensor(TensorArray):
        def __init__(self, tensor):
            super().__init__(tensor)
            self.dtype = np.dtype("f4") if self.dtype == "f2" else self.dtype


@backend("3.7", "the restored arrays")
class LeavesAbstractTargetsEmpty(ToyFramework):
    class tensor(TensorArray):
        def finish(self):
            return self.value if self.abstract else super().finish()


@backend("3.8", "lives on")
class FreesNothing(ToyFramework):
    class tensor(TensorArray):
        def release(self):
            pass


@backend("3.9", "the draws after a restore")
class ForgetsItsGenerator(ToyFramework):
    def random_state(self):
        return None


@backend("3.9", "random is not declared")
class HidesItsGenerator(ToyFramework):
    capabilities = ToyFramework.capabilities - {"random"}

    def random_state(self):
        return {}


@backend("3.10", "what the checkpoint says trains")
class TrainsEverything(ToyFramework):
    class parameter(ParameterArray):
        def __init__(self, parameter):
            super().__init__(parameter)
            self.trainable = True


@backend("3.10", "expected the type NoneType")
class HidesThatItKnowsWhatTrains(ToyFramework):
    capabilities = ToyFramework.capabilities - {"trainable"}


@backend("3.11", "a shared parameter was stored as each of")
class MissesTies(ToyFramework):
    class parameter(ParameterArray):
        def __init__(self, parameter):
            super().__init__(parameter)
            self.storage = object()


@backend("3.12", "two windows after a restore")
class DropsPendingGradients(ToyFramework):
    def slots(self, optimizer, name, scope):
        return None if name == "pending" else super().slots(optimizer, name, scope)


@backend("3.12", "the kit's weights do not train")
class HasAKitThatDoesNothing(ToyFramework):
    class kit(Kit):
        def step(self, model, optimizer, batch):
            return model, optimizer


@backend("3.13", "missing from the checkpoint")
class NamesDependOnTheProcess(ToyFramework):
    def model(self, model):
        return Branch(
            lambda scope: Fields({os.getpid(): Fields(model.parameters)}), lambda _: model
        )


@backend("3.14", "declared in the order")
class BindsByPosition(ToyFramework):
    def slots(self, optimizer, name, scope):
        return list(getattr(optimizer, name).values())


@backend("3.15", "the weights that a Build sees")
class LoadsModelsLate(BindsByPosition):
    def model(self, model):
        return Branch(lambda scope: Fields(model.parameters), lambda _: model, Stage.STATE)


@backend("3.16", "two windows after a save")
class StepsToSave(ToyFramework):
    def slots(self, optimizer, name, scope):
        if name == "moments" and not scope.restoring:
            optimizer.clock["microbatches"] += 1
        return super().slots(optimizer, name, scope)


@backend("3.17", "two windows after a refused restore")
class ClearsGradientsEarly(ToyFramework):
    def slots(self, optimizer, name, scope):
        if scope.restoring:
            for gradient in optimizer.pending.values():
                gradient[...] = 0
        return super().slots(optimizer, name, scope)


@backend("3.18", "the shard Box")
class FillsShardsInReverse(ToyFramework):
    class tensor(TensorArray):
        def buffer(self, box):
            return super().buffer(self.boxes[::-1][self.boxes.index(box)])
