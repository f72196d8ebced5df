"""Measures the suite: has mutmut change the example backends, and lists the changes that pass.

A kit is left alone, since it is a part of the test. `equivalent.txt` lists the survivors that were
found to change no behaviour, each under a line that says why.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, suppress
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from relume_conformance._harness.disk import stop_waiting_for_syncs
from relume_conformance._harness.generation import ignore_local_constants
from relume_conformance._runner.plan import MIN_EXAMPLES, plan
from relume_conformance._runner.serve import run_task

HERE = Path(__file__).resolve().parent
BACKENDS = ("hdf5", "mlx")
PACKAGES = {
    name: HERE.parent / "examples" / f"relume-{name}" / f"relume_{name}" for name in BACKENDS
}
GOAL = 0.9


class Mutant(NamedTuple):
    """One file of an example backend, with one change in its code."""

    backend: str
    file: Path
    code: str

    def __str__(self) -> str:
        pairs = zip(self.file.read_text().splitlines(), self.code.splitlines(), strict=False)
        old, new = next((old, new) for old, new in pairs if old != new)
        return f"{self.backend}/{self.file.name}: {old.strip()} => {new.strip()}"


def mutants() -> Iterator[Mutant]:
    # mutmut reads its settings from the present folder, and looks there for a source folder.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("src").mkdir()
        from mutmut.mutation.file_mutation import create_mutations, deep_replace

        for backend, package in PACKAGES.items():
            for file in sorted(set(package.glob("*.py")) - {package / "_kit.py"}):
                module, mutations, *_ = create_mutations(file.name, file.read_text())
                for mutation in mutations:
                    changed = deep_replace(module, mutation.original_node, mutation.mutated_node)
                    yield Mutant(backend, file, changed.code)


def first_failure(mutant: Mutant) -> str | None:
    """Give the number of the first clause that a mutant fails, or crashes in.

    Most fail at once, so a fork of this process saves them the cost of starting another.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as site:
        package = shutil.copytree(mutant.file.parent, Path(site, mutant.file.parent.name))
        (package / mutant.file.name).write_text(mutant.code)
        child = get_context("fork").Process(target=_run_clauses, args=(mutant.backend, Path(site)))
        child.start()
        child.join()
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        return Path(site, "clause").read_text() or None


def _run_clauses(backend: str, site: Path) -> None:
    """Keep the number of the clause that is under way in a file, and empty it if all pass."""
    os.setsid()
    os.dup2(os.open(site / "output", os.O_WRONLY | os.O_CREAT), 2)
    sys.path.insert(0, str(site))
    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), TMPDIR=str(site))
    os.chdir(site)
    tempfile.tempdir = None
    (site / "clause").write_text("start")
    # The clauses on the plugin as a whole are slow, and seldom the only ones to fail.
    for task in sorted(plan(backend, None, MIN_EXAMPLES), key=lambda task: task.role == "plugin"):
        (site / "clause").write_text(task.clause)
        if run_task(replace(task, shrinks=False), site).failed:
            os._exit(0)
    (site / "clause").write_text("")
    os._exit(0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="try only so many, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="the seed of that draw")
    parser.add_argument("--only", default="", help="try only those whose line has this text")
    options = parser.parse_args()
    ignore_local_constants()
    stop_waiting_for_syncs()
    for backend, package in PACKAGES.items():
        file = package / "plugin.py"
        if clause := first_failure(Mutant(backend, file, file.read_text())):
            sys.exit(f"{backend} fails {clause} with no mutation")

    every = [mutant for mutant in mutants() if options.only in str(mutant)]
    random.Random(options.seed).shuffle(every)
    equivalent = set((HERE / "equivalent.txt").read_text().splitlines())
    chosen, survivors = every[: options.sample], []
    for mutant in chosen:
        clause = first_failure(mutant)
        print(f"{clause or 'passes':<7}{mutant}", flush=True)
        if not clause:
            survivors.append(str(mutant))
    missed = sorted(line for line in survivors if line not in equivalent)
    caught = len(chosen) - len(survivors)
    share = caught / max(1, caught + len(missed))
    print("\nSurvivors that are not known to be equivalent:", *missed, sep="\n  ")
    print(
        f"{len(chosen)} of {len(every)} mutants: {caught} caught, {len(missed)} missed, "
        f"{len(survivors) - len(missed)} equivalent; {share:.0%} of the rest were caught"
    )
    return 0 if share >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
