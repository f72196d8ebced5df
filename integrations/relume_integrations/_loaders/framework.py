"""Hands each library's loader to the module that describes it. It imports none that is unused."""

import sys
from typing import Any

from relume import UnsupportedError
from relume.plugin import Array, Branch, Leaf
from relume_integrations._loaders import datasets, nodes
from relume_integrations._loaders.as_torch import describe_as_torch

_FABRICS = ("lightning.fabric", "lightning_fabric")


class LoaderFramework:
    """Describes other libraries' loaders, and the objects that prepare them. It holds no state."""

    def describe(self, value: Any) -> Branch | None:
        if _is_stream(value):
            return datasets.describe_stream(value)
        if _is_a(value, "torchdata.nodes.loader", "Loader"):
            return nodes.describe_nodes(value)
        if _is_a(value, "accelerate.data_loader", "DataLoaderAdapter"):
            from relume_integrations._loaders.accelerate import describe_prepared

            return _minding_stream(describe_prepared(value), value.base_dataloader)
        if any(_is_a(value, f"{package}.wrappers", "_FabricDataLoader") for package in _FABRICS):
            from relume_integrations._loaders.fabric import describe_set_up

            return describe_set_up(value)
        if _is_a(value, "accelerate.accelerator", "Accelerator"):
            from relume_integrations._loaders.accelerator import describe_accelerator

            return describe_accelerator(value)
        if any(_is_a(value, f"{package}.fabric", "Fabric") for package in _FABRICS):
            from relume_integrations._loaders.accelerator import describe_fabric

            return describe_fabric(value)
        is_stateful = _is_a(value, "torchdata.stateful_dataloader", "StatefulDataLoader")
        if is_stateful and _is_stream(value.dataset):
            return datasets.around_loader(describe_as_torch(value), value)
        if "torchtitan" in sys.modules:
            from relume_integrations._loaders.torchtitan import describe_container

            return describe_container(value)
        return None

    def create(self, leaf: Leaf) -> Array:
        raise UnsupportedError("data loaders have no arrays of their own")

    def random_state(self) -> None:
        return None


def _minding_stream(branch: Branch, loader: Any) -> Branch:
    if not (_is_stream(loader.dataset) and hasattr(loader, "state_dict")):
        return branch
    return datasets.around_loader(branch, loader)


def _is_stream(value: object) -> bool:
    return _is_a(value, "datasets.iterable_dataset", "IterableDataset")


def _is_a(value: object, module: str, name: str) -> bool:
    # Not `isinstance`: Accelerate's wrappers claim the class of what they hold.
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)
