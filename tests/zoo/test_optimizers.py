"""What the zoo's one round trip does not show of other libraries' optimizers."""

import warnings

import pytest
import torch
from torch import nn, optim

import relume
from torch_support import bits, launch

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def plain(kind=optim.AdamW, schedule=optim.lr_scheduler.StepLR):
    model = nn.Linear(3, 3)
    optimizer = kind(model.parameters(), 0.1)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer, 2)}


def accelerated(**options):
    from accelerate import Accelerator

    state = plain(**options)
    return dict(zip(state, Accelerator(cpu=True).prepare(*state.values()), strict=True))


def with_fabric(**options):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    state = plain(**options)
    fabric = Fabric(accelerator="cpu", plugins=[LightningEnvironment()])
    return state | {"optimizer": fabric.setup_optimizers(state["optimizer"])}


def train(state, steps=3):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.eye(state["model"].in_features)).sin().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            state["optimizer"].step()
        if "scheduler" in state:
            state["scheduler"].step()
    return state


def later(state):
    return bits(train(state)["model"])


def save_with_torch(path, state):
    torch.save({name: item.state_dict() for name, item in state.items()}, path)


@pytest.mark.parametrize("before", [plain, accelerated, with_fabric])
def test_a_prepared_optimizer_is_judged_by_what_is_inside(path, before):
    relume.save(path, saved := train(before()))
    expected = later(saved)
    for now in (plain, accelerated, with_fabric):
        assert later(relume.restore(path, now())) == expected
        assert "RAdam" in str(relume.check(path, now(kind=optim.RAdam)).problems)
        other = now(schedule=optim.lr_scheduler.ExponentialLR)
        assert "ExponentialLR" in str(relume.check(path, other).problems)


def by_name(name):
    import bitsandbytes
    import pytorch_optimizer
    import torchao.optim

    libraries = torchao.optim, bitsandbytes.optim, pytorch_optimizer
    kind = next(getattr(library, name) for library in libraries if hasattr(library, name))
    model = nn.Linear(64, 64)
    inside = optim.Adam(model.parameters()) if name == "Lookahead" else model.parameters()
    return {"model": model, "optimizer": kind(inside)}


@pytest.mark.parametrize(
    "name", ["AdamW8bit", "AdamW4bit", "AdamWFp8", "Lion8bit", "SOAP", "Lookahead", "SPAM"]
)
def test_a_file_of_torch_save_resumes_exactly(path, name):
    warnings.filterwarnings("ignore", ".*bound by position")
    save_with_torch(path, saved := train(by_name(name)))
    expected = later(saved)
    for target in (by_name(name), saved):
        assert later(relume.restore(path, target)) == expected
    assert later(relume.restore(path, by_name(name), trust=True)) == expected


def test_a_pickled_projector_needs_trust(path):
    warnings.filterwarnings("ignore", ".*bound by position")
    save_with_torch(path, saved := train(by_name("Conda")))
    with pytest.raises(relume.UntrustedError, match=r"GaLoreProjector.*trust=True"):
        relume.restore(path, by_name("Conda"))
    assert later(relume.restore(path, by_name("Conda"), trust=True)) == later(saved)


def resume_on_ranks(path):
    from pytorch_optimizer import DeMo, DistributedMuon

    def build(make):
        torch.manual_seed(0)
        model = nn.Linear(8, 8, bias=False)
        return {"model": model, "optimizer": make(list(model.parameters()))}

    warnings.simplefilter("error", relume.InexactWarning)
    # DeMo caches its transforms by device.
    warnings.filterwarnings("ignore", r"optimizer: its 'transform\.[fb]_dict' is a dict")
    outcomes = []
    for make in (DeMo, lambda own: DistributedMuon([{"params": own, "use_muon": True}])):
        relume.save(path, saved := train(build(make)), overwrite=True)
        outcomes.append(later(relume.restore(path, build(make))) == later(saved))
    return outcomes


def test_the_optimizers_that_need_a_process_group_resume_exactly(path):
    assert launch(2, resume_on_ranks, str(path)) == [[True, True]] * 2


def test_a_hydra_config_in_a_torch_file_is_read_as_plain_values(path):
    from omegaconf import OmegaConf

    values = {"optimizer": {"lr": 0.1, "betas": [0.9, 0.99], "name": None}}
    model = nn.Linear(2, 1)
    torch.save({"weights": model.state_dict(), "config": OmegaConf.create(values)}, path)
    got = relume.restore(path, {"weights": nn.Linear(2, 1), "config": None})
    assert bits(got["weights"]) == bits(model) and got["config"] == values


def test_torch_loads_a_model_with_a_metric_from_a_pt_file(tmp_path):
    from torchmetrics import SumMetric

    def build():
        return nn.ModuleDict({"layer": nn.Linear(1, 1), "total": SumMetric()})

    (saved := build())["total"].update(2.0)
    relume.save(path := tmp_path / "model.pt", saved)
    (by_torch := build()).load_state_dict(torch.load(path))
    assert bits(by_torch["layer"]) == bits(saved["layer"])
    assert relume.restore(path, build())["total"].compute() == 2
