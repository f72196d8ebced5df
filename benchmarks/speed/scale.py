"""How time and memory grow with the state. Each case runs in a process of its own, on Linux."""

import multiprocessing
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import states
from timing import emptied, evict, proc

import relume

MIB = 1 << 20


def measure(folder: Path, rounds: int, device: str) -> None:
    print(f"\n{'state':<34}{'save s':>8}{'+MiB':>7}{'restore s':>11}{'+MiB':>7}")
    cases = [(leaves, 4096) for leaves in (1_000, 10_000, 100_000)]
    cases += [(1, 1_500_000_000), *((leaves, 15_000_000) for leaves in (100, 300, 1_000))]
    for leaves, size in cases:
        label = f"{leaves:,} leaves, {leaves * size / 1e9:.3g} GB"
        if leaves * size > 0.8 * min(
            shutil.disk_usage(emptied(folder)).free, proc("MemAvailable", "meminfo") << 10
        ):
            print(f"  {label:<32}needs more disk or memory")
            continue
        (save, save_peak), (restore, restore_peak) = _apart(_blocking, folder, leaves, size)
        print(
            f"  {label:<32}{save:>8.2f}{save_peak:>7.0f}{restore:>11.2f}{restore_peak:>7.0f}",
            flush=True,
        )
    print(f"\nbackground saves take {_apart(_background, emptied(folder)):.2f} copies of the state")

    relume.save(path := emptied(folder) / "state", states.large())
    command, times = [Path(sys.executable).with_name("relume"), "inspect", path], []
    for _ in range(rounds):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    print(f"relume inspect on 1.49 GB takes {median(times):.2f} s")

    with relume.open(path) as checkpoint:
        checkpoint.read("weight_block0_norm1")
        before = proc("rchar", "self/io")
        leaf = checkpoint.read("mean_block5_norm1")
        read = proc("rchar", "self/io") - before
        print(f"reading one more leaf of {leaf.nbytes:,} bytes reads {read:,}")


def _apart(function: Callable[..., object], *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _cost(action: Callable[[], object]) -> tuple[float, float]:
    """Give the seconds, and the peak of resident memory above the start in MiB."""
    Path("/proc/self/clear_refs").write_text("5")
    before, began = proc("VmRSS"), time.perf_counter()
    action()
    return time.perf_counter() - began, (proc("VmHWM") - before) / 1024


def _blocking(folder: Path, leaves: int, size: int) -> list[tuple[float, float]]:
    import torch

    state = {f"leaf{index}": torch.full((size // 4,), float(index)) for index in range(leaves)}
    saved = _cost(lambda: relume.save(folder / "state", state))
    evict(folder)
    return [saved, _cost(lambda: relume.restore(folder / "state", state))]


def _background(folder: Path) -> float:
    state = states.large()
    with relume.Run(folder, keep_last=1) as run:
        _, peak = _cost(lambda: ([run.save(step, state) for step in range(4)], run.wait()))
    return peak * MIB / sum(array.nbytes for array in state.values())
