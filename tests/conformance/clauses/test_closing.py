"""The check for open files does not fail a sound backend for the timing of its threads."""

from threading import Timer

from relume_conformance._clauses.scale import _require_closed


def test_a_file_may_be_closed_a_moment_later_by_another_thread(tmp_path):
    file = (tmp_path / "checkpoint").open("wb")
    Timer(0.1, file.close).start()
    _require_closed(tmp_path / "checkpoint", "close()")
    assert file.closed
