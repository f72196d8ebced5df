import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import broken_backends

SUPPORT = Path(broken_backends.__file__).parents[1]


@pytest.fixture
def python_with(tmp_path):
    """Run Python in a folder of its own, with these broken backends installed."""

    def run(backends, *arguments):
        site = tempfile.mkdtemp(dir=tmp_path)
        path = os.pathsep.join(map(str, [broken_backends.install(Path(site), backends), SUPPORT]))
        return subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"PYTHONPATH": path},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run
