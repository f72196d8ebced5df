import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(("name", "stop"), [("keras_training.py", 4), ("progressive_keras.py", 6)])
def test_a_new_process_resumes_bit_for_bit(tmp_path, name, stop):
    train = runpy.run_path(str(EXAMPLES / name))["train"]
    unbroken = train(tmp_path / "unbroken")
    assert train(tmp_path / "broken", stop) != unbroken
    command = [sys.executable, EXAMPLES / name, tmp_path / "broken"]
    lines = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()
    assert lines[0].startswith(f"step {stop + 1}")
    assert lines[-1] == f"state {unbroken}"


def test_progressive_training_resumes_at_the_end_of_a_stage(tmp_path):
    train = runpy.run_path(str(EXAMPLES / "progressive_keras.py"))["train"]
    train(tmp_path / "broken", 4)
    assert train(tmp_path / "broken", 6) == train(tmp_path / "unbroken", 6)
