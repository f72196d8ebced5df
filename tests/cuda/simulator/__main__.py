"""Run Python on the simulated runtime: `python tests/cuda/simulator (SCRIPT | -m MODULE) ...`.

`make cuda` puts the CUDA build of torch in build/cuda, which then hides the installed one.
"""

import os
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = HERE.parents[2] / "build" / "cuda"


def start_again_on_the_runtime():
    from simulator.libraries import build

    runtime = build(PACKAGES)
    _put_first("LD_PRELOAD", runtime)
    _put_first("LD_LIBRARY_PATH", runtime.parent)
    _put_first("PYTHONPATH", PACKAGES, HERE.parent)
    os.environ["RELUME_TEST_SIMULATOR"] = str(HERE)
    os.execv(sys.executable, sys.orig_argv)


def _put_first(variable, *paths):
    entries = [*map(str, paths), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, entries))


def run(arguments):
    from simulator import kernels

    kernels.install()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


sys.path[0] = str(HERE.parent)
if "RELUME_TEST_SIMULATOR" not in os.environ:
    start_again_on_the_runtime()
run(sys.argv[1:])
