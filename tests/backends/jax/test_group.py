import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import jax_ranks
import relume
from jax_support import assert_same


def launch(name, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, jax_ranks.__file__, name, folder, str(port)]
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    with (folder / "log").open("a") as log:
        ranks = [subprocess.Popen([*command, r], env=environment, stderr=log) for r in "01"]
    try:
        return [rank.wait(300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_processes(tmp_path, subtests):
    """One test, so that the processes start once however the suite is shared out."""

    def assert_passed(check, ranks="01"):
        for rank in ranks:
            assert (tmp_path / f"{check.__name__}.{rank}").exists(), (tmp_path / "log").read_text()

    def step(run, number):
        return relume.load(relume.Run(tmp_path / run).path(number))

    codes = launch("first", tmp_path)
    for check in [*jax_ranks.CHECKS, jax_ranks.an_unbroken_run]:
        assert_passed(check)
    assert -signal.SIGKILL in codes

    with subtests.test("killed in the middle of a window, and resumed on two"):
        assert step("killed", 6)["opt"]["mini_step"] == 2
        shutil.copytree(tmp_path / "killed", tmp_path / "resumed")
        launch("second", tmp_path)
        assert_passed(jax_ranks.a_resumed_run)
        assert_passed(jax_ranks.a_rank_that_dies_is_named, "0")
        assert_same(step("resumed", 16), step("unbroken", 16))

    with subtests.test("and on one"):
        state = jax_ranks.example()(tmp_path / "killed", steps=6)
        assert len(state["params"]["hidden"].addressable_shards) == 8
        relume.save(tmp_path / "on_one", state)
        assert_same(relume.load(tmp_path / "on_one"), relume.load(tmp_path / "at_6"))

    with subtests.test("host-local values need on_resize"):
        target = {"same": np.zeros((8, 8), np.float32), "own": 0}
        with pytest.raises(relume.ContractError, match=r"own.*on_resize"):
            relume.restore(tmp_path / "local", target)
        found = relume.restore(tmp_path / "local", target, on_resize="first")
        assert_same(found, {"same": jax_ranks.GRID, "own": np.int32(1)})

    with subtests.test("every rank's values survive conversion to orbax"):
        with relume.open(tmp_path / "local") as checkpoint:
            relume.save(tmp_path / "converted", checkpoint.record.tree, format="orbax")
        leaves = relume.open(tmp_path / "converted").record.stored
        assert [leaf.read() for leaf in leaves if leaf.path == "own"] == [1, 2]
