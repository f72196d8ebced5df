"""Plugins whose declarations are wrong."""

from dataclasses import replace
from importlib import import_module

from broken_backends.catalogue import backend
from broken_backends.formats import ToyFormat
from relume.plugin import LayoutSpec


class Amended(ToyFormat):
    @classmethod
    def roles(cls):
        return {"formats": (replace(super().roles()["formats"][0], **cls.amendments()),)}


@backend("1.1", "offers no Framework, Format or Group")
class HasNoRoles:
    roles = dict


@backend("1.1", "needs plugin interface 99")
class IsTooNew:
    @staticmethod
    def roles():
        return {"api": 99}


@backend("1.2", "no such capabilities as ['atomic']")
class InventsACapability(ToyFormat):
    capabilities = ToyFormat.capabilities | {"atomic"}


@backend("1.2", "its spec has no kit")
class ReadsWithNoKit(ToyFormat):
    capabilities = frozenset()


@backend("1.2", "failed to load")
class MisnamesItsFactory(Amended):
    @staticmethod
    def amendments():
        return {"factory": "broken_backends:Nothing"}


@backend("1.3", "imports ['wave']")
class ImportsItsLibraryEarly(Amended):
    @staticmethod
    def amendments():
        return {"requires": (import_module("wave").__name__,)}


@backend("1.4", "answers for a model of no library")
class RenamesEveryModel:
    @classmethod
    def roles(cls):
        return {"layouts": (LayoutSpec(name=cls.__name__, factory=cls),)}

    def layout(self, model, saved):
        return {} if type(model) is object else None


@backend()
class LacksItsFramework(Amended):
    @staticmethod
    def amendments():
        return {"requires": ("no_such_framework",), "extra": "relume-nothing[all]"}
