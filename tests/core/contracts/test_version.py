"""A release reads every version that it knows, and writes the lowest that will do."""

import json

import numpy as np
import pytest

import relume
from relume._contracts.version import FORMAT_VERSIONS
from relume.plugin import API_VERSION, Backend, hookimpl, register


def version_of(path):
    return json.loads((path / "manifest.json").read_text())["version"]


def add_version(monkeypatch, number):
    """Act as a later release, in which only the new version can hold the metadata `novel`."""
    monkeypatch.setitem(FORMAT_VERSIONS, 1, lambda record: "novel" not in record.metadata)
    monkeypatch.setitem(FORMAT_VERSIONS, number, lambda record: True)


@pytest.mark.parametrize("number", [2, 10])
def test_a_later_release_writes_the_lowest_version_and_reads_them_all(
    tmp_path, monkeypatch, number
):
    paths = [tmp_path / name for name in ("earlier", "ordinary", "novel")]
    relume.save(paths[0], {"w": np.arange(3)})
    add_version(monkeypatch, number)
    relume.save(paths[1], {"w": np.arange(3)})
    relume.save(paths[2], {"w": np.arange(3)}, metadata={"novel": True})
    assert [version_of(path) for path in paths] == [1, 1, number]
    assert [relume.load(path)["w"].tolist() for path in paths] == [[0, 1, 2]] * 3


def test_an_earlier_release_refuses_a_later_version_by_name(path, monkeypatch):
    with monkeypatch.context() as later_release:
        add_version(later_release, 2)
        relume.save(path, {"step": 1}, metadata={"novel": True})
    with pytest.raises(relume.VersionError, match=r"version 2, .* reads version 1; upgrade"):
        relume.open(path)


def test_one_readable_version_spelt_as_another_is_damage(path):
    relume.save(path, {"step": 1})
    manifest = path / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"version": 1', b'"version": 1.0'))
    with pytest.raises(relume.CorruptError):
        relume.open(path)


def test_a_newer_plugin_is_refused_for_its_version_and_not_for_its_new_hooks():
    class Newer:
        @hookimpl
        def relume_backend(self):
            return Backend(api=API_VERSION + 1)

        @hookimpl
        def relume_save_started(self, path, a_new_argument): ...

    with pytest.raises(relume.VersionError, match="upgrade relume"):
        register("newer", Newer())
    assert "newer" not in relume.backends()
