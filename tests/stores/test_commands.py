"""The commands on an object store."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import msgpack
import pytest

import relume
from tools_support import MIB, bulky, contents, values, w


def writes(service):
    return [service.name_in(each) for each in service.proxy.requests if service.is_write(each)]


@pytest.mark.filterwarnings("ignore:.*diverged")
def test_a_run_is_looked_after_in_a_bucket(service, url, run, ok):
    url, other = f"{url}/run", f"{url}/other"
    with relume.Run("r") as writer:
        for step, value in enumerate([1, 2, 4, float("nan")], 1):
            writer.save(step, {"model": w(value)}, metrics={"loss": value})
    relume.save("r/step-3", {"model": w(4)}, files={"a/b": b"c"}, overwrite=True)
    ok("copy", "r", url)
    for step in (1, 2, 3, 4):
        assert [path for path in writes(service) if f"step-{step}" in path][-1].endswith(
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


def test_a_killed_upload_goes_on_with_the_parts_that_it_lacks(service, url, ok, proxy):
    relume.save("a", bulky(42))
    uploads = service.open_uploads()
    # Four parts go at once, so the first two are whole when the other four are held.
    all_held = threading.Barrier(5, timeout=120)
    killed = threading.Event()

    def hold_the_last_parts(request):
        if (service.part_number(request) or 0) > 2:
            all_held.wait()
            killed.wait(120)
            return "drop"

    proxy.rule = hold_the_last_parts
    environment = service.environment()
    command = [sys.executable, "-m", "relume_tools", "copy", "a", url]
    with subprocess.Popen(command, env=environment) as process:
        try:
            all_held.wait()
        finally:
            process.kill()
    killed.set()
    assert process.returncode == -signal.SIGKILL
    with pytest.raises(relume.NotFoundError):
        relume.open(url)

    proxy.reset()
    assert ok("copy", "a", url, "--json").json["bytes_found"] == 16 * MIB
    assert sum(map(service.is_part, proxy.requests)) == 4
    assert service.open_uploads() == uploads
    ok("diff", "a", url)


def test_a_failing_store_is_no_damage_and_commits_nothing(service, url, run, ok, proxy):
    relume.save("a", {"model": w(1)})

    def refuse_to_read_data(request):
        if service.is_read(request):
            return 403, "AccessDenied"

    proxy.rule = refuse_to_read_data
    assert "damaged" not in run("copy", "a", url).refusal()
    assert not any(path.endswith("manifest.json") for path in writes(service))
    proxy.reset()
    ok("copy", "a", url)


def test_steps_that_a_store_cannot_serve_are_left_and_named(url, run):
    Path("r").mkdir()
    Path("r/checkpoint_1").write_bytes(msgpack.packb({"model": 1}))
    relume.save("r/step-2", {"model": w(2)})
    result = run("copy", "r", url)
    assert result.code == 1 and "Left r/checkpoint_1" in result.out and "convert" in result.out
    assert relume.Run(url).steps() == [2]


@pytest.mark.parametrize(("format", "last"), [("dcp", ".metadata"), ("orbax", "_METADATA")])
def test_a_copy_of_another_tools_folder_opens_only_when_it_is_whole(
    service, url, run, ok, proxy, format, last
):
    relume.save("a", {"model": w(1)}, format=format)
    proxy.rule = lambda r: (403, "AccessDenied") if service.is_write(r, f"/{last}") else None
    assert run("copy", "a", url).code == 1
    with pytest.raises(relume.CorruptError):
        relume.load(url)
    proxy.reset()
    ok("copy", "a", url)
    ok("verify", url)
    ok("copy", url, "b")
    assert values(url) == {"model": 1} and contents("b") == contents("a")
