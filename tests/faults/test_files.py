"""The trials of a save, with `files`: no state is lost, and no mix verifies."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import count
from math import inf

import fsspec
import pytest

import relume
from fault_trials import WithFiles, failures, files_of, make_state, named_files, verifies
from fault_trials.injection import failing_operations, interleavings
from fault_trials.operations import intercepted
from fault_trials.power import power_losses

pytestmark = pytest.mark.usefixtures("without_waiting_for_the_disk")

EITHER = pytest.mark.parametrize("overwrite", [False, True], ids=["new", "overwrite"])
TOOL, OLD, NEW = WithFiles(), make_state(0, 64), make_state(1, 64)


@EITHER
@pytest.mark.parametrize("fault", ["error after the effect", "errors from then on", "interrupt"])
def test_a_fault_at_any_operation(tmp_path, fault, overwrite):
    outcomes = failing_operations(tmp_path, fault, overwrite=overwrite, nbytes=64, tool=TOOL)
    assert failures(outcomes) == {} and outcomes["whole"] > 40


@EITHER
@pytest.mark.parametrize("locks", [True, False], ids=["locks", "no locks"])
def test_two_racing_writers(tmp_path, overwrite, locks):
    outcomes = interleavings(tmp_path, overwrite=overwrite, locks=locks, stride=29, tool=TOOL)
    assert failures(outcomes) == {} and outcomes["whole"] > 20


@EITHER
def test_a_loss_of_power(tmp_path, overwrite):
    outcomes = power_losses(tmp_path, overwrite=overwrite, tool=TOOL)
    assert failures(outcomes) == {} and outcomes["whole"] > 20


def cut_short(folder, action, operations):
    """Let only so many file operations through, as a kill would. Say whether that stopped it."""
    numbers = count()

    def around(operation, perform):
        if next(numbers) >= operations:
            raise KeyboardInterrupt
        return perform()

    try:
        with intercepted(folder, around):
            action()
    except KeyboardInterrupt:
        return True
    return False


def test_a_removal_that_is_cut_short_can_be_finished(path):
    for operations in count():
        TOOL.save(path, OLD)
        if not cut_short(path, lambda: relume.remove(path), operations):
            break
        assert verifies(path) or not (path / "manifest.json").exists()
        if path.exists() and os.listdir(path):
            relume.remove(path)
            assert not path.exists()
    assert operations > 10 and not path.exists()


def test_the_advice_for_an_overwrite_that_was_cut_short_mends_it(path):
    mended = 0
    for operations in count():
        shutil.rmtree(path, ignore_errors=True)
        TOOL.save(path, OLD)
        if not cut_short(path, lambda: TOOL.save(path, NEW), operations):
            break
        try:
            relume.open(path).verify()
        except relume.CorruptError as error:
            for line in str(error).splitlines():
                place = line.partition(" is ")[0]
                if line.endswith("delete it"):
                    os.remove(place)
                else:
                    os.renames(path / line.split()[-4], place)
            assert verifies(path) and named_files(path) == files_of(NEW)
            mended += 1
    assert mended > 3


@EITHER
def test_a_store_that_fails_from_any_request_on(tmp_path, monkeypatch, overwrite):
    store, budget = fsspec.filesystem("memory"), [inf]

    def counted(method):
        def call(*arguments, **options):
            budget[0] -= 1
            if budget[0] < 0:
                raise OSError(errno.EIO, "the store is out of reach")
            return method(*arguments, **options)

        return call

    for name in ("ls", "info", "cat_file", "pipe_file", "put_file", "rm_file", "_open"):
        monkeypatch.setattr(type(store), name, counted(getattr(type(store), name)))

    def named(place):
        found = {file.removeprefix(f"{place}/"): file for file in store.find(str(place))}
        return {name: store.cat_file(found[name]) for name in found if name[0] in "co"}

    for requests in count():
        place = tmp_path / str(requests)
        url, last = f"memory:/{place}", make_state(2, 64)
        if overwrite:
            TOOL.save(url, OLD)
        budget[0] = requests
        with suppress(OSError):
            TOOL.save(url, NEW)
        has_failed, budget[0] = budget[0] < 0, inf
        if overwrite or store.exists(f"{place}/manifest.json"):
            files = files_of(relume.load(url))
            assert files in (files_of(OLD), files_of(NEW)) and dict(relume.open(url).files) == files
            assert verifies(url) == (named(place) == files)
            assert verifies(url) or (overwrite and files == files_of(NEW))
        TOOL.save(url, last)
        assert verifies(url) and named(place) == files_of(last)
        store.rm(str(place), recursive=True)
        if not has_failed:
            break
    assert requests > 15
