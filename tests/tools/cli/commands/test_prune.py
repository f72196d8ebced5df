import relume
from run_support import DAMAGE, fill
from tools_support import contents

STEPS, LOSSES = [1, 2, 3, 4, 5, 6, 7], [9, 1, 8, 7, 6, 5, 4]


def test_prune_keeps_what_a_run_would_and_a_dry_run_changes_nothing(ok):
    fill("r", STEPS, LOSSES)
    rules = {"keep_last": 2, "keep_best": ("loss", "min", 1), "keep_every": 4}
    expected = fill("by run", STEPS, LOSSES, **rules).steps()
    command, before = "prune r --keep-last 2 --keep-best loss:min --keep-every 4", contents("r")
    assert "Would remove steps 1, 3, 5" in ok(*command.split(), "--dry-run").out
    assert contents("r") == before
    report = ok(*command.split(), "--json").json
    assert (report["removed"], report["bytes"]) == ([1, 3, 5], 2400)
    assert report["kept"] == expected == relume.Run("r").steps()
    assert "nothing to remove" in ok(*command.split()).out


def test_a_best_step_is_not_lost_to_a_typo_or_a_forgotten_rule(run, ok):
    fill("r", STEPS, LOSSES, keep_last=9, keep_best=("loss", "min", 1))
    assert "it has loss" in run("prune", "r", "--keep-best", "los:min").refusal()
    assert "step 2 is the run's best" in ok("prune", "r", "--keep-last", 1, "--dry-run").err


def test_the_last_sound_step_is_not_pruned_for_a_damaged_one(run, ok):
    fill("r", [1, 2, 3])
    DAMAGE["flipped data"]("r/step-3")
    assert "step-3" in run("prune", "r", "--keep-last", 1).refusal()
    assert relume.Run("r").steps() == [1, 2, 3]
    ok("rewind", "r", 2)
    assert ok("prune", "r", "--keep-last", 1, "--json").json["removed"] == [1]
