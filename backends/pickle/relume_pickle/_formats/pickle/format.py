"""The pickle format: relume's own files, and anyone else's."""

import gzip
import pickle
from functools import partial

from relume import UnsupportedError
from relume.foreign import Span, SpanReader, Unpickler, parsing
from relume.plugin import Location, Reader, Record, Team, foreign_record
from relume_pickle._formats.pickle import jax, own, torch
from relume_pickle._formats.specs import GZIP

RULES = jax.RULES | torch.RULES


def is_harmless(rest: Span) -> bool:
    """Say whether what follows a file's content is at most a line ending."""
    return rest.size <= 2 and not rest.read().strip()


class PickleFormat:
    """Writes files that `pickle.load` opens. It reads any pickle, and runs none unless trusted."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        file = Span.open(location)
        if location.head.startswith(GZIP):
            with parsing(location):
                file = Span.spool(gzip.GzipFile(fileobj=file.stream()), location)
        if own.is_own(file):
            return own.OwnReader(file)
        unpickler = Unpickler(file, RULES)
        rest = file.part(unpickler.size, file.size - unpickler.size)
        if not is_harmless(rest):
            raise UnsupportedError(
                f"{location} has {rest.size:,} more bytes after its first pickle; if it holds "
                "several pickles, give each a file of its own"
            )
        run_pickle = partial(pickle.load, file.stream(), encoding="latin-1")
        with parsing(location):
            tree = unpickler.load(run_pickle if trust else None)
            return SpanReader(foreign_record(tree), file)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        with location.staged(overwrite=overwrite) as path, open(path, "wb") as file:
            own.write(file, record)
