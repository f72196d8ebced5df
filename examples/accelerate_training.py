"""An Accelerate loop that can be killed at any batch: `python accelerate_training.py FOLDER`."""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import relume

torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 1))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), DataLoader(torch.randn(64, 8), 8, shuffle=True)
)

with relume.Run(sys.argv[1], every=5, keep_last=2) as run:
    step, state = run.resume({"accelerator": accelerator, "epoch": 0})
    while state["epoch"] < 3:
        for batch in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            step += 1
            if run.due(step):
                run.save(step, state)
            if run.stop_requested():
                sys.exit()
        state["epoch"] += 1

accelerator.print(f"step {step}: loss {loss.item()!r}")
