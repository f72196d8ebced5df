"""Failures, kills and a loss of power, in a save that takes a file from an earlier step."""

import pytest

from clean_process import in_clean_process
from fault_trials import failures, reuse


@pytest.mark.usefixtures("without_waiting_for_the_disk")
@pytest.mark.parametrize("fault", ["error after the effect", "interrupt"])
def test_a_fault_at_any_operation_leaves_every_step_whole(tmp_path, fault):
    outcomes = reuse.failing_operations(
        tmp_path / "run", fault, stride=1 if "error" in fault else 3
    )
    assert failures(outcomes) == {} and outcomes["whole"] > 15


def test_a_loss_of_power_leaves_every_step_whole(tmp_path):
    outcomes = reuse.power_losses(tmp_path / "run")
    assert failures(outcomes) == {} and outcomes["whole"] > 10


def kills(folder):
    return reuse.kills(folder, 8)


def test_kills_leave_every_step_whole(tmp_path):
    assert in_clean_process(kills, tmp_path / "run") == {"whole": 8}
