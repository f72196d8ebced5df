"""The plugin that `relume rehearse` has a script load. Nothing else may import it.

It describes each checkpoint before a later one can prune it, and holds the script still at the
point where it is to be killed. So the result does not depend on how fast the script is.
"""

import functools
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import psutil

import relume
from relume.plugin import Ranked, hookimpl, spell
from relume_tools._work.rehearse import messages
from relume_tools._work.rehearse.messages import STEP_NAME, Halted, Restoring, Saved, Variable
from relume_tools._work.rehearse.values import Value, array_value, plain_value
from relume_tools._work.rehearse.variables import variables_of_callers

_SECONDS_BETWEEN_LOOKS = 0.2


class _Probe:
    """Counts this process's saves against its orders, and reports them."""

    def __init__(self, orders: messages.Orders) -> None:
        self._orders = orders
        self._saves = 0
        self._variables: dict[str, dict[str, Variable]] = {}
        self._series = orders.series

    def note_variables(self, path: str, state: object) -> None:
        if (name := self._inside(path)) is None:
            return
        try:
            self._variables[name] = variables_of_callers(state)
        except Exception:
            # They only explain a finding, so the rehearsal goes on without them.
            logging.getLogger("relume").exception("the rehearsal cannot see the variables")

    def save_started(self, path: str, rank: int) -> None:
        name = self._inside(path)
        if name is None and STEP_NAME.search(path):
            # That may be a real run, which must be neither added to nor pruned.
            self._halt(f"it saves {path}, which is not inside {self._orders.run}")
        if name is None or rank != 0:
            return
        counts = self._counts(name)
        if self._saves >= self._orders.saves:
            self._halt()
        if (
            counts
            and name not in self._variables
            and threading.current_thread() is threading.main_thread()
        ):
            self.note_variables(path, None)

    def save_committed(self, path: str) -> None:
        if (name := self._inside(path)) is None or not self._counts(name):
            return
        try:
            # The script itself has just written it.
            with relume.open(path, trust=True) as checkpoint:
                values = dict(_values(checkpoint.record.tree, (), ""))
                roles = {str(leaf.role) for leaf in checkpoint.record.leaves.values()}
            self._send(Saved(name, values, roles, self._variables.pop(name, {})))
        except Exception as error:
            self._halt(f"its checkpoint {path} cannot be read: {error}")
        self._saves += name not in self._orders.known
        if self._saves >= self._orders.saves and not self._orders.trains_on:
            self._halt()

    def restore_starting(self, path: str) -> None:
        if (name := self._inside(path)) is not None:
            self._send(Restoring(name))

    def _counts(self, name: str) -> bool:
        if self._series is None and STEP_NAME.search(name):
            # Beside the steps of a `Run`, a script's other saves are exports.
            self._series, self._saves = messages.series_of(name), 0
        return self._series in (None, messages.series_of(name))

    def _inside(self, path: str) -> str | None:
        place = Path(path).resolve()
        is_inside = "://" not in path and place.is_relative_to(self._orders.run)
        return place.relative_to(self._orders.run).as_posix() if is_inside else None

    def _send(self, event: messages.Event) -> None:
        messages.send(event, self._orders.outbox)

    def _halt(self, problem: str = "") -> NoReturn:
        try:
            self._send(Halted(problem))
            director = psutil.Process(self._orders.director)
            while director.is_running() and director.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            # The director was killed itself, and nobody else will end this script.
            os._exit(1)


def _values(tree: Any, keys: tuple[Any, ...], rank: str) -> Iterator[tuple[str, Value]]:
    if isinstance(tree, Ranked):
        for number, part in tree.values.items():
            yield from _values(part, keys, f" (rank {number})" if tree.size > 1 else "")
    elif isinstance(tree, dict | list | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _values(part, (*keys, key), rank)
    elif not isinstance(tree, relume.Leaf):
        yield spell(keys) + rank, plain_value(tree)
    elif tree.omitted or tree.array is None:
        yield spell(keys) + rank, Value(str(tree.fingerprint), "an omitted array", "array")
    else:
        yield spell(keys) + rank, array_value(tree.array)


_probe = _Probe(msgspec.json.decode(os.environ[messages.ORDERS], type=messages.Orders))


@hookimpl
def relume_save_started(path: str, rank: int) -> None:
    _probe.save_started(path, rank)


@hookimpl
def relume_save_committed(path: str, rank: int) -> None:
    if rank == 0:
        _probe.save_committed(path)


@hookimpl
def relume_restore_starting(path: str) -> None:
    _probe.restore_starting(path)


def _watch_run() -> None:
    """A run's events come from its background thread, when the variables have moved on."""
    save = relume.Run.save

    @functools.wraps(save)
    def save_watched(self: relume.Run, step: Any, state: object, **options: Any) -> None:
        _probe.note_variables(self.path(step), state)
        save(self, step, state, **options)

    relume.Run.save = save_watched  # type: ignore[method-assign]


_watch_run()
