"""A failure, a rival writer and a loss of power, at every file operation of a save."""

import pytest

from fault_trials import failures
from fault_trials.injection import FAULTS, failing_operations, interleavings
from fault_trials.power import power_losses

EITHER = pytest.mark.parametrize("overwrite", [False, True], ids=["new", "overwrite"])


@EITHER
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_operation_leaves_the_old_or_the_new_checkpoint(tmp_path, fault, overwrite):
    outcomes = failing_operations(tmp_path, fault, overwrite=overwrite, nbytes=300_000)
    assert failures(outcomes) == {} and outcomes["whole"] > 20


@EITHER
@pytest.mark.parametrize("locks", [True, False], ids=["locks", "no locks"])
@pytest.mark.usefixtures("without_waiting_for_the_disk")
def test_of_two_racing_writers_one_wins_whole_and_a_loser_is_told(tmp_path, overwrite, locks):
    outcomes = interleavings(tmp_path, overwrite=overwrite, locks=locks, stride=7)
    assert failures(outcomes) == {} and outcomes["whole"] > 20


@EITHER
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loss_of_power_leaves_the_old_or_the_new_checkpoint(tmp_path, overwrite, ranks):
    outcomes = power_losses(tmp_path, overwrite=overwrite, ranks=ranks)
    assert failures(outcomes) == {} and outcomes["whole"] > 10


@pytest.mark.parametrize(
    ("synced", "which", "overwrite"),
    [
        (".safetensors", 0, True),
        (".pending", 0, True),
        ("/checkpoint", 0, True),
        ("/checkpoint", 1, True),
        ("/checkpoint", 1, False),
        ("/root", 0, False),
    ],
)
def test_the_proof_fails_without_any_one_of_the_syncs(tmp_path, synced, which, overwrite):
    def edit(trace):
        syncs = [i for i, op in enumerate(trace) if op.name == "fsync" and op.path.endswith(synced)]
        return trace[: syncs[which]] + trace[syncs[which] + 1 :]

    assert power_losses(tmp_path / "root", overwrite=overwrite, edit=edit)["lost"]
