import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import relume
from relume_tools._cli import main
from tools_support import state


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def refusal(self, code=1):
        """Give the message of a command that stopped with one line."""
        assert self.code == code, self
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self
        return self.err


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def ok(run):
    def ok(*arguments):
        result = run(*arguments)
        assert result.code == 0, result
        return result

    return ok


@pytest.fixture
def history(run):
    with relume.Run("r", keep_best=("loss", "min", 1), keep_last=5) as writer:
        for step, loss in [(2, 0.5), (9, 0.25), (10, float("nan"))]:
            writer.save(step, state(step), metrics={"loss": loss})
    shutil.copytree("r/step-10", "r/step-11")
    Path("r/step-11/manifest.json").unlink()
