"""The commands on a real S3 server."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import s3fs

import relume
import s3_server
from tools_support import MIB, bulky, contents, values, w


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server.serve(tmp_path_factory.mktemp("s3")) as port:
        direct = s3fs.S3FileSystem(**s3_server.client_options(port), use_listings_cache=False)
        s3_server.make_bucket(direct, "bucket")
        with s3_server.Proxy(port) as proxy:
            yield direct, proxy
            proxy.shutdown()


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch):
    proxy = server[1]
    proxy.reset()
    monkeypatch.setitem(fsspec.config.conf, "s3", s3_server.client_options(proxy.port))
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    return proxy


def puts(proxy):
    return [request.path for request in proxy.requests if request.method == "PUT"]


@pytest.mark.filterwarnings("ignore:.*diverged")
def test_a_run_is_looked_after_in_a_bucket(run, ok, proxy):
    url, other = "s3://bucket/run [a]", "s3://bucket/other"
    with relume.Run("r") as writer:
        for step, value in enumerate([1, 2, 4, float("nan")], 1):
            writer.save(step, {"model": w(value)}, metrics={"loss": value})
    relume.save("r/step-3", {"model": w(4)}, files={"a/b": b"c"}, overwrite=True)
    ok("copy", "r", url)
    for step in (1, 2, 3, 4):
        assert [path for path in puts(proxy) if f"step-{step}" in path][-1].endswith(
            "manifest.json"
        )
    assert "Read 4 steps" in ok("verify", url, "--all").out
    assert run("stats", url, "--json").json["first_nan"] == {"step": 4, "leaf": "model"}
    assert ok("rewind", url, 3, "--json").json["abandoned"] == [4]
    ok("average", url, f"{other}.mean", "--last", 2)
    assert values(f"{other}.mean") == {"model": 3}
    assert ok("prune", url, "--keep-last", 2, "--json").json["removed"] == [1]
    ok("copy", url, other)
    ok("copy", other, "back")
    assert ok("ls", "back").out == ok("ls", url).out and "abandoned" in ok("ls", url).out
    assert contents("back/step-3") == contents("r/step-3")


def test_a_killed_upload_goes_on_with_the_parts_that_it_lacks(ok, server, proxy):
    relume.save("a", bulky(42))
    url, reached, killed = "s3://bucket/killed", threading.Event(), threading.Event()

    def hold_the_last_part(request):
        if "partNumber=6" in request.path:
            reached.set()
            killed.wait(120)
            return "drop"

    proxy.rule = hold_the_last_part
    environment = os.environ | {"FSSPEC_S3": json.dumps(s3_server.client_options(proxy.port))}
    command = [sys.executable, "-m", "relume_tools", "copy", "a", url]
    with subprocess.Popen(command, env=environment) as process:
        was_reached = reached.wait(120)
        process.kill()
    killed.set()
    assert was_reached and process.returncode == -signal.SIGKILL
    with pytest.raises(relume.NotFoundError):
        relume.open(url)

    proxy.reset()
    # Four parts go at once, so two were whole when the sixth began.
    assert ok("copy", "a", url, "--json").json["bytes_found"] >= 16 * MIB
    assert len([path for path in puts(proxy) if "partNumber" in path]) <= 4
    assert not server[0].call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads")
    ok("diff", "a", url)


def test_a_failing_store_is_no_damage_and_commits_nothing(run, ok, proxy):
    relume.save("a", {"model": w(1)})
    url = "s3://bucket/failing"

    def refuse_to_read_data(request):
        if request.method == "GET" and request.path.endswith("safetensors"):
            return 403, "AccessDenied"

    proxy.rule = refuse_to_read_data
    assert "damaged" not in run("copy", "a", url).refusal()
    assert not any(path.endswith("manifest.json") for path in puts(proxy))
    proxy.reset()
    ok("copy", "a", url)


def test_steps_that_a_store_cannot_serve_are_left_and_named(run):
    for step, format in [(1, "dcp"), (2, None)]:
        relume.save(Path(f"r/step-{step}"), {"model": w(step)}, format=format)
    result = run("copy", "r", "s3://bucket/mixed")
    assert result.code == 1 and "Left r/step-1" in result.out and "convert" in result.out
    assert relume.Run("s3://bucket/mixed").steps() == [2]
