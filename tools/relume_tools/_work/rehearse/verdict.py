"""What a rehearsal found."""

from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["exact", "inexact", "unrepeatable", "refused", "failed"]

_MOST_LISTED = 20


@dataclass
class Verdict:
    """The result of a rehearsal. `ok` says whether the run resumes exactly, and `str()` why not."""

    outcome: Outcome
    summary: str
    step: int | None = None
    """The first step at which a difference was seen."""
    causes: list[str] = field(default_factory=list)
    differences: dict[str, str] = field(default_factory=dict)
    """How each path differs."""
    warnings: list[str] = field(default_factory=list)
    """The text of each `InexactWarning`."""
    notes: list[str] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    """The last lines that a script printed before it failed."""

    @property
    def ok(self) -> bool:
        return self.outcome == "exact"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        differences = [f"{path}: {how}" for path, how in self.differences.items()]
        sections = {
            "Likely cause": self.causes,
            "What differs": differences,
            "relume warned": self.warnings,
            "Notes": self.notes,
            "Its last output": self.output,
        }
        lines = [self.summary]
        for heading, entries in sections.items():
            if entries:
                lines += [f"{heading}:", *(f"  {entry}" for entry in entries[:_MOST_LISTED])]
            if len(entries) > _MOST_LISTED:
                lines.append(f"  and {len(entries) - _MOST_LISTED} more")
        return "\n".join(lines)
