"""Which processes a run shields from a preemption, and what it says of the others."""

import logging
import multiprocessing
import signal
import sys

import pytest

import relume
from clean_process import in_clean_process

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signal masks")


def is_shielded(batch=None):
    return signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def survey(folder):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(kind=DataLoader, context="fork", collate=is_shielded):
        return kind([0], num_workers=1, collate_fn=collate, multiprocessing_context=context)

    found, logged = {}, []
    logging.getLogger("relume").addFilter(lambda record: logged.append(record.getMessage()))
    run, early = relume.Run(folder), iter(loader())
    with run:
        found["before"] = next(early), "before the run" in logged.pop()
        found["plain"], found["stateful"] = [*loader()], [*loader(StatefulDataLoader)]
        found["parent"] = is_shielded()
        other = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(is_shielded()))
        other.start(), other.join()
        found["other"] = bool(other.exitcode)
        served = loader(context="forkserver", collate=sum)
        found["server"] = [*served], "fork server" in logged.pop()
    return found | {"after": [*loader()], "logged": logged}


def test_only_the_workers_of_loaders_are_shielded_and_only_while_a_run_listens(folder):
    pytest.importorskip("torchdata")
    assert in_clean_process(survey, folder) == {
        "before": (False, True),
        "plain": [True],
        "stateful": [True],
        "parent": False,
        "other": False,
        "server": ([0], True),
        "after": [False],
        "logged": [],
    }
