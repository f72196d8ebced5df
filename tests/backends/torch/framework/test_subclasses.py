import dataclasses
import enum
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import relume
from relume_torch import Gradients
from torch_support import bits


class Rounding(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass(frozen=True)
class Recipe:
    offset: float
    rounding: Rounding = Rounding.UP
    extra: object = (torch.int8, torch.Size([2]), {"a": [None]})


class Scaled(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale, recipe):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale, recipe):
        self.codes, self.scale, self.recipe = codes, scale, recipe

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.recipe

    @classmethod
    def __tensor_unflatten__(cls, parts, recipe, size, stride):
        return cls(parts["codes"], parts["scale"], recipe)

    def plain(self):
        codes = self.codes.plain() if isinstance(self.codes, Scaled) else self.codes
        return codes * self.scale + self.recipe.offset

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale, args[0].recipe)
        if function is torch.ops.aten.copy_.default:
            args[0].codes.copy_(args[1].codes)
            args[0].scale.copy_(args[1].scale)
            return args[0]
        return function(*tree_map_only(cls, cls.plain, args), **kwargs or {})


@pytest.fixture(autouse=True)
def loaded(monkeypatch):
    module = sys.modules.get(__name__) or types.ModuleType(__name__)
    vars(module).update(Scaled=Scaled, Recipe=Recipe, Rounding=Rounding)
    monkeypatch.setitem(sys.modules, __name__, module)
    return module


def scaled(seed, shape=(2, 3), **recipe):
    torch.manual_seed(seed)
    codes = torch.randint(9, shape, dtype=torch.int8)
    return Scaled(codes, torch.rand(()), Recipe(seed / 2, **recipe))


def layer(seed, *, hooked=False):
    model = nn.Linear(3, 2)
    model.weight = nn.Parameter(scaled(seed), requires_grad=False)
    if hooked:
        model.register_load_state_dict_post_hook(lambda module, keys: None)
    return model


def test_parts_and_context_come_back_in_the_same_object(path):
    saved = Scaled(scaled(1, rounding=Rounding.DOWN), torch.tensor(3.0), Recipe(7.0))
    relume.save(path, {"x": saved})
    target = Scaled(scaled(2), torch.tensor(1.0), Recipe(0.0))
    assert relume.restore(path, {"x": target})["x"] is target
    assert (bits(target.plain()), target.codes.recipe) == (bits(saved.plain()), saved.codes.recipe)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_weight_stays_the_parameter_that_it_was(path, hooked, device):
    relume.save(path, saved := layer(1, hooked=hooked))
    with torch.device(device):
        weight = (target := layer(2, hooked=hooked)).weight
    relume.restore(path, target)
    assert target.weight is weight and weight.is_cpu
    assert bits(target(torch.ones(3))) == bits(saved(torch.ones(3)))


def test_keep_omit_and_trainability_apply(path):
    relume.save(path, {"m": layer(1)}, omit=["m/weight"])
    with pytest.raises(relume.ContractError, match="same base"):
        relume.restore(path, {"m": layer(2)})
    assert relume.check(path, {"m": layer(1)}).ok
    assert "trainable now" in str(relume.check(path, {"m": layer(1).requires_grad_()}))
    kept = relume.restore(path, {"m": layer(2)}, keep=["m/weight"])["m"]
    assert bits(kept.weight.plain()) == bits(scaled(2).plain())


def test_an_optimizer_finds_a_composite_parameter(path):
    def build(seed):
        model = layer(seed).requires_grad_()
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)}

    saved = build(1)
    saved["optimizer"].state[saved["model"].weight]["momentum_buffer"] = moment = torch.rand(2, 3)
    relume.save(path, saved)
    target = relume.restore(path, build(2))
    assert bits(target["optimizer"].state[target["model"].weight]["momentum_buffer"]) == bits(
        moment
    )


@pytest.mark.parametrize("target", [scaled(2, (3, 2)), torch.zeros(2, 3)], ids=["shape", "plain"])
def test_another_tensor_is_refused(path, target):
    relume.save(path, {"x": scaled(1)})
    with pytest.raises(relume.ContractError, match="x"):
        relume.restore(path, {"x": target})


def test_a_context_that_cannot_be_stored_is_refused(path):
    with pytest.raises(relume.UnsupportedError, match=r"x.*gives a object"):
        relume.save(path, {"x": scaled(1, extra=object())})


def test_code_in_a_context_comes_only_from_the_target(path):
    relume.save(path, {"x": scaled(1, extra=round)})
    assert relume.restore(path, {"x": scaled(2, extra=round)})["x"].recipe == Recipe(
        0.5, extra=round
    )
    with pytest.raises(relume.ContractError, match="may not choose code"):
        relume.restore(path, {"x": scaled(2)})


def test_one_is_made_where_the_target_has_none(path):
    saved = Scaled(scaled(1), torch.tensor(3.0), Recipe(7.0, Rounding.DOWN))
    relume.save(path, {"x": saved, "sparse": (sparse := torch.eye(2).to_sparse())})
    made = relume.restore(path, {"x": None, "sparse": None})
    assert (type(made["x"]), made["x"].recipe) == (Scaled, saved.recipe)
    assert bits([made["x"].plain(), made["sparse"]]) == bits([saved.plain(), sparse])


class Exploding:
    def __new__(cls, *arguments):
        raise AssertionError("a file has run code")


@pytest.mark.parametrize("name", ["Scaled", "Recipe", "Rounding"])
@pytest.mark.parametrize("stand_in", [None, Exploding])
def test_only_a_loaded_class_of_the_saved_kind_is_made(path, loaded, monkeypatch, name, stand_in):
    relume.save(path, {"x": scaled(1)})
    monkeypatch.setattr(loaded, name, stand_in)
    with pytest.raises(relume.ContractError, match=name if stand_in is None else "x"):
        relume.restore(path, {"x": None})


@pytest.mark.parametrize(
    "give", [torch.Tensor.detach, lambda w: Scaled(w.codes + 0, w.scale + 0, w.recipe)]
)
def test_an_overridden_state_dict_may_give_the_weight_or_a_copy(path, give):
    def build(codes):
        model = layer(1)
        model.weight.codes.fill_(codes)
        model.state_dict = lambda: {"weight": give(model.weight)}
        return model

    relume.save(path, build(3))
    assert (relume.restore(path, build(4)).weight.codes == 3).all()


def test_a_pending_gradient_may_be_one(path):
    (saved := nn.Linear(3, 2)).weight.grad = scaled(1)
    relume.save(path, {"pending": Gradients(saved)})
    relume.restore(path, {"pending": Gradients(target := nn.Linear(3, 2))})
    assert bits(target.weight.grad.plain()) == bits(scaled(1).plain())


def test_an_omitted_one_cannot_be_made(path):
    relume.save(path, {"w": layer(1).weight}, omit=["w"])
    with pytest.raises(relume.ContractError, match="omitted"):
        relume.restore(path, {"w": None})
