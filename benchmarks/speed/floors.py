"""The barest loops that do the work which relume cannot avoid."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contenders import Contender
from states import Arrays
from xxhash import xxh3_64_digest

import relume
from relume.plugin import run_in_threads

READ_AND_HASH = "a bare read and hash"
CHECK_AND_READ = "relume.check, and that read"
_SLICE = 512 << 10
"""What is read in one call is still in the CPU's cache when it is hashed."""


def _slices(tensors: dict[str, Any]) -> list[np.ndarray]:
    flat = (tensor.detach().numpy().reshape(-1).view(np.uint8) for tensor in tensors.values())
    return [own[start : start + _SLICE] for own in flat for start in range(0, len(own), _SLICE)]


def read_and_hash(arrays: Arrays) -> dict[str, Contender]:
    """A verified restore into torch, from a file that holds the bytes and nothing else.

    The second contender first makes the checks that must pass before a target is changed.
    """
    state = {name: torch.tensor(array) for name, array in arrays.items()}

    def save(folder: Path) -> None:
        with (folder / "state").open("wb") as file:
            file.writelines(_slices(state))

    def restore(folder: Path) -> None:
        reads: dict[int, tuple[int, list[np.ndarray]]] = {}
        position = 0
        for part in _slices(state):
            reads.setdefault(position // _SLICE, (position, []))[1].append(part)
            position += len(part)

        def read(task: tuple[int, list[np.ndarray]]) -> None:
            start, parts = task
            os.preadv(file.fileno(), parts, start)
            list(map(xxh3_64_digest, parts))

        with (folder / "state").open("rb") as file:
            run_in_threads(read, list(reads.values()), len(os.sched_getaffinity(0)))

    def scramble() -> None:
        torch._foreach_zero_(list(state.values()))

    def save_both(folder: Path) -> None:
        save(folder)
        relume.save(folder / "checked", state)

    def check_and_restore(folder: Path) -> None:
        assert relume.check(folder / "checked", state).ok
        restore(folder)

    return {
        READ_AND_HASH: Contender(save, restore, scramble, lambda: state),
        CHECK_AND_READ: Contender(save_both, check_and_restore, scramble, lambda: state),
    }


def look_and_copy(tensors: dict[str, Any]) -> Callable[[], object]:
    """A steady stall: see that no tensor has another form, and copy each to a ready block."""

    def forms() -> list[object]:
        return [
            (x.data_ptr(), x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
            for x in tensors.values()
        ]

    known, block = forms(), np.ones(sum(x.nbytes for x in tensors.values()), np.uint8)

    def stall() -> None:
        assert forms() == known
        address = block.ctypes.data
        for tensor in tensors.values():
            ctypes.memmove(address, tensor.data_ptr(), tensor.nbytes)
            address += tensor.nbytes

    return stall
