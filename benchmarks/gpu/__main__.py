"""Runs the `gpu` tests, and times relume beside DCP and Orbax, in under 8 minutes.

It takes the torch and JAX that are installed, and relume from this checkout. It installs nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CARRIED = ROOT / "build" / "gpu"
NEEDED = [
    *("fsspec", "ml_dtypes", "msgspec", "numpy", "pluggy", "psutil", "xxhash"),
    *("hypothesis", "pytest"),
]
TESTS = {
    "torch": [
        "backends/torch/framework/test_cuda.py",
        "backends/torch/framework/test_cuda_ranks.py",
    ],
    "jax": ["backends/jax/framework/test_transfers.py"],
}
SECONDS_FOR_EACH = 115
"""Of the four parts."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--shrink", type=int, default=1, help="divides the state and the loop")
    arguments = parser.parse_args()
    sys.path.append(str(CARRIED))
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(
            f"this needs {' '.join(missing)}. Where there is a network, run this, and bring the "
            f"folder:\n  pip install --target build/gpu --only-binary :all: --python-version "
            f"{sys.version_info.major}.{sys.version_info.minor} {' '.join(missing)}"
        )
    frameworks = [name for name in TESTS if find_spec(name)]
    if not frameworks:
        sys.exit("this needs torch or JAX")
    _use_the_checkout()
    outcomes = {}
    for name in frameworks:
        tests = [ROOT / "tests" / file for file in TESTS[name]]
        outcomes[f"tests of {name}"] = _run("-m", "pytest", "-q", "-rs", "-m", "gpu", *tests)
        with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.folder) as scratch:
            folder, script = Path(scratch).resolve(), HERE / f"on_{name}.py"
            outcomes[f"timings of {name}"] = _run(script, folder, arguments.shrink)
    print("", *(f"{part}: {outcome}" for part, outcome in outcomes.items()), sep="\n")
    sys.exit(set(outcomes.values()) != {"done"})


def _use_the_checkout() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    paths = [*((ROOT / package).parent for package in packages), HERE, HERE.with_name("speed")]
    paths += [*filter(None, [os.environ.get("PYTHONPATH")]), CARRIED]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    if not entry_points(group="relume.backends"):
        plugins = project["project"]["entry-points"]["relume.backends"]
        os.environ["RELUME_PLUGINS"] = ",".join(plugins.values())
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def _run(*arguments: object) -> str:
    """Each framework has processes of its own, since neither gives device memory back."""
    simulator = filter(None, [os.environ.get("RELUME_TEST_SIMULATOR")])
    command = [sys.executable, *simulator, *map(str, arguments)]
    try:
        failed = subprocess.run(command, cwd=ROOT, timeout=SECONDS_FOR_EACH).returncode
    except subprocess.TimeoutExpired:
        return f"stopped after {SECONDS_FOR_EACH} s"
    return "failed" if failed else "done"


if __name__ == "__main__":
    main()
