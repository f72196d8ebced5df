"""States and files that the tests of several commands share."""

import contextlib
import os
import pickle
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import relume

MIB = 1 << 20


def state(step=7):
    embed = np.full((100, 20), step, np.float32)
    model = {"embed": embed, "blocks.0.w": np.ones(3), "blocks.1.w": np.ones(5), "head": embed}
    return {"model": model, "optimizer": {"mu": np.zeros(8)}, "step": step}


def bulky(mebibytes):
    return {"w": np.arange(mebibytes * MIB // 8)}


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def data_file(path):
    return next(Path(path).glob("*.safetensors"))


def w(value):
    return np.full(2, value, np.float32)


def values(path):
    with relume.open(path) as checkpoint:
        found = checkpoint.record.leaves
        return {name: leaf.read().flat[0].item() for name, leaf in found.items()}


def training_state():
    tied = w(1)
    return {
        "model": {"a.w": tied, "b.w": tied, "ids": np.arange(2)},
        "opt_state": {"mu": {"a.w": w(2)}, "count": np.array(3.0)},
        "rng": np.array([0.5, 0.25]),
        "lr": np.array(0.1),
        "step": 5,
    }


def dump(state, path="weights/checkpoint.pkl"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(pickle.dumps(state))


def peak_memory(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def on_a_terminal(*arguments, columns=80):
    pty = pytest.importorskip("pty")
    reader, writer = pty.openpty()
    environment = os.environ | {
        "COLUMNS": str(columns),
        "TERM": "xterm",
        "PYTHONIOENCODING": "utf-8",
    }
    command = [sys.executable, "-m", "relume_tools", *arguments]
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment):
        os.close(writer)
        output = b""
        with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                output += chunk
    return output.decode()


def screen_lines(output):
    """Give a terminal's lines without their colours, and without the progress bars."""
    lines = []
    for line in output.split("\r\n"):
        # The cursor goes up to erase a bar.
        del lines[len(lines) - line.count("\x1b[1A") :]
        lines.append(re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", line.rpartition("\r")[2]))
    return lines
