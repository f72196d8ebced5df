"""The suite's own test: it passes the sound toys, and each fault is caught by its clause."""

import sys
from contextlib import closing
from unittest import mock

import pytest

from broken_backends import FAULTS, PLUGINS, install
from relume_conformance._clauses.catalogue import CLAUSES
from relume_conformance._runner.plan import DEFAULT_SEED, MIN_EXAMPLES
from relume_conformance._runner.report import Task
from relume_conformance._runner.worker import Worker

TOYS = {"format": "ToyFormat", "framework": "ToyFramework", "group": "ToyGroup"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    site = install(tmp_path_factory.mktemp("site"), vars(PLUGINS))

    def run(name, number, shrinks=False):
        clause = CLAUSES[number]
        task = Task(
            name, clause.role, name, number, clause.title, DEFAULT_SEED, MIN_EXAMPLES, shrinks
        )
        # Only the worker may see these plugins.
        with mock.patch.object(sys, "path", [str(site), *sys.path]):
            return worker.run(task)

    with closing(Worker()) as worker:
        yield run


def test_every_clause_has_a_broken_backend():
    assert {clause for clause, _ in FAULTS.values()} == set(CLAUSES)


# test_entry.py takes the toy format through the clauses on plugins and formats, with one fault.
@pytest.mark.parametrize("number", ["2.2", *(number for number in CLAUSES if number >= "3")])
def test_a_sound_toy_passes(run, number):
    result = run(TOYS[CLAUSES[number].role], number)
    assert result.status == "pass", result.details()
    assert result.ran


@pytest.mark.parametrize("number", ["2.14", *(f"2.{number}" for number in range(21, 30))])
def test_a_sound_archive_passes(run, number):
    result = run("ToyZip", number)
    assert result.status == "pass", result.details()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_by_its_clause(run, name):
    number, says = FAULTS[name]
    result = run(name, number)
    assert result.failed
    assert says in result.problem
    assert "another copy" not in result.problem


def test_ranks_that_listen_everywhere_share_a_network_of_their_own(run):
    result = run("ListensEverywhere", "4.1")
    if result.status == "unrun":
        pytest.skip(result.problem)
    assert result.status == "pass", result.details()


def test_a_failing_case_is_shrunk(run):
    assert run("AssumesOneDevice", "3.5", shrinks=True).case == "[(0, 1)]"
    assert run("DropsEmptyContainers", "2.2", shrinks=True).case.endswith(": {}}")
    assert run("LosesNanPayloads", "2.3", shrinks=True).case.count("array(") == 1
