"""An error on one rank is raised on all, and ranks that do not meet say so and recover."""

import errno

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, damage, files_in
from relume.plugin import Array
from thread_ranks import PATIENCE, Job
from toy_framework import Stateful

SOON = 0.05


class Failing(Array):
    """A shard whose data cannot be had, which a save finds out only while it writes."""

    distributed = True

    def __init__(self, error):
        super().__init__((4,), np.dtype(float))
        self._error = error

    def get(self, box):
        raise self._error


@pytest.fixture
def job(path):
    job = Job(3)
    job.run(lambda rank, group: relume.save(path, {"w": np.full(4, rank + 0.5)}, group=group))
    yield job
    after = path.with_name("after")
    job.run(lambda rank, group: relume.save(after, {"rank": rank}, group=group))
    states = job.run(lambda rank, group: relume.restore(after, {"rank": None}, group=group))
    assert states == [{"rank": 0}, {"rank": 1}, {"rank": 2}], "the ranks fell out of step"


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(
    ("bad", "kind", "cause"),
    [
        (print, relume.UnsupportedError, "bad"),
        (Failing(OSError(errno.ENOSPC, "No space left")), OSError, "No space left"),
        (Failing(RuntimeError("the device fell over")), Exception, "the device fell over"),
    ],
)
def test_a_save_that_fails_on_one_rank_fails_on_all(path, job, culprit, bad, kind, cause):
    def work(rank, group):
        state = {"w": np.full(4, rank)} | ({"bad": bad} if rank == culprit else {})
        relume.save(path, state, overwrite=True, group=group)

    before = files_in(path)
    for rank, error in enumerate(job.errors(work)):
        assert isinstance(error, kind) and cause in str(error)
        assert rank == culprit or f"rank {culprit}" in str(error)
        assert kind is not OSError or error.errno == errno.ENOSPC
    assert files_in(path) == before


def test_an_existing_checkpoint_is_refused_on_all(path, job):
    errors = job.errors(lambda rank, group: relume.save(path, {"step": 1}, group=group))
    assert [type(error) for error in errors] == [relume.ExistsError] * 3


def test_ranks_that_save_to_different_paths_are_refused(path, job):
    errors = job.errors(lambda rank, group: relume.save(f"{path}-{rank}", {"n": 1}, group=group))
    assert all(isinstance(e, relume.GroupError) and "same path" in str(e) for e in errors)
    assert [*path.parent.iterdir()] == [path]


def test_ranks_that_restore_different_checkpoints_are_refused(path, job):
    for step in range(3):
        relume.save(f"{path}-{step}", {"step": step})
    errors = job.errors(
        lambda rank, group: relume.restore(f"{path}-{rank}", {"step": 0}, group=group)
    )
    assert all(isinstance(error, relume.GroupError) for error in errors)


def test_a_mismatch_on_one_rank_leaves_every_target_alone(path, job):
    targets = [{"w": np.zeros(size)} for size in (4, 5, 4)]
    for error in job.errors(lambda rank, group: relume.restore(path, targets[rank], group=group)):
        assert isinstance(error, relume.ContractError) and not error.modified
        assert "(5,)" in str(error)
    assert not any(target["w"].any() for target in targets)
    reports = job.run(lambda rank, group: relume.check(path, targets[rank], group=group))
    assert not any(report.ok for report in reports)


def test_damage_that_one_rank_reads_is_raised_on_all(path, job):
    damage(path, np.full(4, 1.5))
    errors = job.errors(lambda rank, group: relume.restore(path, {"w": np.zeros(4)}, group=group))
    assert all(isinstance(error, relume.CorruptError) and error.modified for error in errors)


@pytest.mark.parametrize(
    "bad",
    [relume.Build(lambda state, saved: 1 / 0), Stateful(on_load=lambda: 1 / 0)],
    ids=["build", "load"],
)
def test_an_error_in_the_code_of_one_rank_is_raised_on_all(path, job, bad):
    errors = job.errors(
        lambda rank, group: relume.restore(path, {"w": bad if rank == 1 else None}, group=group)
    )
    assert [type(e) for e in errors] == [relume.GroupError, ZeroDivisionError, relume.GroupError]
    assert "rank 1" in str(errors[0]) and "ZeroDivisionError" in str(errors[0])


@pytest.mark.parametrize("bad", [{"unexpected": "skip"}, {"sources": 5}], ids=str)
def test_a_bad_option_on_one_rank_is_raised_on_all(path, job, bad):
    errors = job.errors(
        lambda rank, group: relume.restore(path, {"w": None}, group=group, **(bad if rank else {})),
        timeout=5,
    )
    assert next(iter(bad)) in str(errors[0])


@pytest.mark.parametrize("caller", [0, 1])
@pytest.mark.parametrize("call", [relume.save, relume.restore])
def test_a_rank_that_calls_alone_is_told_who_is_absent(path, job, call, caller):
    place = path if call is relume.restore else path.with_name("new")
    with pytest.raises(relume.GroupError, match=f"rank {1 - caller}, rank 2.*group=False"):
        call(place, {"w": None}, group=job.mailboxes[caller].group(SOON))
    assert [*path.parent.iterdir()] == [path]


def test_a_rank_that_dies_before_it_writes_leaves_the_old_checkpoint(path, job):
    class Mortal:
        """A group in which rank 2 is gone once the ranks have agreed on what to write."""

        def __init__(self, rank):
            self.rank, self.size, self._calls = rank, 3, 0

        def all_gather(self, tag, data):
            self._calls += 1
            timeout = PATIENCE if self._calls <= 2 else SOON
            found = job.mailboxes[self.rank].group(timeout).all_gather(tag, data)
            if self.rank == 2 and self._calls == 2:
                raise SystemExit
            return found

    errors = job.errors(
        lambda rank, _: relume.save(path, np.full(4, rank), overwrite=True, group=Mortal(rank))
    )
    assert [type(error) for error in errors] == [relume.GroupError, relume.GroupError, SystemExit]
    assert_exact(relume.load(path), {"w": np.full(4, 0.5)})
    assert relume.open(path).verify()


def test_a_rank_that_arrives_just_as_another_gives_up_does_not_fall_out_of_step():
    job = Job(2)
    impatient, late = job.mailboxes
    collect, outcome = impatient.collect, []

    def give_up_as_the_other_arrives(keys, timeout):
        impatient.collect = collect
        found = collect(keys, 0)
        try:
            outcome.append(late.group(SOON).all_gather("tag", b"late"))
        except relume.GroupError as error:
            outcome.append(error)
        return found

    impatient.collect = give_up_as_the_other_arrives
    try:
        outcome.append(impatient.group(SOON).all_gather("tag", b"early"))
    except relume.GroupError as error:
        outcome.append(error)
    assert type(outcome[0]) is type(outcome[1])
    again = job.run(lambda rank, group: group.all_gather("tag", b"%d" % rank), timeout=5)
    assert again == [[b"0", b"1"]] * 2


def test_the_store_does_not_grow_with_the_number_of_saves(path, job):
    def save(rank, group):
        relume.save(path, {"step": 1}, overwrite=True, group=group)

    before = len(job.store)
    for _ in range(3):
        job.run(save)
    assert len(job.store) <= before
