import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relume
from keras_support import sequential
from loopback import loopback_only

JOBS = Path(__file__).parents[2] / "support" / "tf_jobs.py"


def launch(job, folder, *prefix, **environment):
    command = [*prefix, sys.executable, JOBS, job, folder]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=380)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras_on_another_backend(tmp_path, backend):
    model = sequential()
    relume.save(tmp_path / "from_tf", {"model": model})
    launch("other_backend", tmp_path, KERAS_BACKEND=backend)
    back = relume.restore(tmp_path / "back", {"model": sequential()}, cast=True)["model"]
    assert all(map(np.array_equal, back.variables, model.variables))


def test_mirrored_strategy_and_logical_devices(tmp_path):
    launch("mirrored", tmp_path)


def test_multi_worker_mirrored_strategy(tmp_path):
    launch("workers", tmp_path, *loopback_only())
