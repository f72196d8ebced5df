"""One of two JAX processes, with two devices each: `jax_ranks.py LAUNCH FOLDER PORT RANK`.

It runs the checks of a launch in order, and notes each one that passes in a file.
"""

import os
import runpy
import signal
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import relume
from jax_support import assert_same, sharding

EXAMPLE = Path(__file__).parents[2] / "examples" / "jax_distributed.py"
GRID = np.arange(64, dtype=np.float32).reshape(8, 8)


def spread(values, *layout):
    return jax.make_array_from_callback(values.shape, sharding(*layout), lambda at: values[at])


def assert_shards(array, values):
    for shard in array.addressable_shards:
        assert_same(shard.data, values[shard.index])


def global_arrays_go_to_another_mesh(folder, rank):
    key = jax.random.wrap_key_data(spread(np.arange(8, dtype=np.uint32).reshape(4, 2), (4,), "x"))
    state = {"rows": spread(GRID, (4,), "x"), "copies": spread(GRID + 1, (4,)), "key": key}
    relume.save(folder / "global", state)
    assert [leaf.shards for leaf in relume.open(folder / "global").leaves.values()] == [4, 1, 4]
    for layout in [((2, 2), "y", "x"), ((4,), None, "x"), ((4,),)]:
        grid = jax.ShapeDtypeStruct((8, 8), np.float32, sharding=sharding(*layout))
        found = relume.restore(folder / "global", {"rows": grid, "copies": grid, "key": key})
        assert found["rows"].sharding == grid.sharding
        assert_shards(found["rows"], GRID)
        assert_shards(found["copies"], GRID + 1)
        assert_shards(jax.random.key_data(found["key"]), np.arange(8, dtype="u4").reshape(4, 2))


def a_process_may_hold_no_part_of_an_array(folder, rank):
    on_rank_0 = sharding((2,), "x")
    make = partial(jax.make_array_from_callback, GRID.shape, on_rank_0, dtype=GRID.dtype)
    relume.save(folder / "stage", {"w": make(lambda at: GRID[at])})
    found = relume.restore(folder / "stage", {"w": make(lambda at: 0 * GRID[at])}, donate=True)
    assert (found["w"].sharding, len(found["w"].addressable_shards)) == (on_rank_0, 2 - 2 * rank)
    assert_shards(found["w"], GRID)


def host_local_arrays_stay_with_their_rank(folder, rank):
    def make(own):
        # The ranks' accumulators differ only in the last element.
        pending = jax.device_put(np.append(np.zeros(5000), own).astype(np.float32))
        opt = optax.TraceState(pending)
        return {"same": jax.device_put(GRID), "own": jnp.asarray(own), "opt": opt}

    relume.save(folder / "local", make(rank + 1))
    assert_same(relume.restore(folder / "local", make(0)), make(rank + 1))


def an_omitted_base_survives_resharding(folder, rank):
    options = {"trainable": ["lora"]}
    state = {"base": spread(GRID, (4,), "x"), "lora": spread(GRID, (4,))}
    relume.save(folder / "lora", state, omit=["base"], **options)
    base = spread(GRID, (2, 2), "y", "x")
    assert relume.restore(folder / "lora", state | {"base": base}, **options)["base"] is base
    with pytest.raises(relume.ContractError, match="same base"):
        relume.restore(folder / "lora", state | {"base": spread(GRID.T, (4,), "x")}, **options)


def one_rank_writes_orbax_alone_and_all_read_it(folder, rank):
    import orbax.checkpoint as ocp

    if rank == 1:
        relume.save(folder / "orbax", {"w": GRID, "n": 3, "s": "x"}, format="orbax", group=False)
    # Orbax's own saves, in which all processes join, still work after that.
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "theirs", {"w": spread(GRID, (4,), "x")})
    for name in ("orbax", "theirs"):
        found = relume.restore(folder / name, {"w": spread(0 * GRID, (4,), None, "x")})
        assert_shards(found["w"], GRID)
    with pytest.raises(relume.UnsupportedError, match="several ranks"):
        relume.save(folder / "refused", {"w": GRID}, format="pickle")


def both_write_a_step_that_a_manager_restores(folder, rank):
    import orbax.checkpoint as ocp

    tree = {"rows": spread(GRID, (4,), "x"), "tiles": spread(GRID + 1, (2, 2), "y", "x")}
    state = {"state": tree, "config": {"depth": 2}, "data": {"next_index": rank}}
    relume.save(step := folder / "managed" / "5", state, format="orbax")
    assert (step / "state" / f"ocdbt.process_{rank}" / "manifest.ocdbt").exists()
    assert (step / "data" / f"process_{rank}-of-2.json").read_text() == f'{{"next_index": {rank}}}'
    target = dict.fromkeys(tree, spread(0 * GRID, (4,), None, "x"))
    items = {"state": ocp.args.StandardRestore(target), "config": ocp.args.JsonRestore()}
    with ocp.CheckpointManager(step.parent) as manager:
        by_orbax = manager.restore(manager.latest_step(), args=ocp.args.Composite(**items))
    by_relume = relume.restore(step, {"state": target, "config": None, "data": None})
    for found in (by_orbax, by_relume):
        assert_shards(found["state"]["rows"], GRID)
        assert_shards(found["state"]["tiles"], GRID + 1)
        assert found["config"] == {"depth": 2}
    assert by_relume["data"] == {"next_index": rank}


def a_global_array_cannot_be_saved_alone(folder, rank):
    with pytest.raises(relume.UnsupportedError, match="do not tile"):
        relume.save(folder / "alone", {"w": spread(GRID, (4,), "x")}, group=False)


def an_error_on_one_rank_is_raised_on_both(folder, rank):
    with pytest.raises(relume.UnsupportedError, match="cannot store"):
        relume.save(folder / "failed", {"w": object() if rank else GRID})
    with pytest.raises(relume.GroupError, match="same path"):
        relume.save(folder / f"failed{rank}", {"w": GRID})
    assert not [*folder.glob("failed*")]


def a_rank_that_never_calls_is_named(folder, rank):
    from jax.experimental.multihost_utils import sync_global_devices

    if rank == 0:
        with pytest.raises(relume.GroupError, match=r"rank 1 .*group=False"):
            relume.save(folder / "late", {"w": GRID}, timeout=0.2)
    sync_global_devices("timed out")
    relume.save(folder / "late", {"w": GRID})


def a_message_may_be_large(folder, rank):
    state = {"text": "ab"[rank] * 6_000_000}
    relume.save(folder / "large", state)
    assert relume.restore(folder / "large", {"text": ""}) == state


@cache
def example():
    """Load it once, so that its step is compiled once."""
    return runpy.run_path(str(EXAMPLE))["main"]


def a_signal_to_one_rank_stops_both_in_the_same_call(folder, rank):
    with relume.Run(folder / "stopping", timeout=200) as run:
        answers = [run.stop_requested() for _ in range(3)]
        if rank == 1:
            signal.raise_signal(signal.SIGTERM)
        answers += [run.stop_requested() for _ in range(2)]
    assert answers == [False, False, False, True, True]
    with relume.Run(folder / "stopping", timeout=200) as run:
        assert not run.stop_requested()


def a_quiet_step_costs_two_requests(folder, rank):
    from jax._src.distributed import global_state

    kind, requests = type(global_state.client), []

    def noted(name, call):
        return lambda *arguments, **options: requests.append(name) or call(*arguments, **options)

    calls = {name: noted(name, getattr(kind, name)) for name in dir(kind) if name[0] != "_"}
    run = relume.Run(folder / "quiet", every=1000, every_seconds=1e6, timeout=200)
    with run, mock.patch.multiple(kind, **calls):
        for step in range(1, 6):
            assert not run.stop_requested()
            assert len(requests) == 2 * step, requests
        for step in range(6, 11):
            assert not (run.due(step) or run.stop_requested())
            assert len(requests) == 2 * step, requests


def an_unbroken_run(folder, rank):
    example()(folder / "unbroken")
    relume.save(folder / "at_6", example()(folder / "short", steps=6))


def a_killed_run(folder, rank):
    example()(folder / "killed", die_after=6)


def a_resumed_run(folder, rank):
    example()(folder / "resumed")


def a_rank_that_dies_is_named(folder, rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(relume.GroupError, match="rank 1"):
        relume.save(folder / "late", {"w": GRID + 1}, overwrite=True, timeout=1)
    assert_same(relume.load(folder / "late"), {"w": GRID})


CHECKS = [
    global_arrays_go_to_another_mesh,
    a_process_may_hold_no_part_of_an_array,
    host_local_arrays_stay_with_their_rank,
    an_omitted_base_survives_resharding,
    one_rank_writes_orbax_alone_and_all_read_it,
    both_write_a_step_that_a_manager_restores,
    a_global_array_cannot_be_saved_alone,
    an_error_on_one_rank_is_raised_on_both,
    a_rank_that_never_calls_is_named,
    a_message_may_be_large,
    a_signal_to_one_rank_stops_both_in_the_same_call,
    a_quiet_step_costs_two_requests,
]
LAUNCHES = {
    "first": [*CHECKS, an_unbroken_run, a_killed_run],
    "second": [a_resumed_run, a_rank_that_dies_is_named],
}


def main(launch, folder, port, rank):
    from jax._src.lib import _jax

    # JAX has no option for the address of its CPU collectives.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    for check in LAUNCHES[launch]:
        check(folder, rank)
        (folder / f"{check.__name__}.{rank}").touch()


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    # An ordinary exit would wait for the other process.
    os._exit(0)
