"""An Accelerator or a Fabric in a state, against the same loop with no checkpoints."""

import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import relume
from killed_runs import after_kills, as_launched, die, launch
from relume_torch import Gradients
from torch_support import bits

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")

EXAMPLE = Path(__file__).parents[2] / "examples" / "accelerate_training.py"
DATA = torch.linspace(-1, 1, 80).view(20, 4)


class Tally:
    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def parts():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


def accelerated(window=3):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=window)
    # Accelerate makes a scaler only for a GPU.
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    prepared = accelerator.prepare(*parts(), DataLoader(DATA, 2, shuffle=True))
    accelerator.register_for_checkpointing(tally := Tally())
    return accelerator, *prepared, tally


def loop(folder, kill_at, state, loader, train_on):
    """Train for three epochs, saving after each batch if there is a folder. Count the batches."""
    step, state, trained = 0, state | {"epoch": 0}, 0
    with relume.Run(folder, keep_last=1) if folder else nullcontext() as run:
        if run:
            step, state = run.resume(state)
        while state["epoch"] < 3:
            for batch in loader:
                train_on(batch, step)
                step, trained = step + 1, trained + 1
                if run and step == kill_at:
                    run.save(step, state)
                    run.wait()
                    die()
            state["epoch"] += 1
    return trained


def seed(folder):
    """A resumed run has nothing in common with the first but the checkpoint."""
    torch.manual_seed(sum(relume.Run(folder).steps()) if folder else 0)


def with_accelerate(folder, kill_at, lists_all):
    as_launched()
    seed(folder)
    accelerator, model, optimizer, scheduler, loader, tally = accelerated()

    def train_on(batch, step):
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(batch).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        tally.total += loss.item()

    state = {"accelerator": accelerator}
    if lists_all:
        state |= {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        state |= {"loader": loader, "rng": relume.RNG()}
    trained = loop(folder, kill_at, state, loader, train_on)
    return trained, bits([model, optimizer, scheduler, tally, accelerator.scaler, accelerator.step])


def with_fabric(folder, kill_at, is_stateful):
    from lightning import Fabric
    from lightning.fabric.plugins import MixedPrecision
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from torchdata.stateful_dataloader import StatefulDataLoader

    as_launched()
    seed(folder)
    scaler, size = (
        torch.amp.GradScaler("cpu", growth_interval=2),
        torch.distributed.get_world_size(),
    )
    plugins = [TorchElasticEnvironment(), MixedPrecision("16-mixed", "cpu", scaler)]
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=size, plugins=plugins)
    fabric.launch()
    model, optimizer, scheduler = parts()
    model, optimizer = fabric.setup(model, optimizer)
    kind = StatefulDataLoader if is_stateful else DataLoader
    loader = fabric.setup_dataloaders(kind(DATA, 2, shuffle=True))

    def train_on(batch, step):
        with fabric.no_backward_sync(model, enabled=step % 3 < 2):
            fabric.backward(model(batch).square().mean())
        if step % 3 == 2:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    state = {"fabric": fabric, "model": model, "optimizer": optimizer, "scheduler": scheduler}
    state |= {"loader": loader, "pending": Gradients(model)}
    trained = loop(folder, kill_at, state, loader, train_on)
    return trained, bits([model, optimizer, scheduler, scaler])


@pytest.mark.parametrize("train", [with_accelerate, with_fabric])
@pytest.mark.parametrize(("size", "variant"), [(1, False), (2, True)])
def test_a_run_killed_inside_a_window_and_at_an_epochs_last_batch(path, train, size, variant):
    unbroken = launch(size, train, None, None, variant)
    resumed = after_kills(size, train, path, [4, 10], variant)
    assert resumed == [(batches - 10, end) for batches, end in unbroken]


def run_example(folder):
    sys.argv[1:] = [str(folder)]
    return bits(runpy.run_path(str(EXAMPLE))["model"])


def test_the_example_goes_on_from_its_last_save(path):
    assert launch(1, run_example, path) == launch(1, run_example, path)
    assert relume.Run(path).steps() == [15, 20]


def test_another_window_is_taken_only_between_windows(path):
    accelerator, model, *_ = accelerated(window=2)
    for name in ("inside", "between"):
        with accelerator.accumulate(model):
            relume.save(path / name, accelerator)
    other = accelerated(window=3)[0]
    with pytest.raises(relume.ContractError, match="resume with 2"):
        relume.restore(path / "inside", other)
    assert relume.restore(path / "between", other).step == 0


def test_an_accelerate_that_has_moved_its_lists_is_refused(path):
    accelerator = accelerated()[0]
    del accelerator._schedulers
    with pytest.raises(relume.UnsupportedError, match="this version of Accelerate"):
        relume.save(path, accelerator)
