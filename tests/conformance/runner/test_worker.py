"""The line that says how to repeat a run must give the very same cases."""

from contextlib import closing

from broken_backends import install
from relume_conformance._runner.report import Task
from relume_conformance._runner.worker import Worker


def task(name, clause):
    return Task(name, "framework", name, clause, title="", seed=0, examples=400)


def test_a_seed_gives_the_same_cases_whatever_ran_before_or_is_imported(tmp_path, monkeypatch):
    def cases(after):
        file = tmp_path / f"after {len(after)}"
        monkeypatch.setenv("SEEDS_FILE", str(file))
        with closing(Worker()) as worker:
            assert all(worker.run(earlier).failed for earlier in after)
            assert worker.run(task("RecordsItsSeeds", "3.1")).status == "pass"
        return file.read_text().split()

    monkeypatch.syspath_prepend(install(tmp_path, ["RecordsItsSeeds", "ForgetsAnObject"]))
    alone = cases(after=[])
    assert len(set(alone)) > 80

    # Python imports this module as the next worker starts.
    (tmp_path / "sitecustomize.py").write_text(f"NUMBERS = {list(range(1000, 2000))}\n")
    assert cases(after=[task("ForgetsAnObject", "3.1")]) == alone
