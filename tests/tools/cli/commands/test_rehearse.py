"""`relume rehearse` on small NumPy scripts. tests/zoo/test_scripts.py has those that use torch."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

SCRIPT = """
import itertools, os, subprocess, sys, time
import numpy as np
import relume

with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
np.random.seed(0)
state = {{"w": np.zeros(3), "rng": relume.RNG()}}
{before}
with relume.Run("runs/r", keep_last=1) as run:
    start, state = {resume}
    for step in {steps}:
        state["w"] += np.random.rand(3)
        {during}
        if step % 3 == 0:
            {save}
"""
PARTS = {
    "before": "",
    "resume": "run.resume(state)",
    "steps": "itertools.count(start + 1)",
    "during": "",
    "save": "run.save(step, state)",
}
# Its parent ends at once, and it has a session of its own.
DAEMON = """subprocess.run("setsid sleep 600 & echo $! >> pids", shell=True)"""
COMMAND = "runs/r", "--", sys.executable, "train.py"


def write(**parts):
    Path("train.py").write_text(SCRIPT.format(**PARTS | parts))


def survivors():
    ids = {int(line) for line in Path("pids").read_text().split()}
    processes = [process for process in psutil.process_iter(["status"]) if process.pid in ids]
    return [process for process in processes if process.info["status"] != psutil.STATUS_ZOMBIE]


@pytest.fixture
def rehearse(run):
    def rehearse(*options, **parts):
        write(**parts)
        result = run("rehearse", "--json", *options, *COMMAND)
        assert result.code == (0 if result.json["ok"] else 1)
        assert not survivors() and not Path("runs").exists()
        return result.json

    return rehearse


def test_a_script_that_prunes_saves_at_once_and_never_ends_passes(run):
    Path("runs/r").mkdir(parents=True)
    write(
        before=DAEMON,
        during='state["seen"] = time.time()',
        resume="run.resume(state | {'seen': 0.0})",
    )
    result = run("rehearse", *COMMAND)
    assert result.code == 0, result
    assert "restarted from step-3 and step-6" in result.out and "up to step-12" in result.out
    assert not survivors() and list(Path("runs/r").iterdir()) == []


def test_a_missing_rng_is_named_with_the_first_step_and_the_leaves(rehearse):
    report = rehearse(before='del state["rng"]')
    assert (report["outcome"], report["step"], [*report["differences"]]) == ("inexact", 6, ["w"])
    assert len(report["causes"]) == 1 and "relume.RNG()" in report["causes"][0]


def test_an_iterator_that_starts_again_is_named(rehearse):
    report = rehearse(before="batches = itertools.count()", during='state["w"] += next(batches)')
    assert len(report["causes"]) == 1 and "position in batches" in report["causes"][0]


def test_a_counter_with_the_name_of_a_time_is_told_from_times(rehearse):
    report = rehearse(
        "--saves=2",
        before="t = 0; state |= {'t': 0, 'times': []}",
        during="t += 1; state['t'] = t; state['times'].append(time.perf_counter())",
    )
    assert (report["outcome"], [*report["differences"]]) == ("inexact", ["t"])


def test_an_average_that_no_checkpoint_holds_is_named(rehearse):
    report = rehearse("--saves=2", before="ema = np.zeros(3)", during='ema += state["w"]')
    assert report["outcome"] == "inexact" and "weights in ema" in report["causes"][0]


@pytest.mark.parametrize("first", [1, 5], ids=["before the kill", "only after it"])
def test_unrepeatable_training_is_not_called_a_bad_resume(rehearse, first):
    report = rehearse(during=f'state["w"] += np.random.default_rng().random() * (step >= {first})')
    assert (report["outcome"], report["step"]) == ("unrepeatable", 3 if first == 1 else 6)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_script_that_never_resumes_is_noticed(rehearse, overwrite):
    save = f"run.save(step, state, overwrite={overwrite})"
    assert "never resumes" in rehearse("--saves=2", resume="0, state", save=save)["summary"]


def test_a_script_that_counts_from_zero_again_is_noticed(rehearse):
    report = rehearse(
        "--saves=2", steps="range(1, 9)", save="run.save(step, state, overwrite=True)"
    )
    assert "go on from the step" in report["causes"][0]


def test_a_script_that_saves_twice_and_resumes_from_one_path_passes(rehearse):
    report = rehearse(
        before='state["step"] = 0\nlast = "runs/r/last"',
        resume="0, relume.restore(last, state) if os.path.exists(last) else state",
        steps='range(state["step"] + 1, 10)',
        during='state["step"] = step',
        save="relume.save(f'runs/r/epoch={step}', state); relume.save(last, state, overwrite=True)",
    )
    assert report["ok"], report


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"steps": "range(1, 3)"}, "never saves"),
        ({"steps": "range(1, 4)"}, "saves only once"),
        ({"before": "sys.exit(3)"}, "exit code 3"),
        ({"before": "del os.environ['RELUME_PLUGINS']", "steps": "[3]"}, "no save was seen"),
        ({"during": "assert start == 0"}, "Restarted after step-3, the script failed"),
    ],
)
def test_a_script_that_cannot_be_judged_is_no_success(rehearse, parts, said):
    report = rehearse(**parts)
    assert report["outcome"] == "failed" and said in report["summary"]


def test_a_script_that_hangs_is_given_up(run):
    result = run("rehearse", "--timeout=0.2", "r", "--", "sleep", "600")
    assert result.code == 1 and "saved nothing" in result.out


def test_a_script_that_saves_into_another_run_is_stopped_before_it_writes(run):
    write()
    result = run("rehearse", "other", *COMMAND[1:])
    assert result.code == 1 and "which is not inside" in result.out
    assert not Path("runs/r/step-3").exists() and not survivors()


def test_the_output_of_a_script_stays_text(run):
    result = run("rehearse", "r", "--", "sh", "-c", r"printf '\033[31m[red]\377'; exit 1")
    assert result.code == 1 and r"\x1b[31m[red]" in result.out


def test_a_run_that_holds_anything_is_refused_and_untouched(run):
    write()
    Path("runs/r").mkdir(parents=True)
    Path("runs/r/.notes").write_text("mine")
    assert ".notes" in run("rehearse", *COMMAND).refusal(2)
    assert "not a folder" in run("rehearse", "runs/r/.notes", *COMMAND[1:]).refusal(2)
    assert Path("runs/r/.notes").read_text() == "mine" and not Path("pids").exists()


@pytest.mark.parametrize(
    "arguments",
    [["r"], ["r", "--", "no-such-program"], ["memory://r", "true"], ["r", "--saves=1", "true"]],
)
def test_wrong_usage_exits_with_2(run, arguments):
    run("rehearse", *arguments).refusal(2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_leaves_no_process_and_no_file(run, number):
    write(before=DAEMON, during="if step == 4: run.wait(); open('ready', 'w'); time.sleep(600)")
    with subprocess.Popen(
        [sys.executable, "-m", "relume_tools", "rehearse", *COMMAND],
        # A test that is run in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as rehearsal:
        while not Path("ready").exists():
            assert rehearsal.poll() is None
            time.sleep(0.05)
        rehearsal.send_signal(number)
    assert rehearsal.returncode == 128 + number
    assert not survivors() and not Path("runs").exists()
