from pathlib import Path

import relume
from run_support import fill, resumed
from tools_support import values, w


def test_every_command_passes_over_abandoned_steps_and_shows_them(run, ok):
    with relume.Run("r") as writer:
        for step in (1, 2, 3, 4):
            writer.save(step, {"model": {"w": w(step)}}, metrics={"loss": step})
    assert ok("rewind", "r", 2).out == "Abandoned steps 3, 4. r now resumes from step 2.\n"
    assert ok("ls", "r").out.splitlines()[-1].split() == ["4", "8", "B", "abandoned", "loss=4"]
    assert "the newest of 2 steps; abandoned: steps 3, 4" in ok("inspect", "r").out
    assert ok("inspect", "r", "--json").json["run"] == {"steps": [1, 2], "abandoned": [3, 4]}
    assert "step-4 (abandoned) is sound" in ok("verify", "r", "--all").out
    assert "Left out as abandoned: steps 3, 4" in ok("stats", "r").out
    ok("average", "r", "mean", "--last", 2)
    assert values("mean") == {"model/w": 1.5}
    assert "step 3 of r is abandoned" in run("average", "r", "no", "--steps", "2,3").refusal()


def test_a_rewind_needs_a_run_and_its_step_and_can_be_taken_back(run, ok):
    assert "no run folder" in run("rewind", "r", 0).refusal() and not Path("r").exists()
    fill("r", [1, 2])
    assert "no step 7" in run("rewind", "r", 7).refusal()
    assert "starts afresh" in ok("rewind", "r", 0).out
    for command in ("inspect", "verify", "stats"):
        run(command, "r").refusal()
    assert ok("rewind", "r", 2, "--json").json["steps"][-1] == resumed(relume.Run("r")) == 2
