"""A plugin may say how another tool's file holds a model."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import relume
from relume import Source
from relume.plugin import Backend, Layout, LayoutSpec, register

WEIGHT = np.arange(6.0).reshape(2, 3)


@dataclass
class Model:
    kernel: np.ndarray = field(default_factory=lambda: np.zeros((3, 2)))


class Turned:
    def layout(self, model, saved):
        if not isinstance(model, Model):
            return None
        return Layout(
            sources={"kernel": Source(saved["weight"].path).T}, needless=[saved["mask"].path]
        )


class Plugin:
    def relume_backend(self):
        return Backend(api=1, layouts=(LayoutSpec(name="turned", factory=Turned),))


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "model.safetensors"
    relume.save(path, {"weight": WEIGHT, "mask": np.ones((3, 2))})
    unregister = register("turned", Plugin())
    yield path
    unregister()


def test_a_layout_gives_the_sources_and_what_is_needless(file):
    assert (relume.restore(file, Model()).kernel == WEIGHT.T).all()
    built = {"model": relume.Build(lambda state, saved: Model())}
    assert (relume.restore(file, built, sources={"model": ""})["model"].kernel == WEIGHT.T).all()


def test_the_users_sources_win(file):
    model = relume.restore(file, Model(), sources={"kernel": "mask"}, unexpected="ignore")
    assert model.kernel.all()


def test_a_checkpoint_of_our_own_has_no_layout(file, path):
    relume.save(path, Model())
    assert relume.check(path, Model()).ok
