"""Shares a backend's tasks among workers."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from relume_conformance._runner.report import Result, Task
from relume_conformance._runner.worker import Worker


def run_all(tasks: list[Task]) -> Generator[Result, None, None]:
    """Give each task's result, in order.

    Frameworks take most of the time, so the last of several runs beside all else. For a backend
    with only one, a second worker's imports would cost much of what it saves.
    """
    frameworks = [task for task in tasks if task.role == "framework"]
    names = list(dict.fromkeys(task.name for task in frameworks))
    aside = [task for task in frameworks if len(names) > 1 and task.name == names[-1]]
    with closing(Worker()) as worker, _in_background(aside) as results:
        for task in tasks:
            yield next(results) if task in aside else worker.run(task)


@contextmanager
def _in_background(tasks: list[Task]) -> Iterator[Iterator[Result]]:
    with closing(Worker()) as worker, ThreadPoolExecutor(1) as thread:
        try:
            yield thread.map(worker.run, tasks)
        finally:
            # After an interruption, do not wait for the task that is under way.
            thread.shutdown(wait=False, cancel_futures=True)
            worker.kill()
