"""Training time lost for each checkpoint: the stall, and how much slower the steps then run.

Training goes on until the checkpoint is durable. What is lost is the time from the call until then,
less that of as many undisturbed steps. Every contender saves the whole state.
"""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from statistics import median

import orbax.checkpoint as ocp
import safetensors.torch
import torch.distributed.checkpoint as dcp
from loops import JaxLoop, TorchLoop
from timing import Timings, emptied, sync

import relume

Start = Callable[[Path], Callable[[], object]]
"""Begins a checkpoint in an empty folder, and gives what waits until it is durable."""
WARM_UP = 2
UNDISTURBED_STEPS = 5


def measure(folder: Path, rounds: int, device: str) -> Timings:
    timings = Timings()
    for is_lora, kind in ((False, "full"), (True, "LoRA")):
        work = f"{kind}, time lost for a checkpoint"
        loop = TorchLoop(device, is_lora=is_lora)
        _compare(timings, work, loop, "relume", _torch_peers(loop), folder, rounds)
        if device == "cpu":
            loop = JaxLoop(is_lora=is_lora)
            _compare(timings, work, loop, "relume from JAX", _jax_peers(loop), folder, rounds)
    timings.show({"Orbax": "relume from JAX"})
    return timings


def _torch_peers(loop: TorchLoop) -> dict[str, Start]:
    def with_dcp(path: Path) -> Callable[[], object]:
        return dcp.async_save(loop.tensors(), checkpoint_id=path, no_dist=True).result

    def with_safetensors(path: Path) -> Callable[[], object]:
        safetensors.torch.save_file(loop.tensors(), path / "state")
        return lambda: sync(path)

    return {"DCP's async_save": with_dcp, "safetensors": with_safetensors}


def _jax_peers(loop: JaxLoop) -> dict[str, Start]:
    checkpointer = ocp.StandardCheckpointer()

    def with_orbax(path: Path) -> Callable[[], object]:
        checkpointer.save(path / "state", loop.state)
        return lambda: (checkpointer.wait_until_finished(), sync(path))

    return {"Orbax": with_orbax}


def _compare(
    timings: Timings,
    work: str,
    loop: TorchLoop | JaxLoop,
    ours: str,
    peers: dict[str, Start],
    folder: Path,
    rounds: int,
) -> None:
    steps = count()
    # Nothing is pruned in the timed part, since the peers remove nothing there either.
    with relume.Run(emptied(folder) / "run") as run:

        def with_relume(path: Path) -> Callable[[], object]:
            run.save(next(steps), loop.state)
            return run.wait

        for number in range(WARM_UP + rounds):
            for old in run.steps()[:-2]:
                shutil.rmtree(run.path(old))
            # A run's first two saves write everything. One is enough to warm a peer up.
            for name, start in ({ours: with_relume} | (peers if number else {})).items():
                lost = _lost(loop.step, start, emptied(folder / "other"))
                if number >= WARM_UP:
                    timings.seconds[work][name].append(lost)


def _lost(step: Callable[[], None], start: Start, path: Path) -> float:
    alone = []
    for _ in range(UNDISTURBED_STEPS):
        began = time.perf_counter()
        step()
        alone.append(time.perf_counter() - began)
    with ThreadPoolExecutor(1) as pool:
        began, done = time.perf_counter(), 0
        saving = pool.submit(start(path))
        while not (done and saving.done()):
            step()
            done += 1
        elapsed = time.perf_counter() - began
        saving.result()
    return elapsed - done * median(alone)
