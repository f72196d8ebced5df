import shutil
from pathlib import Path

import pytest

import relume
from command_fixtures import ok, run  # noqa: F401
from tools_support import state


@pytest.fixture
def history(run):  # noqa: F811
    with relume.Run("r", keep_best=("loss", "min", 1), keep_last=5) as writer:
        for step, loss in [(2, 0.5), (9, 0.25), (10, float("nan"))]:
            writer.save(step, state(step), metrics={"loss": loss})
    shutil.copytree("r/step-10", "r/step-11")
    Path("r/step-11/manifest.json").unlink()
