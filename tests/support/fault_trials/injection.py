"""A fault at each file operation of a save in turn: an error, an interrupt, or a rival writer."""

import errno
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from threading import Event, local

import relume
from fault_trials import Relume, identify, make_state, verdict, verifies
from fault_trials.operations import intercepted
from thread_ranks import PATIENCE

FAULTS = {
    "error": (OSError, "before"),
    "error after the effect": (OSError, "after"),
    "errors from then on": (OSError, "always"),
    "interrupt": (KeyboardInterrupt, "before"),
    "interrupt after the effect": (KeyboardInterrupt, "after"),
}
_PLAIN = Relume()


def _prepare(tool, folder, old):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    path = folder / "run" / "checkpoint"
    if old:
        tool.save(path, old)
    return path


def _leaves_debris(tool, path, state):
    tool.save(path, state)
    if os.listdir(path.parent) != [path.name]:
        return True
    tool.save(clean := path.with_name("clean"), state)
    return len([*path.rglob("*")]) != len([*clean.rglob("*")]) or not verifies(path)


def failing_operations(folder, fault, *, overwrite, nbytes, tool=_PLAIN):
    """Fail the first operation of a save, then the second of another, until one has no more."""
    kind, _ = FAULTS[fault]
    states, outcomes = {"old": make_state(0, 64), "new": make_state(1, nbytes)}, Counter()
    for chosen in count():
        path = _prepare(tool, folder, overwrite and states["old"])
        save = partial(tool.save, path, states["new"], overwrite)
        failed, error = with_fault(folder, fault, chosen, save)
        if not failed:
            return outcomes
        allowed = {"new", "old" if overwrite else "refused"} if error else {"new"}
        outcome = verdict(found := identify(tool, path, states), allowed)
        # Only an overwrite that fails after its commit may leave files out of place.
        must_verify = not error or found == "old" or (found == "new" and not overwrite)
        if outcome == "whole" and must_verify and not verifies(path):
            outcome = "lost its files"
        # An error may be ridden out if the save succeeds, but an interrupt never.
        if outcome == "whole" and not isinstance(error, kind) and (error or kind is not OSError):
            outcome = f"unclear ({error!r})"
        if outcome == "whole" and _leaves_debris(tool, path, states["old"]):
            outcome = "debris"
        outcomes[outcome if outcome == "whole" else f"{outcome} at {failed[0]}"] += 1


def with_fault(folder, fault, chosen, work, is_counted=lambda operation: True):
    """Do some work whose chosen operation fails. Give the failed ones, and what it raised."""
    (kind, when), numbers, failed = FAULTS[fault], count(), []

    def around(operation, perform):
        is_chosen = is_counted(operation) and next(numbers) == chosen
        if not is_chosen and not (failed and when == "always"):
            return perform()
        failed.append(operation)
        if when == "after":
            release(operation, perform)
        raise kind(errno.EIO, "the injected fault")

    try:
        with intercepted(folder, around):
            work()
    except (Exception, KeyboardInterrupt) as error:
        return failed, error
    return failed, None


def release(operation, perform):
    """Perform an operation whose result the caller will never see."""
    try:
        result = perform()
    except OSError:
        return
    if operation.name in ("open", "create"):
        os.close(result) if isinstance(result, int) else result.close()


class _Writer:
    """A save in a thread, which stops before its nth file operation until it is told to go on."""

    current = local()

    def __init__(self, stop_at):
        self._numbers, self._stop_at, self._has_begun = count(), stop_at, False
        self.stopped, self.go_on, self.was_held = Event(), Event(), False

    def save(self, tool, path, state, overwrite):
        self.current.writer = self
        try:
            tool.save(path, state, overwrite)
        finally:
            self.stopped.set()

    def reach(self, operation):
        # Until a save changes something, it makes no difference where it waits.
        self._has_begun |= operation.name in ("mkdir", "create")
        if self._has_begun and next(self._numbers) == self._stop_at:
            self.was_held = True
            self.stopped.set()
            self.go_on.wait(PATIENCE)


def interleavings(folder, *, overwrite, locks=True, stride=1, tool=_PLAIN):
    """Run save A to its ith operation, B to its jth, then finish A, then B, for each i and j.

    A `stride` above 1 tries only some of the j for each i.
    """
    states = {name: make_state(seed, 64) for seed, name in enumerate(["old", "a", "b"])}
    outcomes = Counter()

    def around(operation, perform):
        if operation.name not in ("stat", "close") or operation.path.endswith(".json"):
            _Writer.current.writer.reach(operation)
        if operation.name == "flock" and not locks:
            raise OSError(errno.ENOLCK, "No locks available")
        return perform()

    for i in count():
        for j in count(i % stride, stride):
            path = _prepare(tool, folder, overwrite and states["old"])
            writers, saves = {"a": _Writer(i), "b": _Writer(j)}, {}
            with intercepted(folder, around), ThreadPoolExecutor(2) as pool:
                for name, writer in writers.items():
                    saves[name] = pool.submit(writer.save, tool, path, states[name], overwrite)
                    writer.stopped.wait()
                errors = {}
                for name, writer in writers.items():
                    writer.go_on.set()
                    errors[name] = saves[name].exception()
            outcome = _judge_race(identify(tool, path, states), errors, overwrite)
            if outcome == "whole" and not verifies(path):
                outcome = "lost its files"
            outcomes[outcome if outcome == "whole" else f"{outcome} at {i}, {j}"] += 1
            if not writers["b"].was_held:
                break
        if not writers["a"].was_held:
            return outcomes


def _judge_race(found, errors, overwrite):
    saved = {name for name, error in errors.items() if error is None}
    if len(saved) == 2 and not overwrite:
        return "lost"
    unclear = [e for e in errors.values() if e and not isinstance(e, relume.ExistsError)]
    outcome = verdict(found, saved)
    return f"unclear ({unclear[0]!r})" if unclear and outcome == "whole" else outcome
