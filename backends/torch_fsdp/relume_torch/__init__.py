"""relume's backend for PyTorch. It imports torch only once a torch object is met."""

from relume_torch._items import Gradients

__all__ = ["Gradients"]
