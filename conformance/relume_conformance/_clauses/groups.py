"""Clauses on a group. Each function that takes `rank` runs in every process of a real job."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

from hypothesis import strategies as st

import relume
from relume_conformance._clauses.storage import holds
from relume_conformance._harness.compare import refused, require, same
from relume_conformance._harness.jobs import RANKS, job
from relume_conformance._harness.shrinking import SHRINKS_IN_A_JOB
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise, small_state, unlike

_LONG_TIMEOUT = 60.0
_SHORT_TIMEOUT = 0.5
_OVERRUN_ALLOWED = 30.0
Round = tuple[str, list[bytes]]
"""A tag, and the message that each rank sends under it."""


def _connect(subject: Subject, timeout: float = _LONG_TIMEOUT) -> Any:
    group = subject.implementation.connect(None, timeout)
    require(group is not None, "it finds no group inside a job")
    return group


def finds_job(trial: Trial) -> None:
    def outside() -> None:
        group = subject.implementation.connect(None, _LONG_TIMEOUT)
        require(group is None or group.size == 1, "it finds a group where there is no job")

    subject = trial.subject
    trial.once(outside)
    trial.once(lambda: job(subject).call(_identify, subject))


def _identify(rank: int, subject: Subject) -> None:
    group = _connect(subject)
    same([rank, RANKS], [group.rank, group.size], "the rank and size")
    stranger = subject.implementation.connect(object(), _LONG_TIMEOUT)
    require(stranger is None, "it takes any object for one of its library's groups")


def gathers(trial: Trial) -> None:
    def check(rounds: list[Round]) -> None:
        job(trial.subject).call(_gather, trial.subject, rounds)

    messages = st.lists(st.binary(max_size=20), min_size=RANKS, max_size=RANKS)
    rounds = st.lists(st.tuples(st.sampled_from("ab"), messages), min_size=1)
    large = [noise(rank, (5 << 20,), "uint8").tobytes() for rank in range(RANKS)]
    fixed = [[("a", [b"", b"\0\xff\0"]), ("a", [b"1", b""])], [("a", large)]]
    trial.for_all(rounds, check, always=fixed, shrinks=SHRINKS_IN_A_JOB)


def _gather(rank: int, subject: Subject, rounds: list[Round]) -> None:
    for tag, messages in rounds:
        found = [*_connect(subject).all_gather(tag, messages[rank])]
        brief = [[message[:50] for message in side] for side in (messages, found)]
        require(found == messages, f"expected {brief[0]}, and gathered {brief[1]}")


def private_channel(trial: Trial) -> None:
    trial.once(lambda: job(trial.subject).call(_interleave, trial.subject))


def _interleave(rank: int, subject: Subject) -> None:
    def converse(tag: str) -> None:
        begun.set()
        for turn in range(10):
            messages = [f"{tag} {turn} {other}".encode() for other in range(RANKS)]
            same(messages, [*group.all_gather(tag, messages[rank])], "what a thread gathered")

    group, begun = _connect(subject), Event()
    with ThreadPoolExecutor(2) as pool:
        # The ranks begin with different tags, and training's collective comes in between.
        first, second = ("left", "right") if rank == 0 else ("right", "left")
        threads = [pool.submit(converse, first)]
        begun.wait()  # On a busy machine, the second thread could otherwise overtake the first.
        totals = [subject.kit.total(rank + 1)]
        threads.append(pool.submit(converse, second))
        totals += [subject.kit.total(rank + 1) for _ in range(3)]
        for thread in threads:
            thread.result()
    same([3] * 4, totals, "the results of the library's own collective")


def per_rank_values(trial: Trial) -> None:
    def check() -> None:
        path = trial.path()
        # Two calls, so that a rank that is refused alone cannot run ahead and fail another way.
        job(trial.subject).call(_refuse_together, path)
        job(trial.subject).call(_save_and_restore, path)
        target = unlike(_own_state(0))
        with refused(relume.ContractError, "restoring on fewer ranks", "on_resize"):
            relume.restore(path, target)
        same(_own_state(0), relume.restore(path, target, on_resize="first"), "rank 0's state")

    trial.once(check)


def _own_state(rank: int) -> dict[str, Any]:
    return {"shared": noise(9, (3,)), "own": noise(rank, (3,)), "cursor": rank}


def _refuse_together(rank: int, path: Path) -> None:
    state = _own_state(rank)
    with refused(relume.UnsupportedError, "a save in which rank 1 has an unknown object", "odd"):
        relume.save(path, state | {"odd": object() if rank == 1 else 0}, timeout=_LONG_TIMEOUT)


def _save_and_restore(rank: int, path: Path) -> None:
    state = _own_state(rank)
    relume.save(path, state, timeout=_LONG_TIMEOUT)
    same(state, relume.restore(path, unlike(state), timeout=_LONG_TIMEOUT), "the restored state")


def stops_together(trial: Trial) -> None:
    trial.once(lambda: job(trial.subject).call(_train_until_stopped, trial.path()))


def _train_until_stopped(rank: int, folder: Path) -> None:
    answers = []
    with relume.Run(folder, every=2, timeout=_LONG_TIMEOUT) as run:
        run.resume(_own_state(rank))
        for step in (1, 2, 3):
            if (step, rank) == (3, RANKS - 1):
                signal.raise_signal(signal.SIGUSR1)
            if is_due := run.due(step):
                run.save(step, _own_state(rank))
            answers.append((is_due, run.stop_requested()))
    expected = [(False, False), (True, False), (True, True)]
    same(expected, answers, "due and stop_requested, with a signal to the last rank in step 3")
    with relume.Run(folder, timeout=_LONG_TIMEOUT) as run:
        same((3, _own_state(rank)), run.resume(unlike(_own_state(rank))), "what the run resumes")


def absent_rank(trial: Trial) -> None:
    def check(absence: str) -> None:
        path = trial.path()
        relume.save(path, small_state(0))
        ranks = job(trial.subject)
        try:
            if absence == "is killed":
                ranks.kill_last()
            ranks.call(_save_alone, path)
        finally:
            if absence == "is killed":
                ranks.close()
        holds(path, small_state(0), "the checkpoint that was there before")

    trial.each(["never calls", "is killed"], check)


def _save_alone(rank: int, path: Path) -> None:
    if rank != 0:
        return
    began = time.monotonic()
    with refused(relume.GroupError, "a save that rank 1 does not join", "rank 1"):
        relume.save(path, small_state(1), overwrite=True, timeout=_SHORT_TIMEOUT)
    waited = time.monotonic() - began
    require(waited < _OVERRUN_ALLOWED, f"a timeout of {_SHORT_TIMEOUT} s took {waited:.0f} s")
