"""Real training with Adam of a stack of feed-forward blocks, as large as GPT-2 small.

In full its state is 1.49 GB. With LoRA, the weights are frozen and adapters of rank 8 train.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
import states
import torch

WIDTH, RANK, TOKENS = 768, 8, 64
SHAPES = [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)] * max(1, 26 // states.SHRINK)


def _weights(is_lora: bool) -> tuple[states.Arrays, states.Arrays]:
    """Give the frozen weights, and those that train."""

    def small(*shape: int) -> Any:
        return (states.random(shape) - 0.5) / shape[0]

    base = {f"w{i}": small(*shape) for i, shape in enumerate(SHAPES)}
    if not is_lora:
        return {}, base
    down = {f"a{i}": small(rows, RANK) for i, (rows, _) in enumerate(SHAPES)}
    return base, down | {f"b{i}": small(RANK, columns) for i, (_, columns) in enumerate(SHAPES)}


def _loss(weights: Any, x: Any, activation: Any) -> Any:
    def layer(i: int, x: Any) -> Any:
        y = x @ weights[f"w{i}"]
        return y + x @ weights[f"a{i}"] @ weights[f"b{i}"] if f"a{i}" in weights else y

    for i in range(0, len(SHAPES), 2):
        x = x + layer(i + 1, activation(layer(i, x)))
    return (x**2).mean()


class TorchLoop:
    def __init__(self, device: str, *, is_lora: bool) -> None:
        frozen, trained = _weights(is_lora)
        self.model = torch.nn.ParameterDict(
            {
                name: torch.nn.Parameter(torch.tensor(array, device=device), name in trained)
                for name, array in (frozen | trained).items()
            }
        )
        self.optimizer = torch.optim.Adam([self.model[name] for name in trained], 1e-5, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self._batch = torch.randn(TOKENS, WIDTH, device=device)

    def step(self) -> None:
        loss = _loss(self.model, self._batch, torch.tanh)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()

    def tensors(self) -> dict[str, torch.Tensor]:
        """Give the same state as the peers take it."""
        slots = self.optimizer.state_dict()["state"]
        flat = {f"{index}_{name}": x for index, own in slots.items() for name, x in own.items()}
        return self.model.state_dict() | flat


class JaxLoop:
    def __init__(self, *, is_lora: bool) -> None:
        frozen, trained = jax.tree.map(jnp.array, _weights(is_lora))
        adam, batch = optax.adam(1e-5), states.random((TOKENS, WIDTH))
        self.state = {"trained": trained, "optimizer": adam.init(trained)}
        self.state |= {"frozen": frozen} if frozen else {}

        @partial(jax.jit, donate_argnums=(0, 1))
        def step(trained: Any, optimizer: Any, frozen: Any) -> dict[str, Any]:
            gradients = jax.grad(lambda own: _loss(frozen | own, batch, jnp.tanh))(trained)
            updates, optimizer = adam.update(gradients, optimizer)
            return {"trained": optax.apply_updates(trained, updates), "optimizer": optimizer}

        self._step = step

    def step(self) -> None:
        state = self.state
        new = self._step(state["trained"], state["optimizer"], state.get("frozen", {}))
        self.state = state | jax.block_until_ready(new)
