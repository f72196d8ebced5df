"""Which processes a run shields from a preemption, and what it says of the others."""

import logging
import multiprocessing
import os
import signal
import sys

import pytest

import relume
from clean_process import in_clean_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signal masks and /proc")


def is_shielded(batch=None):
    return signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def is_out_of_the_group(batch):
    return os.getpgrp() == os.getpid()


def survey(folder):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(kind=DataLoader, collate=is_shielded, **options):
        options = {"multiprocessing_context": "fork"} | options
        return kind([0], num_workers=1, collate_fn=collate, **options)

    found, logged = {}, []
    logging.getLogger("relume").addFilter(lambda record: logged.append(record.getMessage()))
    run, early = relume.Run(folder), loader(collate=is_out_of_the_group, persistent_workers=True)
    found["in the group"] = [*early]
    with run:
        found["out of it"] = [*early], "before the run" in logged.pop()
        found["plain"], found["stateful"] = [*loader()], [*loader(StatefulDataLoader)]
        found["parent"] = is_shielded()
        other = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(is_shielded()))
        other.start(), other.join()
        found["other"] = bool(other.exitcode)
    found["after"] = [*loader()]
    run.resume({})
    found["after resume"] = [*loader()]
    return found | {"logged": logged}


def test_only_the_workers_of_loaders_are_shielded_and_only_while_a_run_is_in_use(folder):
    pytest.importorskip("torchdata")
    assert in_clean_process(survey, folder) == {
        "in the group": [False],
        "out of it": ([True], True),
        "plain": [True],
        "stateful": [True],
        "parent": False,
        "other": False,
        "after": [False],
        "after resume": [True],
        "logged": [],
    }
