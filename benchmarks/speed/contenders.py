"""relume and its peers, each doing the same work in the way that its own manual advises."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from states import Arrays

import relume
from relume_safetensors._formats.relume.buffers import window_buffer


@dataclass
class Contender:
    save: Callable[[Path], object]
    restore: Callable[[Path], object]
    """It must end in memory that the state owns."""
    scramble: Callable[[], object]
    values: Callable[[], dict[str, Any]] | None


def from_torch(arrays: Arrays, device: str) -> dict[str, Contender]:
    import safetensors.torch
    import torch
    import torch.distributed.checkpoint as dcp

    state = {name: torch.tensor(array, device=device) for name, array in arrays.items()}

    def copy_in(loaded: dict[str, torch.Tensor]) -> None:
        for name, tensor in loaded.items():
            state[name].copy_(tensor)

    def contender(save: Callable[[Path], object], load: Callable[[Path], object]) -> Contender:
        def restore(folder: Path) -> None:
            load(folder / "state")
            if device != "cpu":
                torch.cuda.synchronize()

        return Contender(
            lambda folder: save(folder / "state"),
            restore,
            lambda: [tensor.fill_(-1) for tensor in state.values()],
            lambda: {name: tensor.cpu() for name, tensor in state.items()},
        )

    return {
        "relume": contender(
            lambda path: relume.save(path, state), lambda path: relume.restore(path, state)
        ),
        "safetensors": contender(
            lambda path: safetensors.torch.save_file(state, path),
            lambda path: copy_in(safetensors.torch.load_file(path)),
        ),
        "torch.save": contender(
            lambda path: torch.save(state, path),
            lambda path: copy_in(torch.load(path, map_location="cpu", mmap=True)),
        ),
        "DCP": contender(
            lambda path: dcp.save(state, checkpoint_id=path, no_dist=True),
            lambda path: dcp.load(state, checkpoint_id=path, no_dist=True),
        ),
    }


def plain_copy(tensors: dict[str, Any], device: str) -> Callable[[], object]:
    """The unit of stalls: a copy on all cores into host memory that is ready."""
    import torch

    sources = list(tensors.values())
    copies = [torch.zeros(tensor.shape, pin_memory=device != "cpu") for tensor in sources]

    def copy_one(out: Any, tensor: Any) -> None:
        # torch's own threads spin while they wait, which would count as CPU time.
        np.copyto(out.numpy(), tensor.numpy()) if tensor.is_cpu else out.copy_(tensor)

    def copy() -> None:
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(copy_one, copies, sources))

    return copy


def from_jax(arrays: Arrays) -> dict[str, Contender]:
    import jax
    import orbax.checkpoint as ocp

    state = {name: jax.device_put(array.copy()) for name, array in arrays.items()}
    abstract = {
        name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        for name, array in state.items()
    }
    restored: dict[str, Any] = {}
    checkpointer = ocp.StandardCheckpointer()

    def save_orbax(path: Path, tree: object) -> None:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()

    def contender(save: Callable[..., object], restore: Callable[..., Any]) -> Contender:
        return Contender(
            lambda folder: save(folder / "state", state),
            lambda folder: restored.update(
                jax.block_until_ready(restore(folder / "state", dict(abstract)))
            ),
            restored.clear,
            lambda: restored,
        )

    return {
        "relume from JAX": contender(relume.save, relume.restore),
        "Orbax": contender(save_orbax, checkpointer.restore),
    }


def from_tensorflow(arrays: Arrays) -> dict[str, Contender]:
    import tensorflow as tf

    state = {name: tf.Variable(array) for name, array in arrays.items()}
    checkpoint = tf.train.Checkpoint(**state)

    def contender(save: Callable[[str], object], restore: Callable[[str], object]) -> Contender:
        return Contender(
            lambda folder: save(str(folder / "state")),
            lambda folder: restore(str(folder / "state")),
            lambda: [variable.assign(tf.fill(variable.shape, -1.0)) for variable in state.values()],
            lambda: state,
        )

    return {
        "relume from TF": contender(
            lambda path: relume.save(path, state), lambda path: relume.restore(path, state)
        ),
        "tf.train": contender(
            checkpoint.write, lambda path: checkpoint.read(path).assert_consumed()
        ),
    }


def raw_disk(arrays: Arrays) -> dict[str, Contender]:
    """The limit of the disk: as many bytes by direct I/O on 4 threads, from and to nowhere."""
    block, threads = 4 << 20, 4
    size = sum(array.nbytes for array in arrays.values())
    buffers = [window_buffer() for _ in range(threads)]
    for buffer in buffers:
        buffer[:] = np.random.default_rng(0).bytes(block)

    def sweep(folder: Path, flags: int, move: Callable[..., int]) -> None:
        descriptor = os.open(folder / "state", flags | os.O_DIRECT)
        if flags & os.O_CREAT:
            os.posix_fallocate(descriptor, 0, size)

        def share(thread: int) -> None:
            for start in range(thread * block, size, threads * block):
                move(descriptor, [buffers[thread]], start)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(share, range(threads)))
        os.close(descriptor)

    disk = Contender(
        lambda folder: sweep(folder, os.O_WRONLY | os.O_CREAT, os.pwritev),
        lambda folder: sweep(folder, os.O_RDONLY, os.preadv),
        lambda: None,
        None,
    )
    return {"the disk": disk}
