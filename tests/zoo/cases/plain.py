"""The frameworks' own objects, with no other library."""

import torch

import relume
from zoo_cases import Case


def make_torch():
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": relume.RNG()}


def step_torch(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(6, 4)).square().mean().backward()
    state["optimizer"].step()
    state["scheduler"].step()


CASES = [
    Case("torch", "`AdamW` and `OneCycleLR`, with BatchNorm and dropout", make_torch, step_torch)
]
