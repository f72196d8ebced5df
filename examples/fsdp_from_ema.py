"""Start an FSDP model from EMA number k, unless its run folder has a checkpoint to resume from.

    python examples/fsdp_from_ema.py make-sources pretrained
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/fsdp_from_ema.py \\
        train runs/tuned --weights pretrained/checkpoint --ema 1

`--weights pretrained/iter_1000` takes iter_1000_reg_model.pt and iter_1000_ema_model.pt instead.
torchrun's own store listens on every interface, whatever the address, so use a network you trust.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relume


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        self.register_buffer("input_mean", torch.randn(8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x - self.input_mean)


def from_checkpoint(path: str, model: nn.Module, k: int) -> None:
    """An EMA covers the parameters. The buffers come from the regular model."""
    buffers = {f"model/{name}": f"model/{name}" for name, _ in model.named_buffers()}
    sources = {"model": f"ema/{k}", **buffers}
    relume.restore(path, {"model": model}, sources=sources, check_trainable=False)


def from_files(stem: str, model: nn.Module, k: int) -> None:
    """The first file is a `state_dict`, and the second a list of them with no buffers."""
    parameters = [name for name, _ in model.named_parameters()]
    buffers = [name for name, _ in model.named_buffers()]
    relume.restore(f"{stem}_ema_model.pt", model, sources={"": str(k)}, keep=buffers)
    relume.restore(f"{stem}_reg_model.pt", model, keep=parameters, unexpected="ignore")


def train(folder: str, start: str, k: int, steps: int) -> nn.Module:
    model = Net()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.layers[0], model.layers[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(dist.get_rank())
    state = {"model": model, "optimizer": optimizer, "rng": relume.RNG()}

    with relume.Run(folder, keep_last=2) as run:
        first, _ = run.resume(state)
        # Nothing is saved as step 0, so that can only mean an empty folder.
        if first == 0:
            (from_checkpoint if Path(start).is_dir() else from_files)(start, model, k)
        if dist.get_rank() == 0:
            print(f"resumed at step {first}" if first else f"started from EMA {k} of {start}")
        for step in range(first, steps):
            x = torch.randn(16, 8)
            nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.save(step + 1, state)
    return model


def make_sources(folder: Path) -> None:
    """Stand in for a pretraining job that kept three EMAs, and saved them both ways."""
    torch.manual_seed(0)
    model = Net()
    emas = [{name: p.detach() for name, p in Net().named_parameters()} for _ in range(3)]
    relume.save(folder / "checkpoint", {"model": model, "ema": emas}, overwrite=True, group=False)
    torch.save(model.state_dict(), folder / "iter_1000_reg_model.pt")
    torch.save(emas, folder / "iter_1000_ema_model.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description="Start an FSDP model from an EMA.")
    parser.add_argument("action", choices=["make-sources", "train"])
    parser.add_argument("folder")
    parser.add_argument("--weights", default="pretrained/checkpoint")
    parser.add_argument("--ema", type=int, default=0)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    if options.action == "make-sources":
        make_sources(Path(options.folder))
        return
    dist.init_process_group("gloo")
    train(options.folder, options.weights, options.ema, options.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
