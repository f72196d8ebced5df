"""Trains a small transformer on text.txt. Run it again, and it goes on from where it stopped."""

import argparse
import math
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import relume
from relume_torch import Gradients

TEXT = torch.tensor(list(Path(__file__).with_name("text.txt").read_bytes()))
WIDTH, CONTEXT, BATCH = 64, 32, 8
WINDOW = 4
MICROBATCHES = 162
SAVE_EVERY = 25


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 128)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.05)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def make_optimizer(state: dict, saved: relume.Checkpoint | None) -> torch.optim.Optimizer:
    parameters = list(state["model"].parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=5e-3)


def make_scheduler(state: dict, saved: relume.Checkpoint | None) -> object:
    def factor(step: int) -> float:
        return min(1, (step + 1) / 5) * math.cos(step * WINDOW / MICROBATCHES)

    return torch.optim.lr_scheduler.LambdaLR(state["optimizer"], factor)


def learn(state: dict) -> float:
    """Add one microbatch to the window, and take a step if that fills it."""
    model, pending = state["model"], state["pending"]
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=state["sampler"])
    batch = TEXT[starts + torch.arange(CONTEXT + 1)]
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
    (loss / WINDOW).backward()
    pending.microbatches += 1
    if pending.microbatches == WINDOW:
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["ema"].update_parameters(model)
        pending.microbatches = 0
    return loss.item()


def make_state(seed: int = 0) -> dict:
    torch.manual_seed(seed)
    model = Transformer()
    return {
        "model": model,
        "ema": AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
        "optimizer": relume.Build(make_optimizer),
        "scheduler": relume.Build(make_scheduler),
        "pending": Gradients(model),
        "sampler": torch.Generator().manual_seed(seed),
        "rng": relume.RNG(),
    }


def main(folder: Path, seed: int, kill_at: int | None) -> None:
    torch.set_num_threads(1)
    with relume.Run(folder, keep_last=2) as run:
        start, state = run.resume(make_state(seed))
        if start:
            print(f"  resumed at microbatch {start}, {state['pending'].microbatches} into a window")
        for done in range(start + 1, MICROBATCHES + 1):
            loss = learn(state)
            if done % SAVE_EVERY == 0:
                run.save(done, state, metrics={"loss": loss})
                print(f"  microbatch {done:3}  loss {loss:.6f}  saving", flush=True)
            if done == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    # The comparison goes through torch.save, so that relume is not its own judge.
    final = {name: state[name].state_dict() for name in ("model", "ema", "optimizer", "scheduler")}
    final["gradients"] = [parameter.grad for parameter in state["model"].parameters()]
    final["generators"] = [state["sampler"].get_state(), torch.get_rng_state()]
    torch.save(final, folder.with_suffix(".pt"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kill-at", type=int, help="send SIGKILL to itself after this microbatch")
    main(**vars(parser.parse_args()))
