"""Rolling back: `rewind`, `resume(step=)`, `latest`, and `prune` by itself."""

import os
import shutil
from contextlib import contextmanager
from math import inf, nan
from pkgutil import resolve_name
from unittest import mock

import pytest

import relume
from exact_trees import files_in
from relume.plugin import Location
from run_support import DAMAGE, fill, full_disk, leave_debris, resumed, state_of
from thread_ranks import Job

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["disk", "store"])
def place(request, folder):
    return folder if request.param == "disk" else f"memory:/{folder}"


def statuses(place):
    return {entry.step: entry.status for entry in relume.Run(place).history()}


def test_a_rewind_survives_a_restart_and_its_steps_go_once_the_new_line_is_long_enough(place):
    assert fill(place, [300, 400, 500], keep_last=3).rewind(300) == [400, 500]
    run = relume.Run(place)
    assert (run.steps(), run.latest(), resumed(run)) == ([300], 300, 300)
    fill(place, [310, 320], keep_last=3)
    assert statuses(place) == dict.fromkeys([300, 310, 320], "complete") | dict.fromkeys(
        [400, 500], "abandoned"
    )
    fill(place, [330], keep_last=3)
    assert Location(place).listing() == ["step-310", "step-320", "step-330"]


@pytest.mark.parametrize("named", [False, True])
def test_the_refusal_advises_the_rewind_that_works(place, named):
    run, step = fill(place, [300, 400, 500], keep_last=3), 410 if named else 310
    run.resume(state_of(0), step=300) if named else relume.restore(run.path(300), state_of(0))
    with pytest.raises(relume.ExistsError, match=r"run\.rewind\(300\)"):
        run.save(step, state_of(step))
    run.rewind(300)
    run.save(step, state_of(step))
    assert resumed(run) == step and run.steps() == [300, step]


def test_overwriting_warns_only_below_the_newest_step(folder):
    with fill(folder, [1, 3]) as run:
        run.save(3, state_of(3), overwrite=True)
        with pytest.warns(relume.InexactWarning, match=r"rewind\(1\)"):
            run.save(2, state_of(2), overwrite=True)


def test_a_save_takes_an_abandoned_number(place):
    with fill(place, [1, 2, 3]) as run:
        run.rewind(1)
        run.save(2, state_of(20))
    assert statuses(place) == {1: "complete", 2: "complete", 3: "abandoned"}
    assert relume.Run(place).resume(state_of(0))[1]["n"] == 20


def test_a_failed_save_leaves_the_number_abandoned(folder):
    run = fill(folder, [1, 2], background=False)
    run.rewind(1)
    with full_disk(), pytest.raises(OSError):
        run.save(2, state_of(20))
    assert statuses(folder) == {1: "complete", 2: "abandoned"} and resumed(run) == 1


def test_an_abandoned_step_counts_towards_no_rule(place):
    options = {"keep_last": 1, "keep_every": 10, "keep_best": ("loss", "min", 1)}
    run = fill(place, [1, 10], [5, 0], keep_last=2)
    run.rewind(1)
    assert [entry.step for entry in relume.Run(place, **options).history() if entry.best] == [1]
    fill(place, [2], [6], **options)
    assert statuses(place) == {1: "complete", 2: "complete"}


def test_with_no_rule_an_abandoned_step_stays_and_can_be_gone_back_to(place):
    run = fill(place, [1, 5, 6])
    run.rewind(1)
    fill(place, [2, 7])
    assert run.resume(state_of(0), step=6)[1]["n"] == 6
    assert run.rewind(5) == [7] and run.steps() == [1, 2, 5]


def test_rewinding_to_the_start_and_to_the_newest(folder):
    assert relume.Run(folder).rewind(0) == [] and not folder.exists()
    run = fill(folder, [1, 2])
    before = files_in(folder)
    assert run.rewind(2) == [] and files_in(folder) == before
    assert run.rewind(0) == [1, 2] and resumed(run) == 0 and run.latest() is None


def test_a_step_that_is_missing_or_damaged_is_an_error_and_nothing_changes(folder):
    run = fill(folder, [1, 2, 3])
    DAMAGE["flipped manifest"](run.path(2))
    before = files_in(folder)
    for call in (run.rewind, lambda step: run.resume(state_of(0), step=step)):
        with pytest.raises(relume.NotFoundError, match="no step 7; name one of 3, 2, 1"):
            call(7)
        with pytest.raises(relume.CorruptError, match="step-2"):
            call(2)
    assert run.resume(state_of(0), step=1)[0] == 1 and files_in(folder) == before


def test_a_rewind_moves_with_its_folder_and_a_damaged_record_is_not_guessed_at(folder, tmp_path):
    fill(folder, [1, 2]).rewind(1)
    run = relume.Run(shutil.copytree(folder, tmp_path / "copy"))
    assert resumed(run) == 1
    (tmp_path / "copy/relume-rewind.json").write_text("{")
    with pytest.raises(relume.CorruptError, match="delete it, and rewind again"):
        resumed(run)
    (tmp_path / "copy/relume-rewind.json").unlink()
    assert run.rewind(1) == [2] and resumed(run) == 1


def test_taking_the_number_of_a_link_leaves_what_it_led_to(folder, tmp_path):
    run, other = fill(folder, [1]), fill(tmp_path / "other", [2])
    os.symlink(other.path(2), run.path(2))
    run.rewind(1)
    with run, pytest.warns(UserWarning, match="moves to"):
        run.save(2, state_of(20))
    assert resumed(other) == 2 and relume.load(run.path(2))["n"] == 20


def test_ranks_rewind_together(folder):
    def work(rank, group):
        with fill(folder, [1, 2, 3], group=group) as run:
            abandoned = run.rewind(1)
            run.save(2, state_of(2))
            return abandoned, resumed(run), run.resume(state_of(0), step=3)[0]

    assert Job(2).run(work) == [([2, 3], 2, 3)] * 2


def test_latest_is_the_newest_sound_step(folder):
    run = relume.Run(folder)
    assert run.latest() is None
    for step in (0, 1):
        run.save(step, state_of(step))
    assert run.latest() == 1
    DAMAGE["flipped data"](run.path(1))
    with pytest.warns(UserWarning, match="step 1"):
        assert run.latest() == 0


def test_prune_applies_the_rules_and_a_dry_run_only_tells(place):
    fill(place, range(1, 9), [3, 1, 4, 4, 5, 9, 2, 6]).rewind(7)
    run = relume.Run(place, keep_last=2, keep_every=4, keep_best=("loss", "min", 1))
    assert relume.Run(place).prune() == []
    assert run.prune(dry_run=True) == [1, 3, 5] and len(run.history()) == 8
    assert run.prune() == [1, 3, 5] and run.steps() == [2, 4, 6, 7] and run.prune() == []


def test_prune_leaves_a_save_in_flight(folder):
    leave_debris(fill(folder, [1, 2]).path(3))
    assert relume.Run(folder, keep_last=1).prune() == [1]
    assert statuses(folder) == {2: "complete", 3: "incomplete"}


@pytest.mark.parametrize("bad", [nan, inf])
def test_the_last_step_before_a_divergence_is_spared(place, bad):
    with pytest.warns(UserWarning, match="at step 3, 'loss' is") as caught:
        run = fill(place, range(1, 9), [2, 1] + [bad] * 6, keep_last=3)
    assert len(caught) == 1 and run.steps() == [2, 6, 7, 8]
    assert fill(place, range(9, 14), keep_last=3).steps() == [2, 11, 12, 13]
    assert fill(place, [14], [1], keep_last=3).steps() == [12, 13, 14]


def test_a_metric_that_was_never_finite_does_not_hide_a_divergence(folder):
    with relume.Run(folder, keep_last=1) as run, pytest.warns(UserWarning, match="diverged"):
        for step, loss in enumerate([2, 1, nan, nan], 1):
            run.save(step, state_of(step), metrics={"loss": loss, "best": inf, "epoch": 0})
    assert run.steps() == [2, 4]


def test_the_advice_works_after_the_overwrite_has_pruned_the_good_step(folder):
    run = fill(folder, [300, 400, 500], keep_last=3)
    with pytest.warns(relume.InexactWarning, match=r"call run.rewind\(310\) after this save"):
        run.save(310, state_of(310), overwrite=True)
    assert run.rewind(310) == [400, 500] and resumed(run) == 310


def test_a_run_with_only_abandoned_steps_says_so_when_it_is_opened(folder):
    fill(folder, [1, 2]).rewind(0)
    with pytest.raises(relume.NotFoundError, match=r"abandoned every step.*step-1, step-2"):
        relume.open(folder)


def test_history_goes_back_only_as_far_as_asked_but_for_abandoned_steps(folder):
    run = fill(folder, [1, 2, 3])
    run.rewind(2)
    fill(folder, [4, 5, 6])
    assert [step.step for step in run.history(last=2)] == [3, 5, 6]
    assert run.history(last=9) == run.history()


def test_a_job_is_stopped_by_a_rewind_under_it_and_goes_on_after_a_resume(place):
    run = fill(place, [3, 4, 5], keep_last=3)
    relume.Run(place).rewind(3)
    with pytest.raises(relume.ExistsError, match=r"rewound to step 3 .* call resume"):
        run.save(6, state_of(6))
    assert resumed(run) == 3
    with run:
        run.save(6, state_of(6))
    assert run.steps() == [3, 6]


@contextmanager
def first_doing(action, before):
    """Do something just before the next call of the function that is named."""
    original, waiting = resolve_name(before), [action]

    def later(*arguments, **options):
        if waiting:
            waiting.pop()()
        return original(*arguments, **options)

    with mock.patch(before, later):
        yield
    assert not waiting


ADMITTED, CLAIMED, COMMITTED = (
    f"relume._run.keeper.Keeper.{name}" for name in ("prepare", "_clear_claimed", "finish")
)


@pytest.mark.parametrize("moment", [ADMITTED, CLAIMED, COMMITTED])
@pytest.mark.parametrize("was_abandoned", [False, True])
def test_a_save_in_flight_does_not_undo_a_rewind(place, moment, was_abandoned):
    fill(place, [3, 4, 5, 6][: 3 + was_abandoned]).rewind(5)
    run = relume.Run(place, keep_last=3)
    with first_doing(lambda: relume.Run(place).rewind(3), before=moment):
        run.save(6, state_of(6))
        with pytest.raises(relume.ExistsError, match="rewound to step 3 while this job saved"):
            run.wait()
    with pytest.raises(relume.ExistsError, match="rewound to step 3 under this job"):
        run.save(7, state_of(7))
    assert statuses(place) == {3: "complete"} | dict.fromkeys([4, 5, 6], "abandoned")
    with run:
        assert resumed(run) == 3
        run.save(6, state_of(6))
    assert run.steps() == [3, 6]


def test_nor_does_one_whose_job_ends_right_after_the_commit(place):
    run = fill(place, [3, 4], background=False)
    with (
        first_doing(lambda: relume.Run(place).rewind(3), before=CLAIMED),
        mock.patch(COMMITTED, side_effect=SystemExit),
        pytest.raises(SystemExit),
    ):
        run.save(5, state_of(5))
    assert statuses(place) == {3: "complete", 4: "abandoned", 5: "abandoned"}


def test_nor_does_one_that_is_made_while_the_rewind_is_under_way(place):
    run = fill(place, [3, 4], background=False)
    with first_doing(lambda: run.save(5, state_of(5)), before="relume._run.rewind.write_abandoned"):
        assert relume.Run(place).rewind(3) == [4, 5]
    with pytest.raises(relume.ExistsError, match="rewound to step 3"):
        run.save(6, state_of(6))


def test_every_rank_hears_of_a_rewind_during_the_last_save(folder):
    fill(folder, [3, 4])
    with first_doing(lambda: relume.Run(folder).rewind(3), before=CLAIMED):
        errors = Job(2).errors(lambda rank, group: fill(folder, [5], group=group))
    assert all("rewound to step 3" in str(error) for error in errors)


def test_a_rewind_past_a_killed_save_leaves_its_number_free(folder):
    run = fill(folder, [3, 4])
    leave_debris(run.path(5))
    (folder / ".relume-saving-5-1-dead").touch()
    assert relume.Run(folder).rewind(4) == []
    assert fill(folder, [5, 6]).steps() == [3, 4, 5, 6]
    assert sorted(os.listdir(folder)) == [f"step-{step}" for step in (3, 4, 5, 6)]
