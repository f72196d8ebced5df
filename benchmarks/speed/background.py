"""What a background save costs the training that goes on, and what a verified resume costs."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import jax
import orbax.checkpoint as ocp
import states
import torch
import torch.distributed.checkpoint as dcp
from timing import Timings, emptied, evict, sync

import relume

STALL, RESUME = "1.49 GB, stall of a background save", "1.49 GB, cold resume"


def measure(folder: Path, rounds: int, device: str) -> Timings:
    arrays = states.large()
    state = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    tree = {name: jax.device_put(array) for name, array in arrays.items()}
    copies = [torch.zeros(tensor.shape, pin_memory=device != "cpu") for tensor in state.values()]
    timings, orbax, pending = Timings(), ocp.StandardCheckpointer(), []
    emptied(folder)
    with (
        relume.Run(folder / "torch", keep_last=1) as run,
        relume.Run(folder / "jax", keep_last=1) as jax_run,
        ThreadPoolExecutor(2) as pool,
    ):
        other = folder / "other"
        stalls = {
            "relume": (lambda: run.save(step, state), run.wait),
            "a copy into reused buffers": (
                lambda: list(pool.map(torch.Tensor.copy_, copies, state.values())),
                lambda: None,
            ),
            "DCP": (
                lambda: pending.append(
                    dcp.async_save(state, checkpoint_id=other / "s", no_dist=True)
                ),
                lambda: pending.pop().result(),
            ),
            "relume from JAX": (lambda: jax_run.save(step, tree), jax_run.wait),
            "Orbax": (lambda: orbax.save(other / "s", tree), orbax.wait_until_finished),
        }
        for step in range(rounds + 1):
            for name, (start, wait) in stalls.items():
                emptied(other)
                # The first save allocates the buffers, and is not counted.
                (timings if step else Timings()).time(STALL, name, start)
                wait()

        dcp.save(state, checkpoint_id=emptied(other), no_dist=True)
        sync(other)
        for _ in range(rounds):
            evict(folder)
            timings.time(RESUME, "relume", lambda: run.resume(state))
            timings.time(RESUME, "DCP", lambda: dcp.load(state, checkpoint_id=other, no_dist=True))
        timings.show({"Orbax": "relume from JAX"})
        _overlap(run, state, rounds, device)
    return timings


def _overlap(run: relume.Run, state: dict[str, torch.Tensor], rounds: int, device: str) -> None:
    model = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, device=device)
    optimizer, batch = (
        torch.optim.AdamW(model.parameters()),
        torch.randn(8, 128, 256, device=device),
    )

    def step() -> tuple[float, float]:
        began = time.perf_counter()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return began, time.perf_counter() - began

    alone, during = [], []
    for _ in range(rounds):
        alone += [step()[1] for _ in range(30)][10:]
        run.save(number := run.steps()[-1] + 1, state)
        while number not in run.steps():
            during.append(step()[1])
        run.wait()
    lost = (sum(during) - len(during) * mean(alone)) / rounds
    print(
        f"\ntraining steps of {mean(alone) * 1e3:.0f} ms take {mean(during) / mean(alone):.2f}x as "
        f"long while a save is in flight, which loses {lost:.2f} s for each save"
    )
