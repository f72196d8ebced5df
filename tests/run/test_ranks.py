"""Runs of several ranks."""

import numpy as np
import pytest

import relume
import toy_framework
from exact_trees import damage
from relume.plugin import register
from run_support import state_of
from thread_ranks import Job

WHOLE = np.arange(70.0).reshape(7, 10)


@pytest.fixture(autouse=True)
def toy():
    unregister = register("toy", toy_framework)
    yield
    unregister()


def sharded(rank, size, scale):
    return {"w": toy_framework.shard(WHOLE * scale, rank, size), f"own {rank % 2}": np.ones(99)}


def test_rank_0s_metrics_decide_and_shards_resume_on_fewer_ranks(folder):
    def train(rank, group):
        with relume.Run(folder, keep_last=1, keep_best=("loss", "min", 1), group=group) as run:
            for step in range(1, 5):
                run.save(step, sharded(rank, 3, step), metrics={"loss": -step if rank else step})
        return run.steps()

    def resume(rank, group):
        step, state = relume.Run(folder).resume(sharded(rank, 2, 0), group=group)
        return step, state["w"].values

    assert Job(3).run(train) == [[1, 4]] * 3
    steps, shards = zip(*Job(2).run(resume), strict=True)
    assert steps == (4, 4) and np.array_equal(np.vstack(shards), WHOLE * 4)


@pytest.mark.filterwarnings("ignore:resume skips")
@pytest.mark.parametrize("unlucky", [0, 1])
def test_damage_to_one_ranks_data_makes_all_fall_back(folder, unlucky):
    def train(rank, group):
        with relume.Run(folder, group=group) as run:
            start, state = run.resume({"w": relume.PerRank(np.zeros(50))})
            found = state["w"].value[0]
            for step in range(start + 1, 3):
                run.save(step, {"w": relume.PerRank(np.full(50, step + rank / 2))})
        return start, found

    Job(2).run(train)
    damage(folder / "step-2", np.full(50, 2 + unlucky / 2))
    assert Job(2).run(train) == [(1, 1.0), (1, 1.5)]
    assert Job(2).run(train) == [(2, 2.0), (2, 2.5)]


def test_a_rank_that_saves_alone_is_told_who_is_absent(folder):
    def work(rank, group):
        if rank == 0:
            relume.Run(folder).save(1, state_of(1), group=group)

    error = Job(2).errors(work, timeout=0.1)[0]
    assert type(error) is relume.GroupError
    assert "rank 1" in str(error) and "group=False" in str(error) and not folder.exists()


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        (lambda rank: (2 + rank, state_of(2)), relume.GroupError),
        (lambda rank: (2, [object() if rank else 0]), relume.UnsupportedError),
        (lambda rank: (1, state_of(1)), relume.ExistsError),
    ],
    ids=["other steps", "one bad state", "taken"],
)
def test_a_refusal_reaches_every_rank_and_the_run_goes_on(folder, arguments, kind):
    def work(rank, group):
        with relume.Run(folder, group=group) as run:
            run.save(1, state_of(1))
            with pytest.raises(kind):
                run.save(*arguments(rank))
            run.save(4, state_of(4))
        return run.steps()

    assert Job(2).run(work) == [[1, 4]] * 2


def test_two_runs_save_at_once_on_one_group(folder):
    def work(rank, group):
        with relume.Run(folder / "a", group=group) as a, relume.Run(folder / "b", group=group) as b:
            for step in range(5):
                a.save(step, state_of(step))
                b.save(step, state_of(-step))
        return relume.load(a.path(4))["n"], relume.load(b.path(4))["n"]

    assert Job(2).run(work) == [(4, -4)] * 2


def test_a_changed_base_is_noticed_whatever_the_sharding(folder):
    def saving(step, changed):
        def work(rank, group):
            base = toy_framework.shard(WHOLE, rank, group.size, trainable=False)
            base.values[0, 0] += changed and rank == 1
            with relume.Run(folder, group=group) as run:
                run.save(step, {"base": base}, omit=["base"])

        return work

    Job(2).run(saving(1, changed=False))
    Job(3).run(saving(2, changed=False))
    assert {type(error) for error in Job(3).errors(saving(3, True))} == {relume.ContractError}
