"""The options of `restore` and `check`. The docstring of `restore` says what each means."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from relume._contracts.trainable import Check
from relume._formats.reshaping.source import Source

Unexpected = Literal["error", "warn", "ignore"]
Policy = Literal["error", "keep", "first"]
SourcesOption = (
    Mapping[str, str | Source] | Callable[[str, Collection[str]], str | Source | None] | None
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options as the user gave them. Making one refuses a value that is not a choice."""

    sources: SourcesOption = None
    keep: Iterable[str] = ()
    grow: Iterable[str] = ()
    unexpected: Unexpected = "error"
    cast: bool | Literal["saved"] = False
    trainable: Iterable[str] | None = None
    check_trainable: Check = True
    on_resize: Policy | Mapping[str, Policy] = "error"
    donate: bool = False
    trust: bool = False

    def __post_init__(self) -> None:
        _require_choice("unexpected", self.unexpected, get_args(Unexpected))
        _require_choice("cast", self.cast, (False, True, "saved"))
        if isinstance(self.check_trainable, str):
            _require_choice("check_trainable", self.check_trainable, (False, True, "saved"))
        on_resize = self.on_resize
        for policy in on_resize.values() if isinstance(on_resize, Mapping) else [on_resize]:
            _require_choice("on_resize", policy, get_args(Policy))


def _require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
