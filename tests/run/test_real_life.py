"""One run lives through all that can happen to it, and ends as if nothing had."""

import io
import json
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from subprocess import PIPE

import relume
from exact_trees import assert_exact
from relume_tools._cli.application import main
from tools_support import contents

SUPPORT = Path(__file__).parents[1] / "support"
TOTAL = 60


@contextmanager
def job(folder, total, *options):
    """Give the process, and the step that it resumed from."""
    command = [sys.executable, "-m", "real_life_job", *map(str, [folder, total, *options])]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=SUPPORT) as process:
        try:
            yield process, int(process.stdout.readline().removeprefix("resumed"))
        finally:
            process.kill()


def command(*words):
    """Run a command in this process, which has imported Orbax already."""
    with redirect_stdout(io.StringIO()) as text:
        return main([*map(str, words)]), text.getvalue()


def test_a_run_is_taken_over_preempted_rewound_and_killed_and_ends_as_a_clean_one(folder):
    import jax
    import orbax.checkpoint as ocp

    from real_life_job import initial_state, train_step

    # The clean run. Its first ten steps are those of a job that still used Orbax.
    clean = initial_state()
    with ocp.CheckpointManager(folder) as manager:
        for step in range(1, TOTAL + 1):
            clean, _ = train_step(clean, 1.0)
            if step in (5, 10):
                manager.save(step, args=ocp.args.StandardSave(clean))
    by_orbax = contents(folder)

    with job(folder, TOTAL, "--pause", 17) as (process, start):
        assert start == 10 and process.stdout.readline() == "paused\n"
        process.send_signal(signal.SIGTERM)
        process.communicate("\n", timeout=300)
        assert process.returncode == 0

    # It diverges for more saves than `keep_last` keeps.
    with job(folder, 50, "--bad-batch", 27) as (process, start):
        assert start == 18 and process.wait(300) == 0
    code, text = command("stats", folder)
    assert code == 1 and "first NaN is at step 40, in opt_state" in text
    [advice] = [shlex.split(line) for line in text.splitlines() if "relume rewind" in line]
    assert command(*advice[1:])[0] == 0

    # The kill comes as the save of step 40 begins, over an abandoned step of that number.
    with job(folder, TOTAL, "--pause", 40) as (process, start):
        assert start == 25 and process.stdout.readline() == "paused\n"
        process.kill()
        assert process.wait(300) == -signal.SIGKILL

    with job(folder, TOTAL) as (process, start):
        assert start in (35, 40) and process.wait(300) == 0

    final = relume.restore(folder, initial_state())
    assert_exact(*(jax.device_get(jax.tree.leaves(state)) for state in (final, clean)))
    code, text = command("verify", folder, "--all", "--json")
    steps = [(step["step"], step["status"]) for step in json.loads(text)["steps"]]
    assert code == 0 and steps == [(step, "complete") for step in (5, 10, 50, 55, 60)]
    assert by_orbax.items() <= contents(folder).items()
