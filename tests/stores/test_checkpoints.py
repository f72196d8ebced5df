"""Checkpoints in an object store."""

import itertools
import os
import threading
import tracemalloc
from contextlib import closing

import fsspec
import numpy as np
import pytest

import relume
from fault_trials import verifies
from relume.plugin import Location
from store_servers import failing, meeting, outage_after
from store_states import MIB, small, weights
from thread_ranks import Job


def test_a_large_state_goes_up_in_parallel_parts_and_comes_back_in_parallel_ranges(
    service, url, proxy
):
    state = weights(27)
    proxy.rule, parts_met = meeting(service.is_part, 3)
    relume.save(url, state)
    parts = [request for request in proxy.requests if service.is_part(request)]
    assert sorted(part.size >= 5 * MIB for part in parts) == [False, True, True, True]

    proxy.rule, reads_met = meeting(
        lambda r: service.is_read(r) and service.range_of(r).start > 0, 4
    )
    restored = relume.restore(url, weights(27, seed=1))
    assert np.array_equal(restored["w"], state["w"]) and restored["n"] == 0
    assert not parts_met.broken and not reads_met.broken


def test_a_save_holds_no_copy_of_the_state(service, url, store, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, service.protocol, service.options(service.port))
    relume.save(f"{url}/first", small(0))
    state = {"w": np.broadcast_to(np.arange(MIB, dtype=np.int32), (64, MIB))}
    tracemalloc.start()
    try:
        relume.save(url + "/big", state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < state["w"].nbytes / 2
    assert store.du(url + "/big") > state["w"].nbytes


@pytest.mark.parametrize("size", [9 * MIB, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40])
def test_part_sizes_stay_within_the_limits_of_the_stores(size, url):
    with closing(Location(url).start_upload(size)) as upload:
        assert 5 * MIB <= upload.part_size <= 4000 * MIB
        assert len(upload.missing()) <= 10_000


def test_reading_one_item_fetches_only_its_bytes(service, url, proxy):
    relume.save(url, {"big": weights(6), "small": small(3)})
    proxy.reset()
    assert relume.open(url).read("small")["w"].tolist() == [3] * 1000
    ranges = [service.range_of(r) for r in proxy.requests if service.is_read(r)]
    assert sum(map(len, ranges)) == 4096 + 8000


def test_overwriting_needs_permission_and_removes_the_old_files(service, url, proxy):
    relume.save(url, small(1))
    assert [r.is_exclusive for r in proxy.requests if service.is_commit(r)] == [True]
    with pytest.raises(relume.ExistsError):
        relume.save(url, small(2))
    relume.save(url, small(3), overwrite=True)
    assert relume.load(url)["n"] == 3 and len(service.names(url)) == 2


def test_of_two_saves_that_race_one_wins_whole(service, url, proxy):
    proxy.rule, _ = meeting(service.is_commit, 2)
    outcomes = {}

    def save(value):
        try:
            outcomes[value] = relume.save(url, small(value))
        except relume.Error as error:
            outcomes[value] = type(error)

    threads = [threading.Thread(target=save, args=[value]) for value in (1, 2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    loaded = relume.load(url)
    assert outcomes == {loaded["n"]: None, 3 - loaded["n"]: relume.ExistsError}
    assert loaded["w"][0] == loaded["n"] and len(service.names(url)) == 2


@pytest.mark.only_on("s3")
@pytest.mark.parametrize(
    "fault", [(409, "ConditionalRequestConflict"), (501, "NotImplemented"), "drop reply"], ids=str
)
def test_a_commit_survives_a_conflict_a_store_without_conditions_and_a_lost_reply(
    service, url, proxy, fault
):
    proxy.rule = failing(service.is_commit, fault)
    relume.save(url, small(1))
    assert relume.load(url)["w"][0] == 1


@pytest.mark.parametrize("fault", ["drop", (500, "InternalError")], ids=str)
def test_a_failed_part_aborts_the_upload_and_keeps_the_old_checkpoint(service, url, proxy, fault):
    relume.save(url, small(1))
    before, uploads = service.names(url), service.open_uploads()
    proxy.rule = lambda request: fault if service.part_number(request) == 2 else None
    with pytest.raises(OSError, match=r"kept failing for 0\.2 s"):
        relume.save(url, weights(9), overwrite=True, timeout=0.2)
    assert service.names(url) == before and service.open_uploads() == uploads
    assert relume.load(url)["n"] == 1


def test_a_connection_lost_at_any_request_of_a_save_commits_nothing(url, proxy):
    for count in itertools.count():
        proxy.rule = outage_after(count)
        try:
            relume.save(url, small(count), timeout=0)
            break
        except OSError:
            proxy.reset()
            with pytest.raises(relume.NotFoundError):
                relume.open(url)
    proxy.reset()
    assert count > 5 and relume.load(url)["w"][0] == count


@pytest.mark.parametrize(
    "fault", ["cut reply", (503, "Unavailable"), (403, "AccessDenied")], ids=str
)
@pytest.mark.parametrize("name", ["manifest.json", ".safetensors"])
def test_a_broken_reply_is_an_os_error(service, url, proxy, fault, name):
    relume.save(url, small(1))
    proxy.rule = lambda r: fault if service.is_read(r, name) else None
    with pytest.raises(OSError):
        relume.restore(url, small(0), timeout=0)


def test_a_file_in_another_format_fails_with_an_os_error_too(url, store, proxy):
    store.pipe_file(url, b"0123456789")
    with Location(url).open() as file:
        assert (file.seek(-4, os.SEEK_END), file.read()) == (6, b"6789")
        proxy.rule = lambda request: (403, "AccessDenied")
        with pytest.raises(PermissionError):
            file.seek(0), file.read(2)


def test_a_mistyped_bucket_is_not_created(service, proxy):
    proxy.rule = lambda request: (404, "NoSuchBucket")
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        relume.save(f"{service.protocol}://bukcet/x", small(1))
    assert all(
        service.name_in(r).endswith("safetensors") for r in filter(service.is_write, proxy.requests)
    )


FILES = {"config.json": b"{}", "tokenizer/vocab [1].txt": b"a b", "empty": b""}


@pytest.mark.parametrize(("files", "saving", "removing"), [({}, 13, 8), (FILES, 17, 13)])
def test_saving_and_removing_take_few_requests(service, url, store, proxy, files, saving, removing):
    relume.save(url, small(1), files=files)
    assert len(proxy.requests) <= saving
    assert {name: store.cat_file(f"{url}/{name}") for name in files} == files
    proxy.reset()
    relume.remove(url)
    # Only S3 removes in bulk. The others also look for folders that are left empty.
    more = 0 if service.protocol == "s3" else 2 + 2 * len(files)
    assert len(proxy.requests) <= removing + more and not service.names(url)


@pytest.mark.only_on("s3")
@pytest.mark.parametrize("in_bulk", [True, False])
def test_the_files_of_many_ranks_go_in_one_request_where_the_store_allows(
    service, url, proxy, in_bulk
):
    Job(4).run(lambda rank, group: relume.save(url, {"w": np.full(9, rank)}, group=group))
    assert len(service.names(url)) == 5
    proxy.reset()
    proxy.rule = lambda r: (501, "NotImplemented") if r.method == "POST" and not in_bulk else None
    relume.remove(url)
    assert [request.method for request in proxy.requests].count("DELETE") == (1 if in_bulk else 5)
    assert not service.names(url)


def test_of_two_saves_with_files_that_race_one_wins_with_its_own(service, url, store, proxy):
    proxy.rule, _ = meeting(lambda r: service.is_write(r, "config.json"), 2)

    def save(value, group):
        files = {"config.json": bytes([value]), f"only-{value}": b""}
        relume.save(url, small(value), files=files, group=False)

    errors = Job(2).errors(save)
    value = relume.load(url)["n"]
    assert errors[value] is None and isinstance(errors[1 - value], relume.ExistsError)
    assert verifies(url) and store.cat_file(f"{url}/config.json") == bytes([value])
    assert f"only-{1 - value}" not in service.names(url)


def test_a_manifest_that_is_cut_short_without_an_error_is_not_damage(url, monkeypatch):
    relume.save(url, small(1))
    read = Location.read
    monkeypatch.setattr(Location, "read", lambda *arguments: read(*arguments)[:-9])
    with pytest.raises(OSError, match="sent"):
        relume.open(url)
