"""A run that was saved on the oldest frameworks goes on with the newest, and the reverse."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import relume

SCRIPT = Path(__file__).with_name("trainings.py")
CHECKOUT = SCRIPT.parents[2]
OLDEST = CHECKOUT / ".venv-oldest/bin/python"


def arrays(path):
    with relume.open(path) as checkpoint:
        leaves = checkpoint.record.stored
        return {leaf.name: (leaf.dtype, leaf.shape, leaf.read().tobytes()) for leaf in leaves}


@pytest.mark.parametrize(
    ("first", "second"), [(OLDEST, sys.executable), (sys.executable, OLDEST)], ids=["up", "down"]
)
def test_a_run_moves_between_versions(tmp_path, subtests, first, second):
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT / "tests/support")}
    for python, side in [(first, "begin"), (second, "resume")]:
        subprocess.run([python, SCRIPT, side, tmp_path], env=environment, check=True)

    folders = sorted(tmp_path.iterdir())
    assert folders
    for folder in folders:
        with subtests.test(folder.name):
            assert arrays(folder / "restored") == arrays(folder / "saved")
            # The values are exact, but another release's kernels round differently.
            unbroken = json.loads((folder / "begin.json").read_text())
            resumed = json.loads((folder / "resume.json").read_text())
            assert resumed == pytest.approx(unbroken, rel=1e-4)
