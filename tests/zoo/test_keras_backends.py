"""Keras's `fit` on each backend, killed twice in mid-epoch and crashed with other kinds of data."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RUNS = Path(__file__).parents[1] / "support" / "keras_runs.py"
DATA = {"tensorflow": [], "jax": ["unknown length"], "torch": ["DataLoader", "unknown length"]}


@pytest.mark.parametrize("backend", DATA)
def test_a_killed_fit_ends_as_an_unbroken_one(tmp_path, backend):
    command = [sys.executable, RUNS, tmp_path, *DATA[backend]]
    environment = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
