"""Arrays that have not changed are written once, and every step is whole all the same."""

import errno
import json
import os
import pickle
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import relume
import toy_framework
from exact_trees import assert_exact, damage, data_files
from fault_trials.operations import intercepted, refusing
from relume.plugin import register
from run_support import adapted, inodes, space
from thread_ranks import Job

pytestmark = pytest.mark.usefixtures("without_waiting_for_the_disk")
EITHER = pytest.mark.parametrize("background", [True, False], ids=["background", "blocking"])
COPY = 4 * 32_768 * 8 + 1280 * 8
BASE = adapted(0)["base"]["w2"]


def train(run, steps, losses=None, **options):
    for step in steps:
        run.save(step, adapted(step), metrics=losses and {"loss": losses[step]}, **options)
    run.wait()
    return run


def assert_whole(run, steps=None):
    for step in steps or run.steps():
        relume.open(run.path(step)).verify()
        assert_exact(relume.load(run.path(step)), adapted(step))


def share(run, one, other):
    return bool(inodes(run.path(one)) & inodes(run.path(other)))


def damage_unseen(checkpoint):
    """Flip a bit of the base as a disk would, with no change to the file's times."""
    times = {file: file.stat() for file in data_files(checkpoint)}
    file = damage(checkpoint, BASE)
    os.utime(file, ns=(times[file].st_atime_ns, times[file].st_mtime_ns))


@EITHER
@pytest.mark.parametrize("trainable", [None, ["adapter"]])
def test_twenty_steps_take_two_copies_and_neighbours_share_nothing(folder, background, trainable):
    run = train(relume.Run(folder, background=background), range(1, 21), trainable=trainable)
    assert_whole(run)
    # Each step has a header of 4 KiB too, which is much for so small a state.
    assert space(folder) - 20 * 4096 < 2.3 * COPY
    assert not any(share(run, *pair) for pair in pairwise(range(1, 21)))
    assert share(run, 1, 19) and share(run, 2, 20)


def test_without_reuse_each_step_is_one_file_of_its_own(folder):
    run = train(relume.Run(folder, reuse=False), range(1, 5), trainable=["adapter"])
    assert_whole(run)
    assert [file.stat().st_nlink for file in folder.glob("*/*.safetensors")] == [1] * 4


def test_a_step_can_be_moved_alone_and_its_files_are_plain_safetensors(folder, path):
    run = train(relume.Run(folder), range(1, 5))
    os.rename(run.path(3), path)
    shutil.rmtree(folder)
    assert_exact(relume.load(path), adapted(3))
    names = [name for file in data_files(path) for name in load_file(file)]
    assert sorted(names) == sorted(relume.open(path).leaves)
    assert len({file.name.split("-")[1] for file in data_files(path)}) == 1


@EITHER
@pytest.mark.parametrize("index", [0, 20_000, -1])
def test_one_changed_bit_is_saved_and_then_the_base_is_shared_again(folder, background, index):
    state, run = adapted(0), relume.Run(folder, background=background)
    for step in range(1, 10):
        if step == 5:
            state["base"]["w1"].view(np.uint64)[index] ^= 1
        run.save(step, state, trainable=["adapter"])
        run.wait()
        assert_exact(relume.load(run.path(step)), state)
    assert share(run, 7, 9) and len(inodes(run.path(7)) - inodes(run.path(9))) <= 1


CHANGES = {
    "nothing": lambda state, name: None,
    "values": lambda state, name: state[name].view(np.uint8).flat.__setitem__(-1, 0x3C),
    "values back": lambda state, name: state[name].fill(ord(name)),
    "dtype": lambda state, name: state.update({name: state[name].view(np.int32)}),
    "shape": lambda state, name: state.update({name: state[name].reshape(1, -1)}),
    "size": lambda state, name: state.update({name: np.ones(9000, np.float32)}),
    "order": lambda state, name: state.update({name: state.pop(name)}),
    "tie": lambda state, name: state.update({name: state["a"]}),
    "swap": lambda state, name: state.update({name: state["a"], "a": state[name]}),
}


@settings(max_examples=25)
@given(
    changes=st.lists(
        st.tuples(st.sampled_from(list(CHANGES)), st.sampled_from("abc")), min_size=7, max_size=7
    ),
    restart_at=st.integers(0, 7),
    keep_last=st.sampled_from([None, 1, 2]),
    background=st.booleans(),
)
def test_a_step_is_the_state_at_its_save_whatever_changes(
    tmp_path_factory, changes, restart_at, keep_last, background
):
    sizes = {"a": 70_000, "b": 70_000, "c": 5000}
    state = {name: np.full(size, ord(name), np.float32) for name, size in sizes.items()}
    folder = tmp_path_factory.mktemp("run")
    for step, (change, name) in enumerate(changes):
        if step in (0, restart_at):
            run = relume.Run(folder, keep_last=keep_last, background=background)
        CHANGES[change](state, name)
        run.save(step, state)
        run.wait()
        assert_exact(relume.load(run.path(step)), state)
        assert len(run.steps()) == 1 or not share(run, *run.steps()[-2:])


def test_a_restarted_job_and_a_pickled_run_go_on_sharing(folder):
    train(relume.Run(folder, keep_last=2), [1, 2])
    first = inodes(folder / "step-1")
    with relume.Run(folder, keep_last=2) as run:
        run.resume(adapted(0))
        train(run, [3, 4])
    assert_whole(train(pickle.loads(pickle.dumps(run)), [5]))
    assert first & inodes(folder / "step-5")


def test_a_run_that_keeps_one_step_takes_from_that(folder):
    run = train(relume.Run(folder, keep_last=1), [1])
    with open(data_files(run.path(1))[0], "rb") as base:
        assert_whole(train(run, [2, 3]))
        assert os.fstat(base.fileno()).st_nlink == 1


@pytest.mark.filterwarnings("ignore:at step")
@pytest.mark.parametrize(
    "rules",
    [
        {"keep_last": 2, "keep_every": 2},
        {"keep_last": 1},
        {"keep_last": 1, "keep_every": 3},
        {"keep_best": ("loss", "min", 1)},
        {"keep_last": 1, "keep_best": ("loss", "min", 2)},
    ],
)
def test_the_two_newest_steps_share_no_file_under_any_rule(folder, rules):
    run, losses = relume.Run(folder, **rules), [9, 8, 9, 9, 7, 6, 9, 9, np.nan, np.nan, 5, 9]
    for step in range(len(losses)):
        steps = train(run, [step], losses).steps()
        assert len(steps) == 1 or not share(run, *steps[-2:])
    assert_whole(run)


def test_steps_that_have_become_neighbours_do_not_pass_their_file_on(folder):
    run = train(relume.Run(folder), [1, 2, 3])
    shutil.rmtree(run.path(2))
    assert not share(train(run, [4]), 3, 4)
    run.rewind(3)
    assert not share(train(run, [5]), 3, 5)
    assert not share(train(run, [6, 6], overwrite=True), 5, 6)
    assert_whole(run)


@pytest.mark.filterwarnings("ignore:resume skips")
@pytest.mark.parametrize("how", ["resume", "latest", "restart"])
def test_damage_to_a_shared_file_costs_one_step_and_is_not_passed_on(folder, how):
    run = train(relume.Run(folder), range(1, 6))
    damage_unseen(run.path(5))
    if how == "resume":
        assert run.resume(adapted(0))[0] == 4
    elif how == "latest":
        assert run.latest() == 4
    else:
        run = relume.Run(folder)
    assert_whole(train(run, [6, 7, 8]), [6, 7, 8])


@pytest.mark.filterwarnings("ignore:resume skips")
def test_not_even_a_sound_file_is_taken_from_a_damaged_step(folder):
    run = train(relume.Run(folder, keep_last=1), [1])
    damage(run.path(1), adapted(1)["adapter"])
    assert run.latest() is None
    with open(data_files(run.path(1))[0], "rb") as base:
        assert_whole(train(run, [2]))
        assert os.fstat(base.fileno()).st_nlink == 0


@pytest.mark.parametrize("keep_last", [1, 3])
def test_silent_damage_is_mended_within_twenty_saves(folder, keep_last, caplog):
    run = train(relume.Run(folder, keep_last=keep_last), [1])
    damage_unseen(run.path(1))
    assert_whole(train(run, range(2, 21)), [20] if keep_last == 1 else [19, 20])
    assert "does not read back" in caplog.text


@pytest.mark.parametrize(
    "mishap",
    [
        lambda file: damage(file.parent, BASE),
        lambda file: os.truncate(file, 5000),
        Path.unlink,
        lambda file: shutil.rmtree(file.parent),
        lambda file: file.symlink_to(file.rename(file.with_name("moved")).name),
    ],
    ids=["edited", "cut short", "removed", "step removed", "a symbolic link"],
)
def test_a_source_that_was_tampered_with_is_not_relied_on(folder, mishap):
    run = train(relume.Run(folder), [1, 2])
    mishap(data_files(run.path(1))[0])
    assert_whole(train(run, [3]), [3])
    assert sorted(os.listdir(run.path(3))) == [
        "manifest.json",
        *(x.name for x in data_files(run.path(3))),
    ]


@pytest.mark.parametrize("code", [errno.EPERM, errno.EMLINK, errno.EXDEV])
def test_with_no_links_each_step_is_written(folder, code):
    with intercepted(folder, refusing(lambda operation: operation.name == "link", code)):
        run = train(relume.Run(folder), range(1, 5))
    assert_whole(run)
    assert space(folder) > 4 * COPY


def test_a_store_with_no_copies_is_written_to(folder):
    assert_whole(train(relume.Run(f"memory://{folder}"), range(1, 5)))


@EITHER
def test_named_weights_and_files_are_right_in_every_step(folder, background):
    index, single = "model.safetensors.index.json", "frozen.safetensors"
    names = {"a": "base/w0", "b": "base/w1", "c": "adapter"}
    metadata = {"relume.weights": {index: names, single: {"d": "base/w2"}}}
    run = relume.Run(folder, keep_last=3, background=background)
    for step in range(1, 7):
        train(run, [step], metadata=metadata, files={"step.txt": b"%d" % step})
        place, state = Path(run.path(step)), adapted(step)
        homes = json.loads((place / index).read_text())["weight_map"]
        found = {name: load_file(place / home)[name] for name, home in homes.items()}
        assert_exact(
            found, {"a": state["base"]["w0"], "b": state["base"]["w1"], "c": state["adapter"]}
        )
        assert sum(len(load_file(place / home)) for home in set(homes.values())) == 3
        assert_exact(load_file(place / single), {"d": BASE})
        assert (place / "step.txt").read_text() == str(step)
    assert_whole(run)
    assert space(folder) < 2.1 * COPY


@EITHER
def test_each_rank_takes_its_own_files_and_the_number_of_ranks_may_change(folder, background):
    whole = np.random.default_rng(0).random((600, 100))

    def job(steps):
        def work(rank, group):
            with relume.Run(folder, group=group, background=background) as run:
                for step in steps:
                    shard = toy_framework.shard(whole, rank, group.size, trainable=False)
                    run.save(step, adapted(step) | {"shard": shard})

        return work

    unregister = register("toy", toy_framework)
    try:
        Job(3).run(job(range(1, 7)))
        Job(3).run(job([7, 8]))
        assert space(folder) < 2.2 * (COPY + whole.nbytes)
        Job(2).run(job([9, 10, 11]))
    finally:
        unregister()
    for step in range(1, 12):
        assert_exact(relume.load(folder / f"step-{step}"), adapted(step) | {"shard": whole})
    assert share(relume.Run(folder), 9, 11)
