import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import relume

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


class Counting(nn.Module):
    def __init__(self, how):
        super().__init__()
        if how in ("persistent", "transient"):
            self.register_buffer("seen", torch.zeros(2), persistent=how == "persistent")
        else:
            self.seen = {"attribute": torch.zeros(2), "unset": None, "list": []}[how]

    def forward(self, x):
        if isinstance(self.seen, list):
            self.seen.append(x)
        else:
            self.seen = x if self.seen is None else self.seen + x
        return self


class Declaring(Counting):
    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen


@pytest.mark.parametrize("how", ["transient", "attribute", "unset", "list"])
def test_a_tensor_that_changed_and_was_not_saved_is_named(path, how):
    relume.save(path, {"model": nn.Sequential(Counting(how)(torch.ones(2)))})
    assert relume.load(path) == {"model": {}}
    with pytest.warns(relume.InexactWarning, match=r"model.*0\.seen.*get_extra_state"):
        relume.restore(path, {"model": nn.Sequential(Counting(how))})


@pytest.mark.parametrize("build", [lambda: Counting("persistent"), lambda: Declaring("unset")])
def test_the_advice_works(path, build):
    relume.save(path, build()(torch.ones(2)))
    assert relume.restore(path, build()).seen.tolist() == [1, 1]


def test_a_tensor_that_the_state_holds_too_is_not_named(path):
    saved, target = Counting("attribute")(torch.ones(2)), Counting("attribute")
    relume.save(path, {"model": saved, "seen": saved.seen})
    relume.restore(path, {"model": target, "seen": target.seen})
    assert target.seen.tolist() == [1, 1]


class Stateless(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("positions", torch.arange(float(length)), persistent=False)
        self.mask, self.cached_table = torch.ones(2, 2).triu_(), None
        self.layers = nn.Sequential(
            nn.utils.spectral_norm(nn.Linear(2, 2)),
            prune.random_unstructured(nn.Linear(2, 2), "weight", 0.5),
            nn.GRU(2, 2),
        )

    def forward(self, x):
        self.cached_table = self.positions.cos()
        return self.layers(x)


@pytest.mark.parametrize(("length", "dtype"), [(3, torch.float), (5, torch.float), (3, torch.half)])
def test_constants_caches_and_derived_weights_are_not_named(path, length, dtype):
    with torch.no_grad():
        (saved := Stateless(3))(torch.ones(1, 2))
    relume.save(path, saved)
    assert [*relume.load(path)] == [*saved.state_dict()]
    relume.restore(path, Stateless(length).to(dtype), cast=True)
