"""Three TensorFlow workers that ask whether to stop: `python tf_stopping.py FOLDER`.

Each writes its standard error to `FOLDER/log.RANK`.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import grpc
import pytest
from grpc import insecure_channel

import relume
from relume.plugin import Team

ADDRESSES = [f"127.0.0.1:{port}" for port in (20000, 20001, 20002)]
SERVICE = "/tensorflow.CoordinationService/"
CALLS_OF_TENSORFLOW = [
    "TFE_InsertConfigKeyValue",
    "TFE_GetConfigKeyValue",
    "TFE_DeleteConfigKeyValue",
    "TFE_WaitAtBarrier",
]
requests = []


class Noting(grpc.UnaryUnaryClientInterceptor):
    is_old = False
    """Whether to have the service answer as those of TensorFlow 2.20 and older do."""

    def intercept_unary_unary(self, send, details, request):
        requests.append(details.method.removeprefix(SERVICE))
        if self.is_old:
            details = details._replace(method=f"{SERVICE}NoSuchMethod")
        return send(details, request)


@contextmanager
def noting_requests():
    """Note each request on either way to the service: TensorFlow's client, and gRPC."""
    from tensorflow.python import pywrap_tfe

    def noted(name, call):
        return lambda *arguments: requests.append(name) or call(*arguments)

    def channel(address):
        assert address == ADDRESSES[0]
        return grpc.intercept_channel(insecure_channel(address), Noting())

    calls = {name: noted(name, getattr(pywrap_tfe, name)) for name in CALLS_OF_TENSORFLOW}
    with mock.patch.multiple(pywrap_tfe, **calls), mock.patch("grpc.insecure_channel", channel):
        yield


def meet():
    Team(None, 200, "meeting").exchange("meeting")


def stored_bytes():
    """Give the size of the service's listing of all that relume keeps there."""
    with insecure_channel(ADDRESSES[0]) as channel:
        return len(channel.unary_unary(f"{SERVICE}GetKeyValueDir")(b"\n\x06relume", timeout=200))


def a_quiet_step_costs_two_requests_and_no_log_line(folder, rank):
    log = folder / f"log.{rank}"
    with relume.Run(folder / "run", every=1000, every_seconds=1e6, timeout=200) as run:
        meet()
        logged = log.read_text()
        for _ in range(5):
            requests.clear()
            assert not run.stop_requested()
            assert len(requests) == 2, requests
        for step in range(1, 6):
            requests.clear()
            assert not (run.due(step) or run.stop_requested())
            assert len(requests) == 2, requests
        assert log.read_text() == logged


def a_signal_to_any_rank_stops_all_in_the_same_call(folder, rank):
    for signalled in range(3):
        with relume.Run(folder / "run", timeout=200) as run:
            answers = [run.stop_requested()]
            if rank == signalled:
                signal.raise_signal(signal.SIGTERM)
            answers += [run.stop_requested(), run.stop_requested()]
        assert answers == [False, True, True]


def the_store_does_not_grow_with_the_steps(folder, rank):
    sizes = []
    with relume.Run(folder / "run", timeout=200) as run:
        for _ in range(2):
            requests.clear()
            assert not any(run.stop_requested() for _ in range(1000))
            assert len(requests) <= 2001
            meet()
            sizes.append(stored_bytes())
            meet()
    # The keys of 1,000 calls take 90 kB.
    assert 0 < sizes[1] < sizes[0] + 5000, sizes


def a_rank_that_asks_alone_is_told_who_is_absent_and_all_meet_later(folder, rank):
    if rank == 1:
        with pytest.raises(relume.GroupError, match=r"^rank 0, rank 2 did not join"):
            relume.Run(folder / "run", timeout=0.3).stop_requested()
    meet()
    a_quiet_step_costs_two_requests_and_no_log_line(folder, rank)


def a_service_with_no_counter_gets_ordinary_rounds(folder, rank):
    mailbox = Team(None, 200, "").group.store
    with mock.patch.object(mailbox, "_tally", None), mock.patch.object(Noting, "is_old", True):
        requests.clear()
        a_signal_to_any_rank_stops_all_in_the_same_call(folder, rank)
    assert requests.count("IncrementKeyValue") == 1


def a_dead_rank_is_named_and_then_a_dead_host(folder, rank):
    if rank == 2:
        os._exit(0)
    run = relume.Run(folder / "run", timeout=0.3 if rank == 0 else 200)
    if rank == 0:
        with pytest.raises(relume.GroupError, match="rank 2 did not join"):
            run.stop_requested()
    else:
        # One call may take the host's leaving for the end of its last step.
        with pytest.raises(relume.GroupError, match=r"coordination service.*is lost"):
            run.stop_requested() or run.stop_requested()


def worker(folder):
    import tensorflow as tf

    rank = tf.distribute.MultiWorkerMirroredStrategy().cluster_resolver.task_id
    with noting_requests():
        a_quiet_step_costs_two_requests_and_no_log_line(folder, rank)
        a_signal_to_any_rank_stops_all_in_the_same_call(folder, rank)
        the_store_does_not_grow_with_the_steps(folder, rank)
        a_rank_that_asks_alone_is_told_who_is_absent_and_all_meet_later(folder, rank)
        a_service_with_no_counter_gets_ordinary_rounds(folder, rank)
        a_dead_rank_is_named_and_then_a_dead_host(folder, rank)
    os._exit(0)


def launch(folder):
    with ExitStack() as stack:
        processes = []
        for rank in range(3):
            config = {"cluster": {"worker": ADDRESSES}, "task": {"type": "worker", "index": rank}}
            environment = {"TF_CONFIG": json.dumps(config), "TF_CPP_MIN_LOG_LEVEL": "0"}
            log = stack.enter_context((folder / f"log.{rank}").open("w"))
            command = [sys.executable, __file__, folder]
            processes.append(subprocess.Popen(command, env=os.environ | environment, stderr=log))
            stack.callback(processes[-1].kill)
        codes = [process.wait(300) for process in processes]
    assert codes == [0, 0, 0], "".join(log.read_text() for log in sorted(folder.glob("log.*")))


if __name__ == "__main__":
    (worker if "TF_CONFIG" in os.environ else launch)(Path(sys.argv[1]))
