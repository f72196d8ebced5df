"""What a restore found, and what it did about it."""

from dataclasses import dataclass, field

from relume._data.errors import listing


@dataclass
class Report:
    """What `check` found. It is true if the checkpoint fits, and `str()` gives the differences."""

    path: str
    """Where the checkpoint is."""
    problems: list[str] = field(default_factory=list)
    """A message for each difference that would stop the restore."""
    warnings: list[str] = field(default_factory=list)
    """A message for each thing that the restore would warn of, and go on."""
    unchecked: list[str] = field(default_factory=list)
    """Each `Build`, which a dry run does not call, and what only an object's own load can judge."""
    kept: list[str] = field(default_factory=list)
    """The paths in the target that keep their present values."""
    cast: list[str] = field(default_factory=list)
    """The paths of the arrays that are converted to another dtype."""
    redirected: dict[str, str] = field(default_factory=dict)
    """For each path in the target that is read from another place, that place."""
    skipped: list[str] = field(default_factory=list)
    """The saved paths that `unexpected` let pass."""
    nbytes: int = 0
    """The size of the arrays that are restored."""
    _sources: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    """The saved paths in `redirected`, where a `Source` is only spelt out."""

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "fits the target" if self.ok else "does not fit the target:"
        warnings = [f"warning: {text}" for text in self.warnings]
        lines = [*self.problems, *warnings, *self._remarks()]
        return "\n  ".join([f"{self.path} {verdict}", *lines])

    def _remarks(self) -> list[str]:
        """Give a line for each way in which the restore differs from a plain one."""
        moves = [
            f"{target or '(root)'} <- {saved or '(root)'}"
            for target, saved in self.redirected.items()
        ]
        groups = {"kept": self.kept, "cast": self.cast, "redirected": moves}
        groups |= {"skipped": self.skipped, "not checked until built or loaded": self.unchecked}
        return [f"{label}: {listing(paths, 5)}" for label, paths in groups.items() if paths]
