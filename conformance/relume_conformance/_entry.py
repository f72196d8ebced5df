"""The two ways to run the suite: as a command, and in pytest."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from textwrap import indent

from relume_conformance._harness.errors import CannotRun
from relume_conformance._runner.plan import plan
from relume_conformance._runner.report import Result, Task, as_json, as_junit, printable, verdict
from relume_conformance._runner.schedule import run_all
from relume_conformance._runner.worker import Worker

File = str | os.PathLike[str] | None


def main(
    names: Iterable[str],
    json: File = None,
    junit: File = None,
    seed: int | None = None,
    examples: int | None = None,
) -> int:
    """Test installed backends, print the report, and write it to the files given.

    The result is 0 if every backend conforms, 1 if not, and 2 if the suite could not run.
    """
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    files = [(Path(file), form) for file, form in ((json, as_json), (junit, as_junit)) if file]
    try:
        for file, _ in files:
            # An earlier run's report must not pass for this one's.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
        if not names:
            raise CannotRun("name at least one backend")
        plans = [plan(name, seed, examples) for name in names]
        results = [result for tasks in plans for result in _run_and_print(tasks)]
        for file, form in files:
            file.write_bytes(form(results))
    except (CannotRun, OSError) as error:
        print(printable(f"could not run: {error}"), file=sys.stderr)
        return 2
    return 1 if any(result.failed for result in results) else 0


def _run_and_print(tasks: list[Task]) -> list[Result]:
    results: list[Result] = []
    began = time.monotonic()
    with closing(run_all(tasks)) as coming:
        for task in tasks:
            if not results or results[-1].task.subject != task.subject:
                print(task.subject)
            result = next(coming)
            results.append(result)
            if result.status == "unrun":
                raise CannotRun(result.problem)
            print(result.line(), flush=True)
            if result.failed:
                print(indent(result.details(), " " * 7))
    print(verdict(results, time.monotonic() - began), flush=True)
    return results


def tests(
    name: str, *, seed: int | None = None, examples: int | None = None
) -> Callable[..., None]:
    """Give a pytest test with an item for each clause: `test_mine = tests("mine")`."""
    import pytest

    try:
        cases = {
            f"{task.role}-{task.name}-{task.clause}": task for task in plan(name, seed, examples)
        }
        obstacle = ""
    except CannotRun as error:
        cases, obstacle = {}, f"could not run: {error}"
    worker = Worker()
    atexit.register(worker.close)

    def test(clause: str) -> None:
        if obstacle:
            pytest.fail(obstacle, pytrace=False)
        result = worker.run(cases[clause])
        if clause == [*cases][-1]:
            worker.close()
        if result.status == "unrun":
            pytest.fail(f"could not run: {result.problem}", pytrace=False)
        print(result.line())
        if result.failed:
            pytest.fail(
                f"{result.task.clause} {result.task.title}: {result.details()}", pytrace=False
            )
        if result.status == "unshown":
            pytest.skip(f"not shown: {'; '.join(result.not_shown)}")

    # With no plan there is still one item, which fails with the reason.
    return pytest.mark.parametrize("clause", [*cases] or [name])(test)
