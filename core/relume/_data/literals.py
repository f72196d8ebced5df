"""The standard library's dates, exact numbers and IDs, which are plain values as numbers are.

Each is stored as its class and a literal, which is made of simpler plain values.
"""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError


class _Form(NamedTuple):
    """How one class is named in a checkpoint, turned into a literal, and made from one."""

    kind: str
    to_literal: Callable[[Any], object]
    from_literal: Callable[[Any], object]


def _offset_literal(zone: timezone) -> list[object]:
    offset = zone.utcoffset(None)
    name = None if zone.tzname(None) == timezone(offset).tzname(None) else zone.tzname(None)
    return [offset // timedelta(microseconds=1), name]


def _offset(literal: list[Any]) -> timezone:
    offset, name = timedelta(microseconds=literal[0]), literal[1]
    return timezone(offset) if name is None else timezone(offset, name)


def _moment_literal(moment: datetime | time) -> list[object]:
    zone: object = None
    if isinstance(moment.tzinfo, timezone):
        zone = _offset_literal(moment.tzinfo)
    elif isinstance(moment.tzinfo, ZoneInfo):
        zone = moment.tzinfo.key
    return [moment.isoformat(), zone, moment.fold]


def _moment(kind: type[datetime] | type[time], literal: list[Any]) -> object:
    text, zone, fold = literal
    moment = kind.fromisoformat(text).replace(fold=fold)
    if zone is None:
        return moment
    try:
        return moment.replace(tzinfo=ZoneInfo(zone) if type(zone) is str else _offset(zone))
    except (ZoneInfoNotFoundError, OSError):
        # This machine lacks the zone. The text has its offset, so the instant is the same.
        return moment


_FORMS: dict[type, _Form] = {
    date: _Form("datetime:date", date.isoformat, date.fromisoformat),
    datetime: _Form("datetime:datetime", _moment_literal, lambda parts: _moment(datetime, parts)),
    time: _Form("datetime:time", _moment_literal, lambda parts: _moment(time, parts)),
    timedelta: _Form(
        "datetime:timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: timedelta(*parts),
    ),
    timezone: _Form("datetime:timezone", _offset_literal, _offset),
    Decimal: _Form("decimal:Decimal", str, Decimal),
    Fraction: _Form(
        "fractions:Fraction",
        lambda ratio: [ratio.numerator, ratio.denominator],
        lambda parts: Fraction(parts[0], parts[1]),
    ),
    UUID: _Form("uuid:UUID", str, lambda text: UUID(str(text))),
    PureWindowsPath: _Form("pathlib:PureWindowsPath", str, PureWindowsPath),
}
_BY_KIND = {form.kind: form for form in _FORMS.values()}


def has_literal(value: object) -> bool:
    return type(value) in _FORMS and _is_known_zone(getattr(value, "tzinfo", None))


def _is_known_zone(zone: tzinfo | None) -> bool:
    return zone is None or type(zone) is timezone or (type(zone) is ZoneInfo and bool(zone.key))


def to_literal(value: object) -> tuple[str, object]:
    """Give the name of a value's class, and its literal."""
    form = _FORMS[type(value)]
    return form.kind, form.to_literal(value)


def is_literal_kind(kind: str) -> bool:
    return kind in _BY_KIND


def from_literal(kind: str, literal: object) -> object:
    return _BY_KIND[kind].from_literal(literal)
