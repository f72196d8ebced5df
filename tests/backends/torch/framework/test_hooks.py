"""Modules whose own code takes part in loading: by versions, by resizing, or by passing over."""

import pytest
import torch
from torch import nn

import relume
from torch_support import bits

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


class Gain(nn.Module):
    def __init__(self, value=4.0):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(value))
        self.offset = nn.Parameter(torch.tensor(value))


class SquaredGain(Gain):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}gain"] = state[f"{prefix}gain"].square()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class RenamedGain(nn.Module):
    _version = 2

    def __init__(self):
        super().__init__()
        self.both = nn.Parameter(torch.zeros(2))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            parts = [state.pop(prefix + name) for name in ("gain", "offset")]
            state[f"{prefix}both"] = torch.stack(parts)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("nest", [lambda m: m, lambda m: nn.Sequential(nn.DataParallel(m))])
@pytest.mark.parametrize(
    ("was", "now"), [(Gain, SquaredGain), (SquaredGain, SquaredGain), (Gain, RenamedGain)]
)
def test_a_module_converts_what_an_older_version_saved(path, nest, was, now):
    relume.save(path, {"model": nest(saved := was(3.0))})
    (by_torch := now()).load_state_dict(saved.state_dict())
    relume.restore(path, {"model": nest(target := now())})
    assert bits(target) == bits(by_torch)


def test_versions_follow_a_part_of_the_model_and_what_is_kept_is_not_converted(path):
    relume.save(path, {"model": nn.Sequential(Gain(3.0))})
    part = relume.restore(path, {"part": SquaredGain()}, sources={"part": "model/0"})["part"]
    assert part.gain.item() == 9
    model = nn.Sequential(SquaredGain(5.0))
    relume.restore(path, {"model": model}, keep=["model/0.gain"])
    assert (model[0].gain.item(), model[0].offset.item()) == (5, 3)


def test_values_whose_version_is_unknown_are_taken_as_they_are(path):
    relume.save(path, dict(SquaredGain(3.0).state_dict()))
    assert relume.restore(path, SquaredGain()).gain.item() == 3


class Table(nn.Linear):
    def __init__(self, rows):
        super().__init__(300, 300)
        self.register_buffer("table", torch.rand(rows))


class GrowingTable(Table):
    def load_state_dict(self, state, strict=True):
        self.table.resize_(state["table"].shape)
        super().load_state_dict(state, strict)


class ForgivingTable(Table):
    def load_state_dict(self, state, strict=True):
        own = self.state_dict()
        fitting = {key: value for key, value in state.items() if value.shape == own[key].shape}
        super().load_state_dict(fitting, strict=False)


def replacing_table(rows):
    def replace(module, state, prefix, *rest):
        module.table = torch.empty_like(state[f"{prefix}table"])

    (table := Table(rows)).register_load_state_dict_pre_hook(replace)
    return nn.Sequential(table)


def idly_hooked_table(rows):
    (table := Table(rows)).register_load_state_dict_pre_hook(lambda *arguments: None)
    return table


@pytest.mark.parametrize("build", [GrowingTable, replacing_table])
@pytest.mark.parametrize("rows", [0, 9])
def test_a_buffer_takes_the_saved_shape_if_its_module_resizes_it(path, build, rows):
    relume.save(path, {"model": (saved := build(4))})
    before = bits(target := build(rows))
    assert relume.check(path, {"model": target}).ok
    assert bits(target) == before
    assert bits(relume.restore(path, {"model": target})["model"]) == bits(saved)


@pytest.mark.parametrize("build", [Table, idly_hooked_table, ForgivingTable])
def test_a_buffer_that_nothing_resizes_is_refused_before_any_change(path, build):
    relume.save(path, {"model": build(4)})
    before = bits(target := build(0))
    with pytest.raises(relume.ContractError, match=r"table.*\(4,\).*\(0,\)"):
        relume.restore(path, {"model": target})
    assert bits(target) == before


class Boasting(nn.Linear):
    """It saves one entry more than it loads."""

    def __init__(self, scale, entry):
        super().__init__(2, 2)
        self.scale, self.entry = scale, entry

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}extra"] = self.entry(self)


@pytest.mark.parametrize("entry", [lambda m: m.scale, lambda m: m.weight.sum() + m.bias])
def test_an_entry_that_is_not_loaded_comes_back_if_it_is_live_or_follows_the_weights(path, entry):
    relume.save(path, saved := Boasting(torch.ones(2), entry))
    scale = torch.zeros(2) if entry(saved) is saved.scale else torch.ones(2)
    assert bits(relume.restore(path, Boasting(scale, entry))) == bits(saved)


def test_an_entry_that_cannot_come_back_is_named_and_may_be_kept(path):
    relume.save(path, {"m": Boasting(1.0, lambda m: torch.tensor(m.scale))})
    target = {"m": Boasting(2.0, lambda m: torch.tensor(m.scale))}
    before = bits(target)
    assert not relume.check(path, target).ok
    with pytest.raises(relume.ContractError, match=r"extra.*does not load.*keep=") as caught:
        relume.restore(path, target)
    assert not caught.value.modified and bits(target) == before
    assert relume.check(path, {"m": Boasting(1.0, lambda m: torch.tensor(m.scale))}).ok
    assert relume.restore(path, target, keep=["m/extra"])["m"].scale == 2

    relume.save(path, {"m": Boasting(1.0, lambda m: m.scale)}, overwrite=True)
    with pytest.warns(relume.InexactWarning, match=r"extra.*does not load"):
        relume.restore(path, {"m": Boasting(2.0, lambda m: m.scale)})


def test_an_entry_that_a_hook_renames_and_nothing_loads_is_named(path):
    def build(scale):
        model = Boasting(scale, lambda m: torch.tensor(m.scale))
        model.register_load_state_dict_pre_hook(
            lambda module, state, *rest: state.update(other=state.pop("extra"))
        )
        return model

    relume.save(path, build(1.0))
    with pytest.raises(relume.ContractError, match=r"extra.*does not load"):
        relume.restore(path, build(2.0))


def test_a_tensor_that_a_hook_drops_is_named(path):
    relume.save(path, Boasting(1.0, lambda m: torch.tensor(m.scale)))
    model = Boasting(2.0, lambda m: torch.tensor(m.scale))
    model.register_load_state_dict_pre_hook(lambda module, state, *rest: state.__delitem__("extra"))
    with pytest.warns(relume.InexactWarning, match=r"extra.*does not load"):
        relume.restore(path, model)


def test_an_unset_buffer_is_filled_if_its_module_makes_it(path):
    relume.save(path, saved := replacing_table(4))
    (target := replacing_table(0))[0].table = None
    assert bits(relume.restore(path, target)) == bits(saved)
    (target := idly_hooked_table(0)).table = None
    assert "unexpected in the target: 0.table" in str(relume.check(path, nn.Sequential(target)))
