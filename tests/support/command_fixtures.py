"""Fixtures that run a command in this process."""

import json
from dataclasses import dataclass

import pytest

from relume_tools._cli import main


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
