"""How a URL becomes a client, and what is particular to one store."""

import subprocess
import sys
import threading

import fsspec
import numpy as np
import pytest

import relume
from relume.plugin import Location
from store_servers import failing, meeting
from store_states import MIB, small, weights

LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "az": ("adlfs", "azure")}


def test_a_missing_extra_is_named(service, url):
    library, extra = LIBRARIES[service.protocol]
    program = f"import sys, relume; sys.modules[{library!r}] = None; relume.open({url!r})"
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=service.environment(), capture_output=True, text=True)
    last = result.stderr.splitlines()[-1]
    assert "UnsupportedError" in last and last.endswith(f"install relume[{extra}]")


def test_the_users_cached_listings_are_left_alone(service, url):
    users = fsspec.filesystem(service.protocol)
    users.dircache["bucket/data"] = listing = [{"name": "bucket/data/a", "type": "file", "size": 1}]
    with relume.Run(url, keep_last=1) as run:
        run.save(1, small(1))
        run.save(2, small(2))
    assert relume.load(url)["n"] == 2 and dict(users.dircache) == {"bucket/data": listing}
    assert Location(url).fs is Location(url).fs is not users


def test_names_are_taken_as_they_are(url):
    names = ["a#b", "a?b=c", "a%20b", "a+b c", "ü&<x>", "a*"]
    relume.save(url, small(1), files={name: name.encode() for name in names})
    assert {*names} < {*Location(url).listing()} and str(Location(url)) == url
    assert dict(relume.open(url).files) == {name: name.encode() for name in names}


def test_a_read_at_or_past_the_end_is_as_on_a_disk(url):
    full, empty = Location(url) / "full", Location(url) / "empty"
    full.put(b"\r\n012\r\n", overwrite=False)
    empty.put(b"", overwrite=False)
    assert [full.read(), full.read(3), full.read(3, 99), full.read(7, 1)] == [
        *(b"\r\n012\r\n", b"12\r\n", b"12\r\n", b"")
    ]
    assert (empty.size(), empty.read(), empty.read(0, 5)) == (0, b"", b"")
    with pytest.raises(FileNotFoundError):
        (Location(url) / "absent").read()


def test_a_bucket_is_never_removed(service, proxy):
    Location(f"{service.protocol}://bucket").remove_if_empty()
    assert not proxy.requests


@pytest.mark.only_on("gs")
@pytest.mark.parametrize("fault", [(403, "AccessDenied"), (501, "NotImplemented")], ids=str)
def test_without_multipart_uploads_the_parts_are_composed(service, url, proxy, fault):
    side_by_side, barrier = meeting(service.is_part, 2)
    proxy.rule = lambda r: fault if "?uploads" in r.path else side_by_side(r)
    relume.save(url, weights(9))
    assert not barrier.broken and len(service.names(url)) == 2
    assert np.array_equal(relume.load(url)["w"], weights(9)["w"])


@pytest.mark.only_on("gs")
def test_a_request_that_is_never_answered_is_made_again(service, url, proxy, monkeypatch):
    relume.save(url, small(1))
    monkeypatch.setitem(fsspec.config.conf, "gs", service.options() | {"requests_timeout": None})
    monkeypatch.setattr("relume._storage.gcs._SILENCE_SECONDS", 1)
    first, restored = failing(service.is_read, "drop"), threading.Event()
    proxy.rule = lambda request: first(request) and restored.wait() and "drop"
    try:
        assert relume.restore(url, small(0))["w"][0] == 1
    finally:
        restored.set()


@pytest.mark.only_on("gs")
def test_more_parts_than_one_compose_takes(service, url, proxy):
    proxy.rule = failing(lambda request: "?uploads" in request.path, (501, "NotImplemented"))
    upload = (Location(url) / "file").start_upload(70 * 8 * MIB)
    for number, start in enumerate(upload.missing()):
        upload.send(start, bytes([number]))
    upload.finish()
    assert (Location(url) / "file").read() == bytes(range(70)) and service.names(url) == ["file"]


@pytest.mark.only_on("gs")
def test_the_parts_that_a_killed_save_left_go_with_the_next_save(service, url, proxy):
    proxy.rule = failing(lambda request: "?uploads" in request.path, (501, "NotImplemented"))
    data = Location(url) / f"relume-{'0' * 16}-00000.safetensors"
    data.start_upload(9 * MIB).send(0, b"part")
    assert len(service.names(url)) == 1
    relume.save(url, small(1))
    assert len(service.names(url)) == 2


@pytest.mark.only_on("az")
def test_a_folder_of_a_hierarchical_account_is_no_file_and_goes_with_its_step(url, store):
    from azure.storage.blob import BlobServiceClient

    key = f"{url.partition('bucket/')[2]}/step-1"
    with BlobServiceClient.from_connection_string(store.connection_string) as account:
        account.get_blob_client("bucket", key).upload_blob(b"", metadata={"hdi_isfolder": "true"})
    relume.save(f"{url}/step-1", small(1))
    with relume.Run(url, keep_last=1) as run:
        run.save(2, small(2))
    assert Location(url).listing() == ["step-2"]
