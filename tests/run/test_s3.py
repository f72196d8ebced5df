"""Checkpoints and runs on a real S3 server."""

import itertools
import json
import os
import subprocess
import sys
import threading
import tracemalloc
import warnings

import fsspec
import numpy as np
import pytest
import s3fs

import relume
import s3_server
from fault_trials import verifies
from relume.plugin import Location
from relume_safetensors._formats.relume.remote import part_size
from thread_ranks import Job

MIB = 1 << 20
_folders = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server.serve(tmp_path_factory.mktemp("s3")) as port:
        direct = s3fs.S3FileSystem(**s3_server.client_options(port), use_listings_cache=False)
        s3_server.make_bucket(direct, "bucket")
        with s3_server.Proxy(port) as proxy:
            yield direct, proxy
            proxy.shutdown()


@pytest.fixture
def store(server):
    """A client that does not go through the proxy."""
    return server[0]


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch):
    proxy = server[1]
    proxy.reset()
    monkeypatch.setitem(fsspec.config.conf, "s3", s3_server.client_options(proxy.port))
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    return proxy


@pytest.fixture
def url():
    return f"s3://bucket/case {next(_folders)}[a]"


def weights(mebibytes, seed=0):
    return {"w": np.random.default_rng(seed).integers(0, 2**62, mebibytes * MIB // 8), "n": seed}


def small(value):
    return {"w": np.full(1000, value), "n": value}


def names(store, url):
    return sorted(path.rpartition("/")[2] for path in store.find(url))


def open_uploads(store):
    return store.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads", [])


def is_part(request):
    return request.method == "PUT" and "partNumber" in request.path


def is_commit(request):
    return request.method == "PUT" and request.path.endswith("manifest.json")


def is_data_read(request):
    return request.method == "GET" and request.path.endswith(".safetensors")


def meeting(wanted, count):
    """Give a rule under which the first requests pass only if they are all in flight at once."""
    barrier, seen = threading.Barrier(count, timeout=60), itertools.count()

    def rule(request):
        if wanted(request) and next(seen) < count:
            barrier.wait()

    return rule, barrier


def once(wanted, fault):
    seen = itertools.count()
    return lambda request: fault if wanted(request) and next(seen) == 0 else None


def test_a_large_state_goes_up_in_parallel_parts_and_comes_back_in_parallel_ranges(url, proxy):
    state = weights(27)
    proxy.rule, parts_met = meeting(is_part, 3)
    relume.save(url, state)
    parts = [request for request in proxy.requests if is_part(request)]
    assert sorted(part.size >= 5 * MIB for part in parts) == [False, True, True, True]

    proxy.rule, reads_met = meeting(
        lambda r: is_data_read(r) and "=0-" not in r.headers["range"], 4
    )
    restored = relume.restore(url, weights(27, seed=1))
    assert np.array_equal(restored["w"], state["w"]) and restored["n"] == 0
    assert not parts_met.broken and not reads_met.broken


def test_a_save_holds_no_copy_of_the_state(url, store, server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3_server.client_options(server[1].upstream))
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


@pytest.mark.parametrize("size", [1, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40])
def test_part_sizes_stay_within_the_limits_of_s3(size):
    assert 5 * MIB <= part_size(size) <= 5 << 30
    assert -(-size // part_size(size)) <= 10_000


def test_reading_one_item_fetches_only_its_bytes(url, proxy):
    relume.save(url, {"big": weights(6), "small": small(3)})
    proxy.reset()
    assert relume.open(url).read("small")["w"].tolist() == [3] * 1000
    ranges = [r.headers["range"][6:].split("-") for r in proxy.requests if is_data_read(r)]
    assert sum(int(last) - int(first) + 1 for first, last in ranges) == 4096 + 8000


def test_overwriting_needs_permission_and_removes_the_old_files(url, store, proxy):
    relume.save(url, small(1))
    assert [r.headers["if-none-match"] for r in proxy.requests if is_commit(r)] == ["*"]
    with pytest.raises(relume.ExistsError):
        relume.save(url, small(2))
    relume.save(url, small(3), overwrite=True)
    assert relume.load(url)["n"] == 3 and len(names(store, url)) == 2


def test_of_two_saves_that_race_one_wins_whole(url, store, proxy):
    proxy.rule, _ = meeting(is_commit, 2)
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
    assert loaded["w"][0] == loaded["n"] and len(names(store, url)) == 2


@pytest.mark.parametrize(
    "fault", [(409, "ConditionalRequestConflict"), (501, "NotImplemented"), "drop reply"], ids=str
)
def test_a_commit_survives_a_conflict_a_store_without_conditions_and_a_lost_reply(
    url, proxy, fault
):
    proxy.rule = once(is_commit, fault)
    relume.save(url, small(1))
    assert relume.load(url)["w"][0] == 1


@pytest.mark.parametrize("fault", ["drop", (500, "InternalError")], ids=str)
def test_a_failed_part_aborts_the_upload_and_keeps_the_old_checkpoint(url, store, proxy, fault):
    relume.save(url, small(1))
    before, uploads = names(store, url), open_uploads(store)
    proxy.rule = lambda request: fault if "partNumber=2" in request.path else None
    with pytest.raises(OSError):
        relume.save(url, weights(9), overwrite=True)
    assert names(store, url) == before and open_uploads(store) == uploads
    assert relume.load(url)["n"] == 1


def outage_after(count):
    seen = itertools.count()
    return lambda request: "drop" if next(seen) >= count else None


def test_a_connection_lost_at_any_request_of_a_save_commits_nothing(url, proxy):
    for count in itertools.count():
        proxy.rule = outage_after(count)
        try:
            relume.save(url, small(count))
            break
        except OSError:
            proxy.reset()
            with pytest.raises(relume.NotFoundError):
                relume.open(url)
    proxy.reset()
    assert count > 5 and relume.load(url)["w"][0] == count


def test_a_connection_lost_at_any_request_of_a_resume_never_causes_a_fallback(url, proxy):
    with relume.Run(url) as run:
        run.save(1, small(1))
        run.save(2, small(2))
    for count in itertools.count():
        proxy.rule = outage_after(count)
        try:
            step, state = relume.Run(url).resume(small(0))
            break
        except OSError:
            pass
    assert count > 5 and step == state["w"][0] == 2


@pytest.mark.parametrize(
    "fault", ["cut reply", (503, "Unavailable"), (403, "AccessDenied")], ids=str
)
@pytest.mark.parametrize("name", ["manifest.json", ".safetensors"])
def test_a_broken_reply_is_an_os_error(url, proxy, fault, name):
    relume.save(url, small(1))
    proxy.rule = lambda r: fault if r.method == "GET" and r.path.endswith(name) else None
    with pytest.raises(OSError):
        relume.restore(url, small(0))


def test_a_file_in_another_format_fails_with_an_os_error_too(url, store, proxy):
    store.pipe_file(url, b"0123456789")
    with Location(url).open() as file:
        assert (file.seek(-4, os.SEEK_END), file.read()) == (6, b"6789")
        proxy.rule = lambda request: "drop"
        with pytest.raises(OSError):
            file.seek(0), file.read(2)


def test_a_mistyped_bucket_is_not_created(proxy):
    proxy.rule = lambda request: (404, "NoSuchBucket")
    with pytest.raises(OSError, match="NoSuchBucket"):
        relume.save("s3://bukcet/x", small(1))
    assert [r.path for r in proxy.requests if r.method == "PUT" and r.path.count("/") == 1] == []


FILES = {"config.json": b"{}", "tokenizer/vocab [1].txt": b"a b", "empty": b""}


@pytest.mark.parametrize(("files", "saving", "removing"), [({}, 13, 8), (FILES, 17, 13)])
def test_saving_and_removing_take_few_requests(url, store, proxy, files, saving, removing):
    relume.save(url, small(1), files=files)
    assert len(proxy.requests) <= saving
    assert {name: store.cat_file(f"{url}/{name}") for name in files} == files
    proxy.reset()
    relume.remove(url)
    assert len(proxy.requests) <= removing and not names(store, url)


@pytest.mark.parametrize("in_bulk", [True, False])
def test_the_files_of_many_ranks_go_in_one_request_where_the_store_allows(
    url, store, proxy, in_bulk
):
    Job(4).run(lambda rank, group: relume.save(url, {"w": np.full(9, rank)}, group=group))
    assert len(names(store, url)) == 5
    proxy.reset()
    proxy.rule = lambda r: (501, "NotImplemented") if r.method == "POST" and not in_bulk else None
    relume.remove(url)
    assert [request.method for request in proxy.requests].count("DELETE") == (1 if in_bulk else 5)
    assert not names(store, url)


def test_of_two_saves_with_files_that_race_one_wins_with_its_own(url, store, proxy):
    proxy.rule, _ = meeting(lambda r: r.method == "PUT" and r.path.endswith("config.json"), 2)

    def save(value, group):
        files = {"config.json": bytes([value]), f"only-{value}": b""}
        relume.save(url, small(value), files=files, group=False)

    errors = Job(2).errors(save)
    value = relume.load(url)["n"]
    assert errors[value] is None and isinstance(errors[1 - value], relume.ExistsError)
    assert verifies(url) and store.cat_file(f"{url}/config.json") == bytes([value])
    assert f"only-{1 - value}" not in names(store, url)


def test_a_manifest_that_is_cut_short_without_an_error_is_not_damage(url, monkeypatch):
    relume.save(url, small(1))
    read = Location.read
    monkeypatch.setattr(Location, "read", lambda *arguments: read(*arguments)[:-9])
    with pytest.raises(OSError, match="sent"):
        relume.open(url)


def test_a_run_prunes_clears_debris_and_falls_back(url, store):
    store.pipe({f"{url}/step-9/relume-{'0' * 16}-00000.safetensors": b"x", f"{url}/step-2/a": b"x"})
    with relume.Run(url, keep_last=2, keep_best=("loss", "min", 1)) as run:
        for step in range(1, 6):
            run.save(step, small(step), metrics={"loss": step})
    assert run.steps() == [1, 4, 5] and len(names(store, url)) == 7
    assert names(store, f"{url}/step-2") == ["a"]

    store.pipe_file(f"{run.path(5)}/manifest.json", b"{")
    with relume.Run(url) as run:
        with pytest.warns(UserWarning, match="step 5"):
            step, state = run.resume(small(0))
        run.save(5, small(50))
    assert step == state["w"][0] == 4
    assert relume.load(run.path(5))["n"] == 50 and len(names(store, run.path(5))) == 2


def test_the_newest_step_is_found_beyond_the_first_page_of_a_listing(url, store, proxy):
    store.pipe({f"{url}/log-{index}": b"" for index in range(1005)}, batch_size=8)
    relume.save(f"{url}/step-7", small(7))
    assert relume.Run(url).resume(small(0))[0] == 7
    assert any("continuation-token" in request.path for request in proxy.requests)


def test_a_save_in_flight_finishes_at_exit(url, proxy):
    options = s3_server.client_options(proxy.port)
    # A host name needs the thread pool that Python closes early in its exit.
    options["endpoint_url"] = f"http://localhost:{proxy.port}"
    program = f"import relume, numpy; relume.Run({url!r}).save(1, {{'w': numpy.ones(3 << 20)}})"
    environment = os.environ | {"FSSPEC_S3": json.dumps(options)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=200)
    assert relume.load(f"{url}/step-1")["w"].sum() == 3 << 20


def requests_of_a_save(proxy, run, step):
    proxy.reset()
    run.save(step, small(step), metrics={"loss": step})
    run.wait()
    return len(proxy.requests)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"keep_last": 3}, range(1, 4)),
        ({"keep_last": 100}, range(1, 101)),
        ({"keep_last": 3, "keep_every": 10}, [*range(10, 5001, 10), 5001, 5002, 5003]),
    ],
    ids=["3", "100", "500 milestones"],
)
def test_a_save_makes_few_requests_however_long_the_run(
    url, store, proxy, tmp_path, options, steps
):
    relume.save(tmp_path / "step", {"n": 1} if len(steps) > 100 else small(1))
    files = {file.name: file.read_bytes() for file in (tmp_path / "step").iterdir()}
    copies = {f"{url}/step-{step}/{name}": data for step in steps for name, data in files.items()}
    store.pipe(copies, batch_size=8)
    with relume.Run(url, keep_best=("loss", "min", 1), **options) as run:
        counts = [requests_of_a_save(proxy, run, steps[-1] + later) for later in range(1, 6)]
    assert max(counts) <= 40, counts
    # The best step is the one more.
    assert len(Location(url).listing()) == len(steps) + (options["keep_last"] == 3)


def test_an_old_job_is_fenced_off_while_the_new_ones_manifest_is_slow(url, proxy):
    old = relume.Run(url, keep_last=1, background=False)
    old.save(1, small(1))
    arrived, released = threading.Event(), threading.Event()

    def slow(request):
        if is_commit(request) and "step-3" in request.path:
            arrived.set()
            released.wait(120)

    proxy.rule = slow
    program = f"""
import numpy, relume
with relume.Run({url!r}, keep_last=1) as run:
    run.save(3, run.resume({{"w": numpy.zeros(1000, int), "n": 0}})[1])
"""
    environment = os.environ | {"FSSPEC_S3": json.dumps(s3_server.client_options(proxy.port))}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as new:
        try:
            assert arrived.wait(200)
            with pytest.raises(relume.ExistsError, match="newer job"):
                old.save(2, small(2))
        finally:
            released.set()
    with pytest.raises(relume.ExistsError, match="newer job"):
        old.save(4, small(4))
    assert new.returncode == 0 and old.latest() == 3 and Location(url).listing() == ["step-3"]


def test_an_old_job_whose_own_manifest_is_slow_prunes_nothing_and_leaves_no_hollow_step(url, proxy):
    old = relume.Run(url, keep_last=1, background=False)
    old.save(1, small(1))
    program = f"import relume; relume.Run({url!r}, keep_last=1).save(2, {{'n': 2}})"
    environment = os.environ | {"FSSPEC_S3": json.dumps(s3_server.client_options(proxy.port))}

    def overtake(request):
        if is_commit(request) and "step-3" in request.path:
            subprocess.run([sys.executable, "-c", program], env=environment, timeout=200)

    proxy.rule = overtake
    with pytest.raises(relume.ExistsError, match="newer job"):
        old.save(3, small(3))
    assert old.latest() == 2 and Location(url).listing() == ["step-2"]


def test_the_debris_of_failed_first_saves_blocks_nothing_and_a_rewind_holds(url, proxy):
    proxy.rule = lambda request: "drop" if is_commit(request) else None
    for step in (7, 8):
        with pytest.raises(OSError):
            relume.Run(url, background=False).save(step, small(step))
    proxy.reset()
    with relume.Run(url) as run, warnings.catch_warnings(action="error", category=UserWarning):
        assert run.resume(small(0))[0] == 0
        run.save(1, small(1))
        run.save(2, small(2))
        run.rewind(1)
    assert Location(url).listing() == ["relume-rewind.json", "step-1", "step-2"]
    assert relume.Run(url).resume(small(0))[0] == 1


def copy_steps(store, source, url, steps):
    files = {file.name: file.read_bytes() for file in source.iterdir()}
    copies = {f"{url}/step-{step}/{name}": data for step in steps for name, data in files.items()}
    store.pipe(copies, batch_size=8)


def after_a_kill_before_pruning(store, source, url):
    copy_steps(store, source, url, range(37, 41))
    store.pipe_file(f"{url}/.relume-saving-40-1-dead", b"")
    return {}


def after_a_kill_before_the_commit(store, source, url):
    copy_steps(store, source, url, range(38, 41))
    store.pipe_file(f"{url}/.relume-saving-41-1-dead", b"")
    store.pipe_file(f"{url}/step-41/relume-{'0' * 16}-00000.safetensors", b"x")
    return {}


def with_many_best_steps(store, source, url):
    copy_steps(store, source, url, range(18, 41))
    return {"keep_best": ("loss", "min", 20)}


def with_the_users_files_in_pruned_steps(store, source, url):
    copy_steps(store, source, url, range(38, 41))
    store.pipe({f"{url}/step-{step}/samples.txt": b"" for step in range(1, 41)}, batch_size=8)
    return {}


def with_many_abandoned_steps(store, source, url):
    copy_steps(store, source, url, [40, *range(50, 80)])
    relume.Run(url).rewind(40)
    return {"keep_last": None}


@pytest.mark.parametrize(
    "scene",
    [
        after_a_kill_before_pruning,
        after_a_kill_before_the_commit,
        with_many_best_steps,
        with_the_users_files_in_pruned_steps,
        with_many_abandoned_steps,
    ],
)
def test_the_first_saves_of_a_restarted_job_make_few_requests(url, store, proxy, tmp_path, scene):
    with relume.Run(tmp_path) as run:
        run.save(0, small(0), metrics={"loss": 0})
    options = {"keep_last": 3} | scene(store, tmp_path / "step-0", url)
    with relume.Run(url, **options) as run:
        assert run.resume(small(0))[0] == 40
        counts = [requests_of_a_save(proxy, run, step) for step in (41, 42, 43)]
    assert max(counts) <= 40, counts
    best = range(18, 38) if "keep_best" in options else []
    assert run.steps() == [*best, *([] if options["keep_last"] else [40]), 41, 42, 43]


def test_a_step_with_no_manifest_is_moved_aside_and_not_replaced(url, store):
    relume.save(f"{url}/step-2", small(7))
    manifest = store.cat_file(f"{url}/step-2/manifest.json")
    store.rm_file(f"{url}/step-2/manifest.json")
    with pytest.warns(UserWarning, match="moves to step-2.aside-1"), relume.Run(url) as run:
        run.save(2, small(2))
    store.pipe_file(f"{url}/step-2.aside-1/manifest.json", manifest)
    assert relume.load(f"{url}/step-2.aside-1")["w"][0] == 7 and relume.load(url)["w"][0] == 2
