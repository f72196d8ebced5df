"""A run in an object store has the server copy what has not changed."""

import pytest

import relume
from exact_trees import assert_exact
from run_support import adapted
from store_servers import failing


def is_copy(request):
    return "/rewriteTo/" in request.path or any("copy-source" in name for name in request.headers)


def save(run, step, proxy):
    """Give the bytes that a save sends, having checked its step."""
    proxy.requests.clear()
    run.save(step, adapted(step))
    run.wait()
    requests = list(proxy.requests)
    assert_exact(relume.load(run.path(step)), adapted(step))
    assert len(requests) <= 40
    return sum(request.size for request in requests)


def test_a_steady_save_sends_only_what_has_changed_even_after_a_restart(url, proxy):
    with relume.Run(url, keep_last=2) as run:
        sent = [save(run, step, proxy) for step in (1, 2, 3, 4)]
    with relume.Run(url, keep_last=2) as run:
        run.resume(adapted(0))
        sent += [save(run, step, proxy) for step in (5, 6)]
    assert min(sent[:2]) > 1 << 20 and max(sent[2:]) < 20_000


@pytest.mark.parametrize("fault", [(501, "NotImplemented"), (403, "AccessDenied"), "drop reply"])
def test_a_copy_that_fails_is_written(url, proxy, service, fault):
    with relume.Run(url, keep_last=1) as run:
        save(run, 1, proxy)
        proxy.rule = failing(is_copy, fault, times=9)
        assert save(run, 2, proxy) > 1 << 20
    assert len(service.names(url)) == 3


def test_a_save_needs_no_right_to_copy_or_delete(url, proxy):
    def forbid(request):
        return (403, "AccessDenied") if is_copy(request) or request.method == "DELETE" else None

    proxy.rule = forbid
    with relume.Run(url) as run:
        assert min(save(run, step, proxy) for step in (1, 2, 3)) > 1 << 20


def test_a_damaged_object_is_not_passed_on_after_a_restart(url, proxy, service, store):
    with relume.Run(url) as run:
        save(run, 1, proxy)
        save(run, 2, proxy)
    base = f"{run.path(1)}/{service.names(run.path(1))[1]}"
    store.pipe_file(base, store.cat_file(base)[:-1] + b"!")
    assert save(relume.Run(url), 3, proxy) > 1 << 20


@pytest.mark.only_on("s3")
def test_a_large_object_is_copied_in_parts(url, proxy, service, monkeypatch):
    monkeypatch.setattr("relume._storage.s3._COPIED_PART", 5 << 20)
    state, uploads = {"base": bytes(range(256)) * 45_000}, service.open_uploads()
    with relume.Run(url, keep_last=1) as run:
        run.save(1, state)
        run.wait()
        proxy.reset()
        run.save(2, state)
    assert sum(map(is_copy, proxy.requests)) == 3 and service.open_uploads() == uploads
    assert sum(request.size for request in proxy.requests) < 20_000
    assert relume.load(url) == state
