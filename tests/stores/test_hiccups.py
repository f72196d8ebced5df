"""A store that fails for a while, or whose reply gets lost."""

import logging
import random

import numpy as np
import pytest

import relume
from relume.plugin import Location
from store_servers import failing
from store_states import MIB, small, weights

PASSING = ["drop", "drop reply", (500, "InternalError"), (503, "SlowDown"), (429, "TooMany")]
LOST = pytest.mark.parametrize("lost", ["drop reply", lambda: None], ids=["hang-up", "504"])


def each_request_fails_once(faults):
    """The faults take turns. A request is known by its line, its range and its size."""
    seen = set()

    def rule(request):
        span = request.headers.get("range") or request.headers.get("x-ms-range")
        if (identity := (request.method, request.path, span, request.size)) not in seen:
            seen.add(identity)
            return faults[len(seen) % len(faults)]

    return rule


def test_a_run_goes_on_though_every_request_fails_once(service, url, proxy, monkeypatch):
    monkeypatch.setattr("relume._storage.retries._FIRST_PAUSE", 0.001)
    proxy.rule = each_request_fails_once(PASSING)
    generator = random.getstate()
    with relume.Run(url, keep_last=1) as run:
        run.save(1, small(1), files={"config.json": b"{}"})
        run.save(2, weights(9, seed=2))
        run.wait()
        proxy.rule = each_request_fails_once(PASSING)
        step, state = run.resume(weights(9))
    assert step == 2 and np.array_equal(state["w"], weights(9, seed=2)["w"])
    assert service.entries(url) == ["step-2"] and len(service.names(url)) == 2
    assert random.getstate() == generator


def test_only_the_part_that_fails_is_sent_again_and_the_wait_is_logged(
    service, url, proxy, caplog, monkeypatch
):
    # Five pauses come to more than the time after which it warns.
    monkeypatch.setattr("relume._storage.retries._FIRST_PAUSE", 0.01)
    monkeypatch.setattr("relume._storage.retries._WARN_AFTER_SECONDS", 0.1)
    proxy.rule = failing(lambda r: service.part_number(r) == 2, (500, "InternalError"), times=6)
    with caplog.at_level(logging.WARNING, "relume"):
        relume.save(url, weights(9))
    numbers = [service.part_number(each) for each in proxy.requests if service.is_part(each)]
    assert sorted(numbers) == [1] + [2] * 7
    assert caplog.text.count("retrying") == 1 and "500" in caplog.text
    assert np.array_equal(relume.load(url)["w"], weights(9)["w"])


def test_a_read_that_breaks_off_is_made_again(service, url, proxy):
    relume.save(url, small(1))
    proxy.rule = failing(service.is_read, "cut reply")
    assert relume.load(url)["w"].tolist() == [1] * 1000


def test_a_refusal_is_not_retried(service, url, proxy):
    proxy.rule = lambda request: (403, "AccessDenied") if service.is_write(request) else None
    with pytest.raises(PermissionError, match="AccessDenied"):
        relume.save(url, small(1))
    assert sum(map(service.is_write, proxy.requests)) == 1


@pytest.mark.parametrize(
    "call", ["save", "restore", "check", "run.save", "run.resume", "run.steps"]
)
def test_a_store_that_stays_down_is_given_up_on_at_the_timeout(url, proxy, call):
    proxy.rule = lambda request: (503, "Unavailable")
    calls = {
        "save": lambda: relume.save(url, small(1), timeout=0.2),
        "restore": lambda: relume.restore(url, small(1), timeout=0.2),
        "check": lambda: relume.check(url, small(1), timeout=0.2),
        "run.save": lambda: relume.Run(url).save(1, small(1), timeout=0.2),
        "run.resume": lambda: relume.Run(url).resume(small(1), timeout=0.2),
        "run.steps": lambda: relume.Run(url, timeout=0.2).steps(),
    }
    with pytest.raises(TimeoutError, match=r"kept failing for 0\.2 s.*503"):
        calls[call]()
    assert len(proxy.requests) <= 8


@LOST
def test_a_finished_upload_is_recognised_after_its_reply_is_lost(service, url, proxy, lost):
    uploads = service.open_uploads()
    proxy.rule = failing(service.is_join, lost)
    relume.save(url, weights(9))
    # After a hang-up the HTTP library repeats a PUT by itself.
    assert sum(map(service.is_join, proxy.requests)) == 1 or lost == "drop reply"
    assert np.array_equal(relume.load(url)["w"], weights(9)["w"])
    assert len(service.names(url)) == 2 and service.open_uploads() == uploads


@pytest.mark.only_on("s3")
def test_that_holds_where_the_client_has_repeated_the_request_itself(
    service, url, proxy, monkeypatch
):
    monkeypatch.setattr(type(service.client), "retries", 2)
    faults = iter(["drop reply", (404, "NoSuchUpload")])
    proxy.rule = lambda request: next(faults) if service.is_join(request) else None
    relume.save(url, weights(9))
    assert next(faults, None) is None and relume.open(url).verify()


def test_an_older_object_of_the_same_size_does_not_pass_for_the_upload(
    service, url, proxy, tmp_path
):
    service.client.pipe_file(url, bytes(9 * MIB))
    (tmp_path / "new").write_bytes(b"n" * 9 * MIB)
    proxy.rule = lambda request: (404, "NoSuchUpload") if service.is_join(request) else None
    with pytest.raises(OSError, match="NoSuchUpload"):
        Location(url).publish(str(tmp_path / "new"), overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
@LOST
def test_a_commit_is_recognised_after_its_reply_is_lost(service, url, proxy, overwrite, lost):
    if overwrite:
        relume.save(url, small(0))
        proxy.reset()
    proxy.rule = failing(service.is_commit, lost)
    relume.save(url, small(1), overwrite=overwrite)
    assert sum(map(service.is_commit, proxy.requests)) == 1 or lost == "drop reply"
    assert relume.load(url)["n"] == 1 and len(service.names(url)) == 2


@pytest.mark.parametrize("mebibytes", [1, 9])
def test_a_single_file_is_created_once_whatever_reply_is_lost(
    service, url, proxy, tmp_path, mebibytes
):
    (source := tmp_path / "file").write_bytes(data := weights(mebibytes)["w"].tobytes())
    last = service.is_join if mebibytes > 8 else service.is_write
    proxy.rule = failing(last, "drop reply")
    Location(f"{url}/file").publish(str(source), overwrite=False)
    # The same bytes do not make it the same write.
    with pytest.raises(relume.ExistsError):
        Location(f"{url}/file").publish(str(source), overwrite=False)
    assert Location(f"{url}/file").read() == data and service.names(url) == ["file"]


def test_a_retried_commit_does_not_replace_the_save_that_followed_it(service, url, proxy):
    relume.save(url, small(1))
    proxy.rule = failing(service.is_commit, lambda: relume.save(url, small(3), overwrite=True))
    with pytest.raises(relume.ExistsError):
        relume.save(url, small(2), overwrite=True)
    assert relume.load(url)["w"].tolist() == [3] * 1000


def test_a_retried_commit_does_not_bring_back_a_removed_checkpoint(service, url, proxy):
    proxy.rule = failing(service.is_commit, lambda: relume.remove(url))
    with pytest.raises(FileNotFoundError, match="removed"):
        relume.save(url, small(1))
    assert not service.names(url)
