"""Real processes: killed at random, and training together."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import relume
import run_training
from exact_trees import assert_exact


@contextmanager
def launched(*arguments):
    command = [sys.executable, "-W", "error::UserWarning", run_training.__file__]
    command += map(str, arguments)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_thirty_kills_change_nothing(folder, tmp_path):
    with launched("train_and_kill", folder, 30) as process:
        starts = [int(line) for line in process.communicate(timeout=300)[0].split()]
    assert process.returncode == 0 and len(starts) == 30
    assert starts == sorted(starts) and starts[-1] >= 5

    total = relume.Run(folder).steps()[-1] + 3
    for place in (folder, tmp_path / "unbroken"):
        run_training.train(place, total)
    killed, unbroken = relume.Run(folder), relume.Run(tmp_path / "unbroken")
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "unbroken"))
    for step in unbroken.steps():
        found, expected = (relume.load(run.path(step)) for run in (killed, unbroken))
        assert_exact(found, expected)


def test_ranks_save_back_to_back_among_collectives_and_stop_together(folder):
    with ExitStack() as stack:
        ranks = [stack.enter_context(launched("train_with_collectives", folder, r)) for r in (0, 1)]
        printed = [rank.communicate(timeout=300)[0] for rank in ranks]
    assert printed == ["12 12 0 True\n", "12 12 1 True\n"]
    assert relume.Run(folder).steps() == [1, 12]
