from xml.etree import ElementTree

from relume_conformance._runner.report import Result, Task, as_junit


def test_a_backends_message_stays_text():
    result = Result(Task("b", "format", "f", "2.1", "Writing", 0, 10), "fail", problem="\x1b[2J\0<")
    assert result.details().startswith(r"\x1b[2J\x00<")
    assert ElementTree.fromstring(as_junit([result])).findtext(".//failure") == result.details()
