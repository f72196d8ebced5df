from copy import deepcopy

import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import relume

pytestmark = pytest.mark.filterwarnings(
    "error::relume.InexactWarning", "ignore:'set_vital' is deprecated"
)


class Trainer:
    def __init__(self, kind=torch.optim.Adam, order=list):
        self.model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        self.optimizer = kind(order([*self.model.parameters()]))
        self.loader = StatefulDataLoader(torch.arange(8.0).reshape(4, 2))

    def train(self):
        self.optimizer.zero_grad()
        self.model(next(iter(self.loader))).square().sum().backward()
        self.optimizer.step()
        return self

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizers": [self.optimizer.state_dict()]}

    def load_state_dict(self, state):
        assert type(state["optimizers"][0]) is dict
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizers"][0])


@pytest.mark.parametrize("name", ["checkpoint", "file.pt"])
def test_the_same_optimizer_resumes_exactly(tmp_path, name):
    relume.save(tmp_path / name, {"trainer": (saved := Trainer().train())})
    restored = relume.restore(tmp_path / name, {"trainer": Trainer()})["trainer"]
    assert all(map(torch.equal, *(each.train().model.parameters() for each in (saved, restored))))


def test_torch_loads_it_from_a_pt_file(tmp_path):
    relume.save(tmp_path / "file.pt", Trainer().train())
    (target := Trainer()).load_state_dict(torch.load(tmp_path / "file.pt"))
    assert len(target.optimizer.state) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": torch.optim.RAdam}, "Adam.*RAdam"), ({"order": reversed}, "another order")],
)
def test_another_class_or_order_is_warned_of(path, options, message):
    relume.save(path, Trainer().train())
    with pytest.warns(relume.InexactWarning, match=message):
        relume.restore(path, Trainer(**options))


def test_a_cast_of_a_held_parameter_must_not_overflow(path):
    relume.save(path, saved := Trainer())
    (target := Trainer()).model.half()
    relume.restore(path, target, cast=True)
    assert torch.equal(target.model[0].weight, saved.model[0].weight.half())
    saved.model[0].weight.data.fill_(70144)
    relume.save(path, saved, overwrite=True)
    with pytest.raises(relume.ContractError, match="float16 cannot hold"):
        relume.restore(path, target, cast=True)


def test_an_average_that_shares_a_part_with_the_model_is_named(path):
    class Averaging(torch.optim.SGD):
        pass

    model = Trainer().model
    optimizer = Averaging(model[1].parameters())
    optimizer.average = nn.Sequential(model[0], deepcopy(model[1]))
    state = {"model": model, "optimizer": optimizer}
    with pytest.warns(relume.InexactWarning, match="'average'.*put it in the state too"):
        relume.save(path, state)
    relume.save(path, state | {"average": optimizer.average}, overwrite=True)
