"""A backend's last framework runs beside its other roles, and the results keep their order."""

from threading import Event, current_thread, main_thread

import pytest

from relume_conformance._runner import schedule
from relume_conformance._runner.report import Result, Task


def tasks_of(*frameworks):
    subjects = [("format", "b"), *(("framework", name) for name in frameworks), ("group", "b")]
    return [Task("x", *subject, clause, "", 0, 10) for subject in subjects for clause in "12"]


@pytest.mark.parametrize(("frameworks", "aside"), [("", ""), ("a", ""), ("ab", "bb")])
def test_only_the_last_of_several_frameworks_is_set_aside(monkeypatch, frameworks, aside):
    def run(worker, task):
        return Result(task, "pass", note="" if current_thread() is main_thread() else task.name)

    monkeypatch.setattr(schedule.Worker, "run", run)
    results = list(schedule.run_all(tasks := tasks_of(*frameworks)))
    assert [result.task for result in results] == tasks
    assert "".join(result.note for result in results) == aside


def test_an_interruption_ends_the_other_worker_and_starts_no_more(monkeypatch):
    started, killed, outcomes = Event(), Event(), []

    def run(worker, task):
        if current_thread() is main_thread():
            started.wait(60)
            raise KeyboardInterrupt
        started.set()
        outcomes.append(killed.wait(60))

    monkeypatch.setattr(schedule.Worker, "run", run)
    monkeypatch.setattr(schedule.Worker, "kill", lambda worker: killed.set())
    with pytest.raises(KeyboardInterrupt):
        next(schedule.run_all(tasks_of("a", "b")))
    assert outcomes == [True]
