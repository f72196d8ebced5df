"""The standard library's values are saved, and whatever saves, opens."""

import enum
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import PureWindowsPath
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest

import relume


class Phase(enum.Enum):
    WARMUP = 1


@pytest.mark.parametrize(
    "value",
    [
        *(date(2024, 2, 29), datetime.min, datetime(2024, 1, 2, 3, 4, 5, 6, UTC)),
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        time(1, 2, tzinfo=timezone(timedelta(hours=-3, seconds=1), "mine")),
        *(timedelta(-3, 2, 1), timedelta.max, UTC, Decimal("-0.10"), Decimal("Infinity")),
        *(Fraction(1, 3**90), UUID(int=7), PureWindowsPath("C:/a")),
    ],
    ids=repr,
)
def test_it_is_a_plain_value_a_key_and_metadata(path, value):
    state = {"value": value, "keys": {value: [value]}, "set": {value}}
    relume.save(path, state, metadata=state)
    target = {"value": None, "keys": {}, "set": set()}
    for got in (relume.load(path), relume.open(path).metadata, relume.restore(path, target)):
        assert repr(got) == repr(state)


def test_a_zone_of_an_unknown_class_is_refused(path):
    with pytest.raises(relume.UnsupportedError, match="began"):
        relume.save(path, {"began": datetime(2024, 1, 1, tzinfo=tzinfo())})


@pytest.mark.parametrize(("saved", "own"), [("2.1", "0"), (3, 0), (0.5, 0.0), (b"a", b"")])
def test_a_subclass_of_text_or_a_number_takes_its_class_from_the_target(path, saved, own):
    kind = type("Version", (type(saved),), {"__str__": lambda self: "hidden"})
    relume.save(path, {"config": {"version": kind(saved), "other": 1}})
    assert type(relume.load(path)["config"]["version"]) is type(saved)
    config = relume.restore(path, {"config": {"version": kind(own)}})["config"]
    assert config == {"version": saved, "other": 1} and type(config["version"]) is kind


def test_a_member_that_is_gone_is_found_by_check(path, monkeypatch):
    relume.save(path, {"phase": Phase.WARMUP})
    monkeypatch.setitem(globals(), "Phase", enum.Enum("Phase", {"DECAY": 2}))
    assert not relume.check(path, {"phase": None}).ok


def chain(length):
    entries = [[]]
    for _ in range(length):
        entries.append([entries[-1]])
    return entries


def nested(depth, wrap, value):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(210),
        lambda: chain(101),
        lambda: [{10**5000: 1}],
        lambda: {(1, 10**5000): np.ones(1)},
        lambda: np.zeros(3, []),
        lambda: np.zeros((1,) * 33),
        lambda: np.zeros((0, 2**59), np.uint8),
    ],
)
def test_what_would_not_open_is_refused(path, make):
    with pytest.raises(relume.UnsupportedError):
        relume.save(path, {"item": make()})
    assert not path.exists()


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(97),
        lambda: {nested(97, lambda key: (key,), 1j): 1},
        lambda: nested(99, lambda part: relume.PerRank([part]), datetime.now(UTC)),
        lambda: {2**900: np.ones(1), np.float32("nan"): np.ones(1), range(2): np.ones(1)},
    ],
)
def test_what_saves_at_the_limits_opens(path, make):
    relume.save(path, {"item": make()})
    assert list(relume.load(path)) == list(relume.restore(path, None)) == ["item"]
