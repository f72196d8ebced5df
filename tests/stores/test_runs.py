"""Runs in an object store."""

import itertools
import json
import re
import subprocess
import sys
import threading
import warnings

import pytest

import relume
from relume.plugin import Location
from store_servers import outage_after
from store_states import small

LONG = pytest.mark.only_on("s3")
"""The other emulators take minutes to be filled with so many steps."""


def test_a_connection_lost_at_any_request_of_a_resume_never_causes_a_fallback(url, proxy):
    with relume.Run(url) as run:
        run.save(1, small(1))
        run.save(2, small(2))
    for count in itertools.count():
        proxy.rule = outage_after(count)
        try:
            step, state = relume.Run(url).resume(small(0), timeout=0)
            break
        except OSError:
            pass
    assert count > 5 and step == state["w"][0] == 2


def test_a_run_prunes_clears_debris_and_falls_back(service, url, store):
    service.put_all(
        {f"{url}/step-9/relume-{'0' * 16}-00000.safetensors": b"x", f"{url}/step-2/a": b"x"}
    )
    with relume.Run(url, keep_last=2, keep_best=("loss", "min", 1)) as run:
        for step in range(1, 6):
            run.save(step, small(step), metrics={"loss": step})
    assert run.steps() == [1, 4, 5] and len(service.names(url)) == 7
    assert service.names(f"{url}/step-2") == ["a"]

    store.pipe_file(f"{run.path(5)}/manifest.json", b"{")
    with relume.Run(url) as run:
        with pytest.warns(UserWarning, match="step 5"):
            step, state = run.resume(small(0))
        run.save(5, small(50))
    assert step == state["w"][0] == 4
    assert relume.load(run.path(5))["n"] == 50 and len(service.names(run.path(5))) == 2


def test_a_folder_with_no_object_in_it_is_no_step(url):
    with relume.Run(url, keep_last=1) as run:
        for step in (1, 2):
            run.save(step, small(step), files={"tokenizer/vocab.txt": b"a"})
    # A console or a mounted bucket leaves markers such as the first two.
    for key in ("step-3/", "step-4/tokenizer/", "step-5/tokenizer/vocab.txt"):
        (Location(url) / key).put(b"", overwrite=True)
    assert {"step-3", "step-4"} < {*Location(url).listing()}
    assert {step.step: step.status for step in run.history()} == {2: "complete", 5: "incomplete"}


def test_the_newest_step_is_found_beyond_the_first_page_of_a_listing(service, url, proxy):
    service.put_all({f"{url}/log-{index}.txt": b"." for index in range(12)})
    relume.save(f"{url}/step-7", small(7))
    with service.short_pages(5):
        assert relume.Run(url).resume(small(0))[0] == 7
    assert any(re.search("(?i)token=|marker=", request.path) for request in proxy.requests)


def test_a_save_in_flight_finishes_at_exit(service, url, proxy):
    # A host name needs the thread pool that Python closes early in its exit.
    options = json.loads(json.dumps(service.options()).replace("127.0.0.1", "localhost"))
    program = f"import relume, numpy; relume.Run({url!r}).save(1, {{'w': numpy.ones(3 << 20)}})"
    environment = service.environment(options)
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
        ({"keep_last": 3, "keep_every": 10}, [*range(10, 151, 10), 151, 152, 153]),
        pytest.param({"keep_last": 100}, range(1, 101), marks=LONG),
        pytest.param(
            {"keep_last": 3, "keep_every": 10}, [*range(10, 5001, 10), 5001, 5002, 5003], marks=LONG
        ),
    ],
    ids=["3", "15 milestones", "100", "500 milestones"],
)
def test_a_save_makes_few_requests_however_long_the_run(
    service, url, proxy, tmp_path, options, steps
):
    relume.save(tmp_path / "step", {"n": 1} if len(steps) > 100 else small(1))
    copy_steps(service, tmp_path / "step", url, steps)
    with relume.Run(url, keep_best=("loss", "min", 1), **options) as run:
        counts = [requests_of_a_save(proxy, run, steps[-1] + later) for later in range(1, 6)]
    assert max(counts) <= 40, counts
    # The best step is the one more.
    assert len(service.entries(url)) == len(steps) + (options["keep_last"] == 3)


def test_an_old_job_is_fenced_off_while_the_new_ones_manifest_is_slow(service, url, proxy):
    old = relume.Run(url, keep_last=1, background=False)
    old.save(1, small(1))
    arrived, released = threading.Event(), threading.Event()

    def slow(request):
        if service.is_commit(request) and "step-3" in service.name_in(request):
            arrived.set()
            released.wait(120)

    proxy.rule = slow
    program = f"""
import numpy, relume
with relume.Run({url!r}, keep_last=1) as run:
    run.save(3, run.resume({{"w": numpy.zeros(1000, int), "n": 0}})[1])
"""
    environment = service.environment()
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as new:
        try:
            assert arrived.wait(200)
            with pytest.raises(relume.ExistsError, match="newer job"):
                old.save(2, small(2))
        finally:
            released.set()
    with pytest.raises(relume.ExistsError, match="newer job"):
        old.save(4, small(4))
    assert new.returncode == 0 and old.latest() == 3 and service.entries(url) == ["step-3"]


def test_an_old_job_whose_own_manifest_is_slow_prunes_nothing_and_leaves_no_hollow_step(
    service, url, proxy
):
    old = relume.Run(url, keep_last=1, background=False)
    old.save(1, small(1))
    program = f"import relume; relume.Run({url!r}, keep_last=1).save(2, {{'n': 2}})"
    environment = service.environment()

    def overtake(request):
        if service.is_commit(request) and "step-3" in service.name_in(request):
            subprocess.run([sys.executable, "-c", program], env=environment, timeout=200)

    proxy.rule = overtake
    with pytest.raises(relume.ExistsError, match="newer job"):
        old.save(3, small(3))
    assert old.latest() == 2 and service.entries(url) == ["step-2"]


def test_the_debris_of_failed_first_saves_blocks_nothing_and_a_rewind_holds(service, url, proxy):
    proxy.rule = lambda request: "drop" if service.is_commit(request) else None
    for step in (7, 8):
        with pytest.raises(OSError):
            relume.Run(url, background=False, timeout=0).save(step, small(step))
    proxy.reset()
    with relume.Run(url) as run, warnings.catch_warnings(action="error", category=UserWarning):
        assert run.resume(small(0))[0] == 0
        run.save(1, small(1))
        run.save(2, small(2))
        run.rewind(1)
    assert service.entries(url) == ["relume-rewind.json", "step-1", "step-2"]
    assert relume.Run(url).resume(small(0))[0] == 1


def copy_steps(service, source, url, steps):
    files = {file.name: file.read_bytes() for file in source.iterdir()}
    copies = {f"{url}/step-{step}/{name}": data for step in steps for name, data in files.items()}
    service.put_all(copies)


def after_a_kill_before_pruning(service, source, url):
    copy_steps(service, source, url, range(37, 41))
    service.client.pipe_file(f"{url}/.relume-saving-40-1-dead", b"")
    return {}


def after_a_kill_before_the_commit(service, source, url):
    copy_steps(service, source, url, range(38, 41))
    service.client.pipe_file(f"{url}/.relume-saving-41-1-dead", b"")
    service.client.pipe_file(f"{url}/step-41/relume-{'0' * 16}-00000.safetensors", b"x")
    return {}


def with_many_best_steps(service, source, url):
    copy_steps(service, source, url, range(18, 41))
    return {"keep_best": ("loss", "min", 20)}


def with_the_users_files_in_pruned_steps(service, source, url):
    copy_steps(service, source, url, range(38, 41))
    service.put_all({f"{url}/step-{step}/samples.txt": b"" for step in range(1, 41)})
    return {}


def with_many_abandoned_steps(service, source, url):
    copy_steps(service, source, url, [40, *range(50, 80)])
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
def test_the_first_saves_of_a_restarted_job_make_few_requests(service, url, proxy, tmp_path, scene):
    with relume.Run(tmp_path) as run:
        run.save(0, small(0), metrics={"loss": 0})
    options = {"keep_last": 3} | scene(service, tmp_path / "step-0", url)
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
