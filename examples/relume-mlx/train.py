"""Trains a small network. Kill it at any moment, and it goes on as if nothing had happened."""

import hashlib
import sys

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_flatten

import relume

STEPS = 40

mx.random.seed(0)
model = nn.Sequential(
    nn.Linear(4, 16), nn.BatchNorm(16), nn.relu, nn.Dropout(0.1), nn.Linear(16, 1)
)
optimizer = optimizers.AdamW(optimizers.cosine_decay(0.02, STEPS))
state = {"model": model, "optimizer": optimizer, "rng": relume.RNG()}


def loss(inputs):
    return nn.losses.mse_loss(model(inputs), mx.sin(inputs).sum(axis=1, keepdims=True))


with relume.Run(sys.argv[1], keep_last=2, every=10) as run:
    start, state = run.resume(state)
    for step in range(start, STEPS):
        value, gradients = nn.value_and_grad(model, loss)(mx.random.normal((32, 4)))
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)
        print(f"step {step + 1}: loss {value.item():.6f}", flush=True)
        if run.due(step + 1):
            run.save(step + 1, state)
        if run.stop_requested():
            break

weights = b"".join(np.array(weight).tobytes() for _, weight in tree_flatten(model.parameters()))
print("weights", hashlib.sha256(weights).hexdigest()[:16])
