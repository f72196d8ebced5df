"""The metadata path in a simulated job: one rank runs for real, among stand-ins for the rest.

Every rank holds a shard of each of 1,000 leaves. The stand-ins' messages and files are made by
the real code, which takes two private imports, and the time for that is left out.
"""

import time
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from timing import emptied

import relume
from relume._ranks.team import _Message
from relume.plugin import Array, Box, capture
from relume_safetensors._formats.relume.names import data_name
from relume_safetensors._formats.relume.writer import write_data

LEAVES, ROWS, COLUMNS = 1_000, 2, 4


class Shard(Array):
    distributed, role = True, "parameter"

    def __init__(self, rank: int, size: int, index: int) -> None:
        columns = COLUMNS + index % 16
        super().__init__((ROWS * size, columns), np.dtype(np.float32))
        self.boxes = [Box((ROWS * rank, 0), (ROWS, columns))]
        self.held = np.full((ROWS, columns), rank, np.float32)

    def get(self, box: Box) -> np.ndarray:
        return self.held[box.slices(self.boxes[0])]

    buffer = get


def _state(rank: int, size: int) -> dict[str, object]:
    model = {f"blocks.{index}.weight": Shard(rank, size, index) for index in range(LEAVES)}
    return {"model": model, "position": relume.PerRank(rank), "step": 1}


class Echo:
    """A group whose other ranks say whatever this one says."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.sent = rank, size, 0

    def all_gather(self, tag: str, data: bytes) -> list[bytes]:
        self.sent += len(data)
        return [data] * self.size


class FirstMessage(Echo):
    def all_gather(self, tag: str, data: bytes) -> list[bytes]:
        self.message = data
        raise relume.GroupError


class StandIns(Echo):
    def __init__(self, size: int, path: Path) -> None:
        super().__init__(0, size)
        self.path, self.seconds = path, 0.0

    def all_gather(self, tag: str, data: bytes) -> list[bytes]:
        began, gathered = time.perf_counter(), super().all_gather(tag, data)
        message = msgspec.msgpack.decode(data, type=_Message)
        if message.step == "begin":
            self.token = msgspec.msgpack.decode(message.payload)
        elif message.step == "written":
            gathered[1:] = map(self._write, range(1, self.size))
        elif message.step != "committed":
            gathered[1:] = map(self._offer, range(1, self.size))
        self.seconds += time.perf_counter() - began
        return gathered

    def _offer(self, rank: int) -> bytes:
        with suppress(relume.GroupError):
            relume.save(
                self.path, _state(rank, self.size), group=(group := FirstMessage(rank, self.size))
            )
        return group.message

    def _write(self, rank: int) -> bytes:
        stored = capture(_state(rank, self.size)).record.stored
        for leaf in stored:
            leaf.boxes = leaf.array.boxes
        written = write_data(
            relume.plugin.Location(self.path / data_name(self.token, rank)), stored
        )
        return msgspec.msgpack.encode(
            _Message("written", msgspec.Raw(msgspec.msgpack.encode(written)))
        )


def measure(folder: Path, rounds: int, device: str) -> None:
    print("\n ranks     shards  save plan s  sent KB  manifest MB  restore plan s")
    for size in (64, 256, 1_024):
        path, state = emptied(folder) / "state", _state(0, size)
        group, began = StandIns(size, path), time.perf_counter()
        relume.save(path, state, group=group)
        saving = time.perf_counter() - began - group.seconds

        rank = size // 2
        target, began = _state(rank, size), time.perf_counter()
        report = relume.check(path, target, group=Echo(rank, size))
        planning = time.perf_counter() - began
        shard = target["model"]["blocks.7.weight"]
        shard.held[...] = -1
        relume.restore(path, target, group=Echo(rank, size))
        if not report.ok or (shard.held != rank).any():
            raise SystemExit(f"rank {rank} restored wrong values\n{report}")
        manifest = (path / "manifest.json").stat().st_size / 1e6
        print(
            f"{size:>6}{size * LEAVES:>11,}{saving:>13.2f}{group.sent / 1e3:>9.0f}"
            f"{manifest:>13.1f}{planning:>16.2f}",
            flush=True,
        )
