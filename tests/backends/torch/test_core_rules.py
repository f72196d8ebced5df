"""Rules of the core that only a real framework can show."""

import pytest
import torch

import relume

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def make_model(width=2):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(width, 1))
    model[0].requires_grad_(False)
    return model


def make_optimizer(model):
    return torch.optim.Adam(p for p in model.parameters() if p.requires_grad)


def train(state):
    for _ in range(3):
        state["model"].zero_grad()
        state["model"](torch.eye(2)).square().sum().backward()
        state["optimizer"].step()
    return torch.nn.utils.parameters_to_vector(state["model"].parameters())


@pytest.mark.parametrize("is_built", [False, True])
def test_the_advice_after_an_unfreeze_resumes_exactly(path, is_built):
    model = make_model()
    train(state := {"model": model, "optimizer": torch.optim.Adam(model.parameters())})
    model.requires_grad_(True)
    train(state)
    relume.save(path, state)

    fresh = make_model()
    build = relume.Build(lambda state, saved: make_optimizer(state["model"]))
    target = {
        "model": fresh,
        "optimizer": build if is_built else torch.optim.Adam(fresh.parameters()),
    }
    with pytest.raises(relume.ContractError, match="pass check_trainable='saved'"):
        relume.restore(path, target)
    assert relume.check(path, target, check_trainable="saved").ok
    assert not fresh[0].weight.requires_grad
    assert torch.equal(train(relume.restore(path, target, check_trainable="saved")), train(state))


class Trainer:
    def __init__(self, model):
        self.parts = {"model": model}

    def state_dict(self):
        return {"weights": self.parts["model"].state_dict()}

    def load_state_dict(self, state):
        self.parts["model"].load_state_dict(state["weights"])


def test_a_model_inside_a_state_dict_object_is_checked(path):
    relume.save(path, Trainer(make_model()))
    report = relume.check(path, Trainer(make_model()))
    assert report.ok and not report.unchecked
    assert "weights/0.weight: the saved shape" in str(relume.check(path, Trainer(make_model(3))))
    assert "cast=True" in relume.check(path, Trainer(make_model().half())).warnings[0]

    model = make_model().requires_grad_(True)
    assert "frozen when saved: weights/0.weight" in str(relume.check(path, Trainer(model)))
    relume.restore(path, Trainer(model), check_trainable="saved")
    assert [p.requires_grad for p in model.parameters()] == [False, False, True, True]


def test_a_tensor_and_an_array_that_overlap_are_noticed(path):
    relume.save(path, {"tensor": torch.ones(2, 2), "array": torch.zeros(2).numpy()})
    w = torch.zeros(2, 2)
    assert "shares memory" in str(relume.check(path, {"tensor": w, "array": w.numpy()[1]}))


def test_the_version_of_torch_is_saved(path):
    relume.save(path, {"version": torch.__version__})
    assert relume.restore(path, {"version": None})["version"] == str(torch.__version__)


class Prompt:
    def __init__(self, length):
        self.tokens = torch.nn.Parameter(torch.full((length,), float(length)))

    def state_dict(self):
        return {"tokens": self.tokens}

    def load_state_dict(self, state):
        self.tokens = torch.nn.Parameter(state["tokens"])


class FilledPrompt(Prompt):
    def load_state_dict(self, state):
        self.tokens.data.copy_(state["tokens"])


def test_a_parameter_that_is_in_no_model_may_be_replaced_but_not_broadcast_to(path):
    relume.save(path, Prompt(1))
    assert list(relume.check(path, Prompt(3)).unchecked) == ["tokens"]
    assert relume.restore(path, Prompt(3)).tokens.tolist() == [1.0]
    with pytest.warns(relume.InexactWarning, match="tokens did not take the saved shape"):
        relume.restore(path, FilledPrompt(3))
