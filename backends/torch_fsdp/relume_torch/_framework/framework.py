"""Hands each torch object to the module that describes its kind."""

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from relume import Leaf, UnsupportedError
from relume.plugin import Array, Branch, Fields
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.classes import is_instance
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.gradients import describe_gradients
from relume_torch._framework.held_optimizers import holds_optimizers, minding_optimizers
from relume_torch._framework.holders import is_optimizer, is_scheduler
from relume_torch._framework.layouts import Layout
from relume_torch._framework.loaders import describe_loader, describe_loader_wrapper
from relume_torch._framework.models import describe_module
from relume_torch._framework.optimizers import describe_optimizer
from relume_torch._framework.own_state import describe_own_state
from relume_torch._framework.random import describe_generator, describe_global
from relume_torch._framework.scalers import describe_scaler
from relume_torch._framework.schedulers import describe_scheduler
from relume_torch._framework.tensor_kinds import describe_tensor, new_tensor
from relume_torch._framework.values import describe_device, describe_dtype, describe_size
from relume_torch._items import Gradients


class TorchFramework:
    """The `Framework` role for torch. It keeps no state."""

    def describe(self, value: object) -> Array | Branch | None:
        match value:
            case torch.Tensor():
                return describe_tensor(value)
            case nn.Module():
                return describe_module(value)
            case torch.optim.Optimizer():
                return describe_optimizer(value)
            case LRScheduler():
                return describe_scheduler(value)
            case torch.amp.GradScaler():
                return describe_scaler(value)
            case Gradients():
                return describe_gradients(value)
            case torch.Generator():
                return describe_generator(value)
            case torch.Size():
                return describe_size(value)
            case torch.dtype():
                return describe_dtype(value)
            case torch.device():
                return describe_device(value)
        if is_instance(value, "torchdata.stateful_dataloader", "StatefulDataLoader"):
            return describe_loader(value)
        if isinstance(value, DataLoader) and not hasattr(value, "state_dict"):
            raise UnsupportedError(
                "a DataLoader does not know its position; use torchdata's StatefulDataLoader"
            )
        return None

    def describe_wrapper(self, value: object) -> Branch | None:
        """Describe an object of no torch class, which stands for a torch object by holding it."""
        if is_optimizer(value):
            return describe_optimizer(value)
        if is_scheduler(value):
            return describe_scheduler(value)
        branch = describe_loader_wrapper(value)
        if holds_optimizers(value):
            return minding_optimizers(branch or describe_own_state(value), value)
        return branch

    def create(self, leaf: Leaf) -> Array:
        layout = Layout(leaf.shape, torch.get_default_device())
        return PiecedArray(layout.ordered_as(leaf), dtype_of(leaf))

    def create_object(self, saved: Fields) -> Branch | None:
        return new_tensor(saved, torch.get_default_device())

    def random_state(self) -> Branch:
        return describe_global()
