"""What a save costs each rank in messages does not grow with the job, and a steady one is cheap."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relume
from exact_trees import assert_exact
from relume import PerRank
from relume.plugin import Team
from thread_ranks import Job
from toy_framework import shard

LEAVES = 100


class Cost(NamedTuple):
    requests: int
    sent: int
    received: int


def state_of(rank, size, step):
    whole = np.full((size, 2), float(step))
    model = {f"layers.{index}.weight": shard(whole, rank, size) for index in range(LEAVES)}
    return {"model": model, "position": PerRank([rank] * 100), "step": step}


def costs(path, size):
    """Give what the last rank spends on the first save, and on the third."""
    job, found = Job(size), []
    for step in range(3):

        def save(rank, group, step=step):
            relume.save(path / str(step), state_of(rank, size, step), group=group)

        last = job.mailboxes[-1]
        last.requests = last.sent = last.received = 0
        job.run(save)
        found.append(Cost(last.requests, last.sent, last.received))
    return found[0], found[2]


def test_a_rank_spends_the_same_in_a_larger_job_and_less_on_a_steady_save(tmp_path):
    (first, steady), (larger_first, larger_steady) = (costs(tmp_path / f"{n}", n) for n in (4, 16))
    assert (larger_first.requests, larger_steady.requests) == (first.requests, steady.requests)
    assert larger_first.received < 1.05 * first.received
    assert larger_steady.received < 300
    # All that is new is a checksum for each leaf.
    assert larger_steady.sent < 25 * LEAVES < larger_first.sent / 4


def received_in_a_run(path, size):
    """Give the bytes that the last rank receives in a steady save, and in a resume."""
    job, options = Job(size), {"trainable": [], "omit": ["model"]}
    runs = [relume.Run(path, group=mailbox.group(120)) for mailbox in job.mailboxes]
    last, found = job.mailboxes[-1], []

    def save(rank, step):
        runs[rank].save(step, state_of(rank, size, 0), **options)
        runs[rank].wait()

    for call in (
        lambda rank, _: save(rank, 1),
        lambda rank, _: save(rank, 2),
        lambda rank, _: runs[rank].resume(state_of(rank, size, 0), check_trainable=False),
    ):
        last.received = 0
        job.run(call)
        found.append(last.received)
    return found[1:]


def test_a_rank_of_a_run_receives_no_more_in_a_larger_job_even_with_omitted_leaves(tmp_path):
    assert received_in_a_run(tmp_path / "16", 16) == pytest.approx(
        received_in_a_run(tmp_path / "4", 4), rel=0.02
    )


def test_equal_payloads_that_can_change_are_objects_of_their_own():
    def work(rank, group):
        payloads = Team(group, 120, "tag").exchange("step", [[rank // 2]], tuple[list[int]])
        payloads[0][0].append(9)
        return payloads

    assert Job(3).run(work) == [[([0, 9],), ([0],), ([1],)]] * 3


# What each of three ranks holds under one name: nothing, a shard, a value or an array of its own.
KINDS = st.sampled_from(["absent", "sharded", "across", "equal", "own", "value", "tied"])


@settings(max_examples=25)
@given(st.lists(st.lists(KINDS, min_size=3, max_size=3), min_size=2, max_size=4), st.data())
def test_each_save_is_right_however_the_state_changed_since_the_last(
    tmp_path_factory, history, data
):
    folder, job = tmp_path_factory.mktemp("steady"), Job(3)

    def state(rank, kinds, seed):
        whole, anchor = np.arange(9.0).reshape(3, 3) + seed, np.full(2, seed + rank % 2)
        parts = {
            "sharded": shard(whole, rank, 3),
            "across": shard(whole, rank, 3, axis=1),
            "equal": whole,
            "own": whole + rank,
            "value": seed * rank,
            "tied": anchor,
        }
        return {"anchor": anchor} | {i: parts[k] for i, k in enumerate(kinds) if k != "absent"}

    def values(tree):
        return {key: getattr(part, "values", part) for key, part in tree.items()}

    for step, kinds in enumerate([*history, history[-1]]):
        fails = data.draw(st.sampled_from([None, None, 0, 2]))

        def save(rank, group, step=step, kinds=kinds, fails=None):
            bad = {"bad": print} if rank == fails else {}
            relume.save(folder / str(step), state(rank, kinds, step) | bad, group=group)

        def restore(rank, group, step=step, kinds=kinds):
            found = relume.restore(folder / str(step), state(rank, kinds, -9), group=group)
            assert_exact(values(found), values(state(rank, kinds, step)))

        if fails is not None:
            assert all(job.errors(lambda rank, group, fails=fails: save(rank, group, fails=fails)))
        job.run(save)
        job.run(restore)


def test_a_rank_that_gave_up_on_a_round_that_was_answered_after_all_catches_up():
    job = Job(2)
    leader, follower = job.mailboxes
    discard = follower.discard

    def answer_just_before_the_withdrawal(key):
        follower.discard = discard
        assert leader.group(0.01).all_gather("tag", b"first") == [b"first", b"given up"]
        discard(key)

    follower.discard = answer_just_before_the_withdrawal
    with pytest.raises(relume.GroupError):
        follower.group(0.01).all_gather("tag", b"given up")
    again = job.run(lambda rank, group: group.all_gather("tag", b"%d" % rank))
    assert again == [[b"0", b"1"]] * 2


def test_a_rank_that_came_and_gave_up_is_not_blamed_beside_one_that_never_came():
    job = Job(3)
    for caller, blamed in [(1, "rank 0, rank 2"), (0, "rank 2"), (1, "rank 2")]:
        with pytest.raises(relume.GroupError, match=f"^{blamed} did not join"):
            job.mailboxes[caller].group(0.01).all_gather("tag", b"")
