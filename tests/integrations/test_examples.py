"""The trainers' example scripts run, and a second start finds nothing left to do."""

import runpy
import sys
from pathlib import Path

import pytest

import relume

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.filterwarnings("error::relume.InexactWarning")
@pytest.mark.parametrize(("name", "steps"), [("lightning_training", 12), ("keras_fit", 24)])
def test_an_example_ends_and_stays_ended(tmp_path, monkeypatch, name, steps):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
    for _ in range(2):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert relume.Run(tmp_path).latest() == steps
