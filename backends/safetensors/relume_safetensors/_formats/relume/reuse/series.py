"""What one rank remembers of a run's steps from one save to the next."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

from relume import Error
from relume.plugin import Location, Record, Team
from relume_safetensors._formats.relume.files.content import Content
from relume_safetensors._formats.relume.layout import Key
from relume_safetensors._formats.relume.named import named_paths
from relume_safetensors._formats.relume.names import MANIFEST, SEAL_BYTES
from relume_safetensors._formats.relume.reader import RelumeReader
from relume_safetensors._formats.relume.reuse.share import Held, ReusingShare
from relume_safetensors._formats.relume.save import save
from relume_safetensors._formats.relume.share import Share
from relume_safetensors._formats.relume.writer import Staged, Tensors

_REMEMBERED = 2


class Series:
    """Writes step after step. It knows the files of its last two, and reads any other's manifest.

    Each rank takes only files that hold nothing but its own boxes, so the ranks need not agree.
    """

    def __init__(self, open: Callable[[Location], RelumeReader]) -> None:
        self._open = open
        self._steps: dict[str, list[Held]] = {}
        """By path, the oldest first."""
        self._restless: set[Key] = set()
        self._saves = 0
        self._seal: bytes | None = None

    def written_by_first(self, metadata: Mapping[str, Any]) -> set[str]:
        return named_paths(metadata)

    def wrote_last(self, location: Location) -> bool:
        with suppress(OSError):
            return (
                self._seal is not None and (location / MANIFEST).read(0, SEAL_BYTES) == self._seal
            )
        return False

    def write(
        self,
        location: Location,
        record: Record,
        files: Mapping[str, Content],
        *,
        overwrite: bool,
        team: Team,
        staged: Staged | None,
        earlier: tuple[Location | None, Location | None] | None,
    ) -> None:
        """`earlier` is the step before and the step to take files from, or None for no reuse."""
        if earlier is None:
            plain = Share(staged)
            self._seal = save(location, record, files, plain, overwrite=overwrite, team=team)
            return
        previous, source = earlier
        self._saves += 1
        self._steps.pop(location.path, None)
        share = ReusingShare(
            staged,
            number=self._saves,
            source=partial(self._files_of, source),
            previous=partial(self._files_of, previous),
            apart=str(source) != str(previous),
            restless=self._restless,
        )
        self._seal = save(location, record, files, share, overwrite=overwrite, team=team)
        self._steps[location.path] = share.held
        self._steps = dict(list(self._steps.items())[-_REMEMBERED:])

    def _files_of(self, step: Location | None, tensors: Tensors) -> list[Held]:
        if step is None:
            return []
        if step.path in self._steps:
            return self._steps[step.path]
        # A step that cannot be read is no reason for this one to fail.
        with suppress(Error, OSError), closing(self._open(step)) as reader:
            found = reader.files_with(list(tensors.values()))
            return [Held(step / written.file.name, written) for written in found]
        return []
