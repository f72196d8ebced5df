"""What a job asks of a real TCPStore. Its ranks are threads."""

import numpy as np
import pytest
from torch.distributed import Store

import relume
from store_ranks import StoreJob


def runs_of(job, path, **options):
    runs = [relume.Run(path, group=group, **options) for group in job.groups]
    job.run(lambda rank, _: runs[rank].stop_requested())
    return runs


@pytest.mark.skipif(not hasattr(Store, "clone"), reason="torch 2.7 has no second connection")
@pytest.mark.parametrize("size", [2, 16])
def test_a_step_on_which_nothing_happens_costs_each_rank_two_requests(path, size):
    job = StoreJob(size)
    runs = runs_of(job, path, every=1000, every_seconds=1e6)
    for _ in range(5):
        assert not any(job.run(lambda rank, _: runs[rank].stop_requested()))
        assert max(traffic.requests for traffic in job.traffic) == 2
    for step in range(1, 6):

        def loop(rank, _, step=step):
            return runs[rank].due(step) or runs[rank].stop_requested()

        assert not any(job.run(loop))
        assert max(traffic.requests for traffic in job.traffic) == 2


def test_one_rank_has_news_and_all_hear_it_in_the_same_call(path):
    job = StoreJob(4)
    runs = [
        relume.Run(path, group=group, every_seconds=1e-9 if group.rank == 2 else 1e6)
        for group in job.groups
    ]
    assert job.run(lambda rank, _: [runs[rank].due(step) for step in (1, 2)]) == [[True] * 2] * 4


def test_the_store_does_not_grow_with_the_number_of_steps(path):
    job, counts = StoreJob(3), []
    runs = runs_of(job, path, every=20, keep_last=1, background=False)

    def train(rank, first):
        for step in range(first, first + 20):
            if runs[rank].due(step):
                runs[rank].save(step, {"w": np.ones(2)})

    for first in (1, 21, 41):
        job.run(lambda rank, _, first=first: train(rank, first))
        counts.append(job.server.num_keys())
    assert counts[2] == counts[1]


def test_a_rank_that_asks_alone_is_told_who_is_absent_and_all_meet_later(path):
    job = StoreJob(3)
    runs = runs_of(job, path)
    with pytest.raises(relume.GroupError, match=r"^rank 0, rank 2 did not join"):
        relume.Run(path, group=job.mailboxes[1].group(0.05)).stop_requested()
    assert job.run(lambda rank, _: runs[rank].stop_requested()) == [False] * 3


def test_no_rank_reads_the_messages_of_the_others():
    job = StoreJob(16)
    job.run(lambda rank, group: group.all_gather("first", b""))
    job.run(lambda rank, group: group.all_gather("same", bytes(100_000)))
    assert all(traffic.received < 101_000 for traffic in job.traffic[1:])
