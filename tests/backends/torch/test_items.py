"""The class names that checkpoints store as text."""

import pkgutil

from torch import nn

import relume
from relume_torch import Gradients


def test_gradients_are_stored_under_the_released_name(path):
    relume.save(path, {"pending": Gradients(nn.Linear(1, 1))})
    with relume.open(path) as checkpoint:
        assert checkpoint.record.tree["pending"].kind == "relume_torch._items:Gradients"
    assert pkgutil.resolve_name("relume_torch._items:Gradients") is Gradients
