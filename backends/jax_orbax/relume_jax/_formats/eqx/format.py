"""Reads arrays that `numpy.save` wrote one after another, perhaps after a line of JSON."""

import json
from contextlib import ExitStack
from typing import Any

from relume import UnsupportedError
from relume.foreign import Span, SpanReader, parsing, read_npy
from relume.plugin import Location, Reader, Record, Team, foreign_record
from relume_jax._formats.specs import is_array_at


class EqxFormat:
    """Reads a file as a list, with neither Equinox nor JAX. It cannot write one."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        file = Span.open(location)
        with ExitStack() as on_failure, parsing(location):
            on_failure.callback(file.close)
            # Equinox's manual puts a model's hyperparameters in the first line.
            line = file.stream().readline() if location.head.startswith(b"{") else b""
            leaves: list[Any] = []
            start = len(line)
            while start < file.size:
                if leaves and not is_array_at(file, start):
                    _require_line_ending(file.part(start, file.size - start))
                    break
                leaf, size = read_npy(file.part(start, file.size - start), trust=trust)
                leaves.append(leaf)
                start += size
            if not leaves:
                raise ValueError("it is cut short before its first array")
            reader = _Reader(leaves, json.loads(line) if line else {}, file)
            on_failure.pop_all()
        return reader

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        raise UnsupportedError("the format 'eqx' cannot be written; choose another format")


def _require_line_ending(rest: Span) -> None:
    if rest.size > 2 or rest.read().strip():
        raise UnsupportedError(
            f"{rest.where} has {rest.size:,} more bytes after its last array, which are no array; "
            "load it with the code that wrote it, and save the arrays"
        )


class _Reader(SpanReader):
    """Its record is the list of leaves, until a restore gives it a target to name them after."""

    def __init__(self, leaves: list[Any], metadata: Any, file: Span) -> None:
        super().__init__(foreign_record(leaves, metadata), file)
        self._leaves, self._where = leaves, file.where

    def name_after(self, target: object) -> None:
        is_bare_list = isinstance(target, list) and all(hasattr(x, "shape") for x in target)
        if is_bare_list or target is None:
            return
        try:
            from relume_jax._formats.eqx.positions import arranged_as
        except ImportError as error:
            raise UnsupportedError(
                f"{self._where} has its leaves in the order that JAX gives them; install "
                "relume[jax], or pass sources= with their numbers"
            ) from error
        tree = arranged_as(target, self._leaves, self._where)
        self.record = foreign_record(tree, self.record.metadata)
