"""Runs a test's function in a new interpreter, which is safe to fork, limit or interrupt."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

_CALL = """
import pickle, runpy, sys
file, name, arguments = pickle.load(sys.stdin.buffer)
sys.stdout.buffer.write(pickle.dumps(runpy.run_path(file)[name](*arguments)))
"""


def in_clean_process(function, *arguments):
    """Give the result of a function that is at the top level of its file."""
    search = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", _CALL],
        input=pickle.dumps((function.__code__.co_filename, function.__name__, arguments)),
        env=os.environ | {"PYTHONPATH": search, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)
