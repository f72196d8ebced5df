from pathlib import Path

import relume
from run_support import adapted


def test_ls_shows_the_best_and_the_incomplete(ok, history):
    assert [line.split() for line in ok("ls", "r").out.splitlines()[1:]] == [
        ["2", "8.1", "kB", "complete", "loss=0.5"],
        ["9", "8.1", "kB", "complete,", "best", "loss=0.25"],
        ["10", "8.1", "kB", "complete", "loss=nan"],
        ["11", "-", "incomplete"],
    ]
    report = ok("ls", "r", "--json").json
    assert (report["best"], report["steps"][0]["bytes"]) == (9, 8128)


def test_ls_shows_what_each_step_added(ok):
    with relume.Run("shared", keep_last=3) as run:
        for step in range(1, 6):
            run.save(step, adapted(step))
    assert [line.split() for line in ok("ls", "shared").out.splitlines()] == [
        ["step", "size", "added", "status", "metrics"],
        ["3", "1.1", "MB", "1.1", "MB", "complete"],
        ["4", "1.1", "MB", "1.1", "MB", "complete"],
        ["5", "1.1", "MB", "10.2", "kB", "complete"],
    ]
    assert ok("ls", "shared", "--json").json["steps"][2]["added"] == 1280 * 8 + 8


def test_ls_refuses_what_is_no_run(run, history):
    assert "no run folder" in run("ls", "missing").refusal()
    assert "relume inspect" in run("ls", "r/step-2").refusal()
    assert not Path("missing").exists()
