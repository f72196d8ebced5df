"""Variants of the toy framework whose faults need size, threads, repetition or structure."""

import threading
from copy import deepcopy
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from broken_backends.catalogue import backend
from broken_backends.frameworks import (
    Kit,
    Optimizer,
    Parameter,
    ParameterArray,
    TensorArray,
    ToyFramework,
)
from relume.plugin import Box, Branch, Fields, Stage, nest


@backend("3.2", "of a dtype that the kit omits")
class HidesADtypeThatItBreaks(ToyFramework):
    class kit(Kit):
        dtypes = ("float16", "float32", "int32")

    class tensor(TensorArray):
        def get(self, box):
            values = super().get(box)
            return values.astype("i4").astype("i8") if self.dtype == "i8" else values


@backend("3.19", "the saved arrays[1]")
class ReversesFourAxes(ToyFramework):
    class tensor(TensorArray):
        def get(self, box):
            return super().get(box).T if box.shape == (3, 3, 3, 3) else super().get(box)


@backend("3.19", "the cast array")
class TakesEveryBoxForTheWhole(ToyFramework):
    class tensor(TensorArray):
        staging = "whole"

        def buffer(self, box):
            return np.empty(box.shape, self.dtype)

        def put(self, box, buffer):
            self.made[Box.whole(box.shape).slices()] = buffer


@backend("3.20", "what get gives for Box(offset=(1, 1)")
class GetsFromTheCorner(ToyFramework):
    class tensor(TensorArray):
        def get(self, box):
            return super().get(Box.whole(box.shape))


@backend("3.20", "what get gives")
class GetsIntoScratch(ToyFramework):
    class tensor(TensorArray):
        def get(self, box):
            scratch = self.made[Box.whole(box.shape).slices()]
            scratch[...] = super().get(box)
            return scratch


@backend("3.20", "an array filled in")
class StagesInOneBuffer(ToyFramework):
    class tensor(TensorArray):
        staging = "chunks"

        def buffer(self, box):
            self.scratch = getattr(self, "scratch", np.empty(self.made.size, self.dtype))
            return self.scratch[: box.size].reshape(box.shape)

        def put(self, box, buffer):
            self.made[box.slices()] = buffer


@backend("3.20", "what start_copy gives")
class CopiesNothing(ToyFramework):
    class tensor(TensorArray):
        def start_copy(self, box, out):
            return lambda: None


@backend("3.20", "its fingerprint is not that of its values")
class FingerprintsItsOwnWay(ToyFramework):
    class tensor(TensorArray):
        def start_fingerprint(self, box):
            return lambda: int(self.get(box).view("u4").sum())


@backend("3.21", "the saved x and x.T")
class TiesViews(ToyFramework):
    class tensor(TensorArray):
        def __init__(self, tensor):
            super().__init__(tensor)
            self.storage = None if self.abstract else tensor.data.ctypes.data


@backend("3.22", "two threads")
class RemembersTheBox(ToyFramework):
    class tensor(TensorArray):
        def get(self, box):
            self.box = box
            return super().get(self.box)


@backend("3.22", "there is no stream on this thread")
class ReadsOnlyOnItsOwnThread(ToyFramework):
    class tensor(TensorArray):
        def get(self, box):
            if threading.current_thread() is not threading.main_thread():
                raise RuntimeError("there is no stream on this thread")
            return super().get(box)


@backend("3.22", "which lends its memory")
class LendsWhatTrainingChanges(ToyFramework):
    class parameter(ParameterArray):
        lends_memory = True


@backend("3.22", "the same constant_source")
class CallsAParameterConstant(ToyFramework):
    class parameter(ParameterArray):
        def __init__(self, parameter):
            super().__init__(parameter)
            self.constant_source = parameter


@backend("3.23", "the restored weights['block_")
class ShortensItsNames(ToyFramework):
    def model(self, model):
        parameters = Fields({name[:255]: p for name, p in model.parameters.items()})
        return Branch(lambda scope: parameters, lambda _: model)


@backend("3.24", "after restore 1 into one run")
class DescribesAModelOnce(ToyFramework):
    def model(self, model):
        def content(scope):
            if scope.restoring:
                return Fields(model.parameters)
            copies = {
                k: Parameter(p.owner, p.data.copy(), True) for k, p in model.parameters.items()
            }
            return vars(model).setdefault("described", Fields(copies))

        return Branch(content, lambda _: model)

    def slots(self, optimizer, name, scope):
        return list(getattr(optimizer, name).values())


@backend("3.24", "more bytes of memory")
class KeepsEveryModel(ToyFramework):
    seen: ClassVar = []

    def model(self, model):
        self.seen.append(model)
        return super().model(model)


@backend("3.25", "the live model.parameters['_mean']")
class SkipsBuffers(ToyFramework):
    def model(self, model):
        public = {name: p for name, p in model.parameters.items() if not name.startswith("_")}
        return Branch(lambda scope: Fields(public), lambda _: model)


class Module(dict):
    """As in MLX, an attribute that may hold arrays is an item."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name):
        return self[name] if name in self else object.__getattribute__(self, name)


class OfDicts(ToyFramework):
    """A framework whose models are such dicts."""

    class kit(Kit):
        def model(self, weights, frozen):
            return Module(super().model(weights, frozen).parameters, owner=self.owner)

        def structures(self, seed):
            return []

    def module(self, module):
        parts = Fields({name: module[name] for name in self.names(module)})
        return Branch(lambda scope: parts, lambda restored: module.update(restored) or module)


@backend("3.25", "['blocks'][0]")
class SkipsListsOfLayers(OfDicts):
    def names(self, module):
        return [name for name in module if type(module[name]) is not list]


@backend("3.25", "the live model['layers'][0]")
class SkipsListsThatHoldFunctions(OfDicts):
    def names(self, module):
        lists = {name: part for name, part in module.items() if type(part) is list}
        return [name for name in module if not any(map(callable, lists.get(name, ())))]


@backend("3.25", "the live model['child']")
class ListsAModelsPartsOnce(OfDicts):
    def names(self, module):
        return vars(module).setdefault("names", list(module))


@backend("3.26", "with no word of another decay")
class ForgetsItsOptions(ToyFramework):
    def options(self, optimizer):
        return {}


@dataclass(eq=False)
class Nesterov(Optimizer):
    pass


@backend("3.26", "loads into a Nesterov without a word")
class TakesAnyClass(ToyFramework):
    def require_class(self, scope, optimizer):
        pass

    def nesterov(self, optimizer):
        return self.optimizer(optimizer)


@backend("3.27", "the slots['first']")
class BindsByItsOwnNames(ToyFramework):
    def slots(self, optimizer, name, scope):
        return nest((scope.id_of(p), slot) for p, slot in getattr(optimizer, name).items())


@backend("3.28", "the live optimizer.updates")
class ForgetsACounter(ToyFramework):
    """The weights do not depend on it, and no save has it."""

    class kit(Kit):
        def step(self, model, optimizer, batch):
            optimizer.updates = getattr(optimizer, "updates", 0) + 1
            return super().step(model, optimizer, batch)


@backend("3.28", "the target's own model")
class RestoresACopy(ToyFramework):
    def model(self, model):
        own = deepcopy(model)
        return Branch(lambda scope: Fields(own.parameters), lambda _: own)


@backend("3.29", "a model with more parameters must raise ContractError")
class LoadsLeniently(ToyFramework):
    def model(self, model):
        def content(scope):
            names = scope.saved or model.parameters
            return Fields({name: p for name, p in model.parameters.items() if name in names})

        return Branch(content, lambda _: model)


@backend("3.30", "what trains after check_trainable='saved'")
class OnlyEverFreezes(ToyFramework):
    class parameter(ParameterArray):
        def set_trainable(self, trains):
            self.value.trainable = False


@backend("3.31", "the slots['first']")
class TurnsItsSlotsOnRestoring(ToyFramework):
    def slots(self, optimizer, name, scope):
        slots = getattr(optimizer, name)
        turned = {p: slot.T if scope.restoring else slot for p, slot in slots.items()}
        return nest((scope.id_of(p, (scope.saved or {}).get(name)), s) for p, s in turned.items())


@backend("3.32", "it makes another library's object")
class MakesAnyObject(ToyFramework):
    def create_object(self, saved):
        return Branch(lambda scope: None, lambda _: None) if "Fraction" in saved.kind else None


@backend("3.14", "two models with the same names")
class TakesTheLastModelForItsOwn(ToyFramework):
    def model(self, model):
        self.last = model
        return super().model(model)

    def slots(self, optimizer, name, scope):
        slots = getattr(optimizer, name)
        own = {key: slots[p] for key, p in self.last.parameters.items() if p in slots}
        return Fields(own)


@backend("3.19", "the restored weights")
class FillsAParameterInRoundChunks(ToyFramework):
    class parameter(ParameterArray):
        def buffer(self, box):
            self.host = np.empty(self.shape, self.dtype)
            return self.host

        def finish(self):
            size = self.host.size
            end = size - size % 2**20 or size
            self.value.data.reshape(-1)[:end] = self.host.reshape(-1)[:end]
            return self.value


@backend("3.19", "the arrays that the restore made")
class CreatesKernelsChannelsLast(ToyFramework):
    def create(self, leaf):
        array = super().create(leaf)
        if len(leaf.shape) == 4:
            array.buffer = lambda box: array.made.reshape(leaf.shape[::-1]).T
        return array


@backend("3.20", "what model/first gives for Box")
class GetsAParameterFromTheCorner(ToyFramework):
    class parameter(ParameterArray):
        def get(self, box):
            return super().get(Box.whole(box.shape))


@backend("3.20", "unequal pin_block")
class PinsForEachArray(ToyFramework):
    class tensor(TensorArray):
        def pin_block(self, memory):
            return lambda: None


@backend("3.20", "must give what undoes it")
class NeverUnpins(ToyFramework):
    class tensor(TensorArray):
        pin_block = staticmethod(lambda memory: None)


@backend("3.22", "two threads")
class RemembersAParametersBox(ToyFramework):
    class parameter(ParameterArray):
        def get(self, box):
            self.box = box
            return super().get(self.box)


@backend("3.24", "it keeps each Optimizer")
class KeepsEveryOptimizer(ToyFramework):
    seen: ClassVar = []

    def optimizer(self, optimizer):
        self.seen.append(optimizer)
        return super().optimizer(optimizer)


@backend("3.25", "model.rate was 0.5, and is neither restored nor named")
class IgnoresSettings(ToyFramework):
    class kit(Kit):
        def structures(self, seed):
            [model] = super().structures(seed)
            model.rate = 0.5 + seed
            return [model]


@backend("3.25", "the warning about an equal target")
class NotesAnAddress(ToyFramework):
    def model(self, model):
        fields = Fields(model.parameters)
        fields.notes = {"settings": {"activation": str(id(model))}}
        return Branch(lambda scope: fields, lambda _: model)


@backend("3.29", "parameters must raise ContractError")
class CallsEveryParameterOptional(ToyFramework):
    def model(self, model):
        fields = Fields(model.parameters)
        fields.optional = frozenset(fields)
        return Branch(lambda scope: fields, lambda _: model)


@backend("3.2", "that the kit cannot make, saved again[0]: expected int64[16], found int32[16]")
class NarrowsWhatItsKitCannotMake(ToyFramework):
    class kit(Kit):
        def array(self, values, place):
            if values.dtype == "i8":
                raise TypeError("the kit has no int64")
            return super().array(values, place)

    def create(self, leaf):
        array = super().create(leaf)
        if leaf.dtype == "i8":
            array.finish = lambda: Kit(array.framework).array(array.made.astype("i4"), 0)
        return array


@backend("3.3", "holds one array twice")
class WritesIntoWhatItReplaces(ToyFramework):
    class tensor(TensorArray):
        def finish(self):
            self.value.data = self.made
            return self.value


@backend("3.10", "what trains afterwards")
class ThawsWhatItRestores(ToyFramework):
    class parameter(ParameterArray):
        def finish(self):
            self.value.trainable = True
            return self.value


@backend("3.19", "[1024, 2048] should have the bytes")
class TakesAFullChunkForAnEmptyTail(ToyFramework):
    class tensor(TensorArray):
        def finish(self):
            if self.made.size and self.made.size % 2**20 == 0:
                self.made.reshape(-1)[-(2**20) :] = 0
            return super().finish()


@backend("3.21", "of float16[4, 4]")
class IgnoresTheStridesOfNarrowViews(ToyFramework):
    class tensor(TensorArray):
        def get(self, box):
            order = "K" if self.dtype.itemsize == 2 else "C"
            return self.value.data.ravel(order).reshape(self.shape)[box.slices()]


@backend("3.22", "one of two threads stands still at")
class PublishesItsCopyBeforeFillingIt(ToyFramework):
    """Threads that take turns all make a copy of their own, so one must overtake the other."""

    class tensor(TensorArray):
        host = None

        def get(self, box):
            host = self.host
            if host is None:
                host = self.host = np.zeros(self.shape, self.dtype)
                host[...] = self.value.data
            return host[box.slices()]


@backend("3.23", "what trains['layer_10']")
class FreezesByPrefix(ToyFramework):
    def model(self, model):
        parts = Fields({name: self.parameter(p) for name, p in model.parameters.items()})
        frozen = tuple(name for name, array in parts.items() if not array.trainable)
        for name, array in parts.items():
            array.trainable = not name.startswith(frozen)
        return Branch(lambda scope: parts, lambda _: model)


@backend("3.23", "element 0 of bool[256]")
class SeesOnlyFloats(ToyFramework):
    def model(self, model):
        floats = {name: p for name, p in model.parameters.items() if p.data.dtype.kind == "f"}
        return Branch(lambda scope: Fields(floats), lambda _: model)


@backend("3.26", "with that optimizer on both sides")
class KnowsOnlyOneOptimizersState(ToyFramework):
    class kit(Kit):
        def other_optimizers(self, model):
            optimizer = self.optimizer(model)
            optimizer.warmth = 1
            return [optimizer]

        def step(self, model, optimizer, batch):
            if hasattr(optimizer, "warmth"):
                optimizer.warmth += 1
                batch = batch * optimizer.warmth
            return super().step(model, optimizer, batch)

    def options(self, optimizer):
        # It refuses another optimizer's state, so only a run with this one shows the fault.
        marks = {"is_warm": True} if hasattr(optimizer, "warmth") else {}
        return Fields(super().options(optimizer) | marks)


class Descent:
    """As in MLX, an optimizer is made from a rate alone."""

    owner = "KnowsOnlyItsKitsOptimizer"

    def __init__(self, rate):
        self.rate = rate

    def next_rate(self):
        return self.rate


class Decaying(Descent):
    calls = 0

    def next_rate(self):
        self.calls += 1
        return self.rate / self.calls


@backend("3.26", "with that optimizer on both sides")
class KnowsOnlyItsKitsOptimizer(ToyFramework):
    """Its kit has no `other_optimizers`, so the suite must find the other class by itself."""

    class kit(Kit):
        def optimizer(self, model):
            return Descent(0.1)

        def step(self, model, optimizer, batch):
            model.parameters["first"].data -= optimizer.next_rate() * batch[:4]
            return model, optimizer

    def descent(self, optimizer):
        def content(scope):
            self.require_class(scope, optimizer)
            return Fields(rate=optimizer.rate)

        def rebuild(restored):
            optimizer.rate = restored["rate"]
            return optimizer

        return Branch(content, rebuild, Stage.OPTIMIZER)

    decaying = descent


@backend("3.28", "`training` of the saved and of the restored model[0]")
class SavesInEvaluationMode(ToyFramework):
    class kit(Kit):
        def model(self, weights, frozen):
            model = super().model(weights, frozen)
            model.training = True
            return model

    def model(self, model):
        model.training = False
        return super().model(model)
