"""Puts relume and its peers through the same faults. It fails if relume breaks a promise."""

import argparse
import logging
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "support"))

from peers import PEERS

from fault_trials import Relume, failures, injection, make_state, power, processes, reuse

OURS = {"bit_flips": 1000, "kills": 200, "full_disks": 50, "races": 50}
THEIRS = {"bit_flips": 60, "kills": 20, "full_disks": 10, "races": 10}


def try_tool(make, trials, folder):
    """Run in a process of its own, which imports the tool once and forks for each trial."""
    # The peers log every fault at length. A fault of the trial itself comes back as text.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    try:
        tool = make()
        return {name: getattr(processes, name)(tool, folder, n) for name, n in trials.items()}
    except Exception as error:
        return f"not run: {error!r}"


def try_operations(folder):
    """Give the trials that need a view of each file operation, which only relume allows."""
    results = {}
    for overwrite, kind in ((False, "first save"), (True, "overwrite")):
        for fault in injection.FAULTS:
            outcomes = injection.failing_operations(
                folder, fault, overwrite=overwrite, nbytes=9 << 20
            )
            results.setdefault(f"{fault}, at each file operation", Counter()).update(outcomes)
        for locks in (True, False):
            name = f"two writers in each interleaving, {'with' if locks else 'without'} locks"
            outcomes = injection.interleavings(folder, overwrite=overwrite, locks=locks)
            results.setdefault(name, Counter()).update(outcomes)
        for ranks in (1, 2):
            outcomes = power.power_losses(folder, overwrite=overwrite, ranks=ranks, nbytes=300_000)
            results.setdefault(f"each state after a power loss, {kind}", Counter()).update(outcomes)
    results["a save with reuse: each of those faults, at each file operation"] = sum(
        (reuse.failing_operations(folder, fault) for fault in injection.FAULTS), Counter()
    )
    results["a save with reuse: each state after a power loss"] = reuse.power_losses(folder)
    results["a run with reuse: kills"] = reuse.kills(folder, OURS["kills"])
    return results


def describe(outcomes):
    counts = ", ".join(f"{n:,} {outcome}" for outcome, n in outcomes.most_common())
    return f"{outcomes.total():,}: {counts}"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[*PEERS])
    parser.add_argument("--folder", help="where to write; the default is the temporary folder")
    arguments, began = parser.parse_args(), time.perf_counter()
    logging.getLogger("relume").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch).resolve() / "trial"
        # One save here imports all that the forked trials need.
        Relume().save(folder, make_state(0, 64))
        print_row("Tool", *(name.replace("_", " ").capitalize() for name in OURS))
        print_row(*["---"] * (len(OURS) + 1))
        ours = {name: getattr(processes, name)(Relume(), folder, n) for name, n in OURS.items()}
        print_row("relume", *map(describe, ours.values()))
        for name in arguments.peers:
            with processes.child(
                lambda pipe, name=name: pipe.send(try_tool(PEERS[name], THEIRS, folder)), seconds=0
            ) as pipe:
                results = pipe.recv()
            print_row(name, *[results] if type(results) is str else map(describe, results.values()))
        print()
        print_row("Fault (relume only)", "Trials")
        print_row("---", "---")
        for name, outcomes in try_operations(folder).items():
            ours[name] = outcomes
            print_row(name, describe(outcomes))
    broken = sum(sum(failures(outcomes).values()) for outcomes in ours.values())
    trials = sum(outcomes.total() for outcomes in ours.values())
    print(
        f"\nrelume failed {broken} of {trials:,} trials; {time.perf_counter() - began:.0f} s in all"
    )
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
