"""Checks that need a process of their own: `python tf_jobs.py JOB FOLDER`."""

import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import relume
from relume.plugin import Team


def other_backend(folder):
    """Keras on JAX or torch, where TensorFlow cannot be imported."""
    sys.modules["tensorflow"] = None
    import keras

    from keras_support import at_batch, batch, bits, fit, sequential

    model = relume.restore(folder / "from_tf", {"model": sequential()}, cast=True)["model"]
    relume.save(folder / "back", {"model": model})
    assert relume.open(folder / "back").leaves["model/layers/0/kernel"].trainable

    unbroken, _ = fit(folder / "unbroken")
    fit(folder / "broken", at_batch(1, lambda model: setattr(model, "stop_training", True)))
    resumed, epochs = fit(folder / "broken")
    assert epochs == [1, 2, 3]
    assert bits(resumed, resumed.optimizer) == bits(unbroken, unbroken.optimizer)

    state = {"model": resumed, "optimizer": resumed.optimizer}
    relume.save(folder / "whole", state)
    fresh = {"model": sequential(), "optimizer": keras.optimizers.Adam()}
    assert bits(*relume.restore(folder / "whole", fresh).values()) == bits(*state.values())

    # On JAX the variables are empty between batches, unless a callback reads `self.model`.
    class SavingInBatch(keras.callbacks.Callback):
        def on_train_batch_end(self, number, logs=None):
            if number == 0:
                relume.save(folder / "batch", {"optimizer": model.optimizer, "model": model})
                self.saved = bits(model, model.optimizer)

    (model := sequential()).compile(keras.optimizers.Adam(), "mse")
    model.fit(*batch(0), 4, verbose=0, callbacks=[saving := SavingInBatch()])
    fresh = {"model": sequential(), "optimizer": keras.optimizers.Adam()}
    assert bits(*relume.restore(folder / "batch", fresh).values()) == saving.saved


def make_run(strategy):
    import keras

    from keras_support import sequential

    with strategy.scope():
        optimizer = keras.optimizers.Adam(gradient_accumulation_steps=2)
        return {"model": sequential(), "optimizer": optimizer, "loss": keras.metrics.Mean()}


def train(strategy, state, steps):
    """Give each replica its own batches."""
    import tensorflow as tf

    from keras_support import batch

    model, optimizer = state["model"], state["optimizer"]
    with strategy.scope():
        optimizer.build(model.trainable_variables)

    def take(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        state["loss"].update_state(loss)

    for step in steps:
        data = strategy.experimental_distribute_values_from_function(
            lambda context, step=step: batch(10 * step + context.replica_id_in_sync_group)
        )
        strategy.run(take, data)


def replicas(strategy, state):
    variables = [variable.value for owner in state.values() for variable in owner.variables]
    local = map(strategy.experimental_local_results, variables)
    return [[(part.device, part.numpy().tobytes()) for part in parts] for parts in local]


def resume_mid_window(strategy, folder):
    state = make_run(strategy)
    train(strategy, state, [0, 1])
    relume.save(folder / "between", state)
    train(strategy, state, [2])
    relume.save(folder / "within", state)
    other = relume.restore(folder / "within", make_run(strategy))
    assert replicas(strategy, other) == replicas(strategy, state)
    train(strategy, state, [3, 4])
    relume.restore(folder / "between", other)
    train(strategy, other, [2, 3, 4])
    assert replicas(strategy, other) == replicas(strategy, state)
    return state


def mirrored(folder):
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    resume_mid_window(strategy, folder)
    saved = relume.load(folder / "within")["optimizer"]["slots"]["accumulated_gradients"]
    assert not np.array_equal(*saved["model"]["layers"][0]["kernel"]["replicas"])

    alone = make_run(tf.distribute.get_strategy())
    with pytest.raises(relume.ContractError, match="each of 2 replicas"):
        relume.restore(folder / "between", alone)
    del alone["loss"]
    with pytest.raises(relume.ContractError, match="unreduced gradients of 2 replicas"):
        relume.restore(folder / "within", alone)
    relume.restore(folder / "between", alone)
    assert alone["optimizer"].iterations == 1

    alone["loss"] = make_run(tf.distribute.get_strategy())["loss"]
    alone["loss"].update_state([1.0, 2.0])
    relume.save(folder / "alone", alone, group=strategy)
    spread = relume.restore(folder / "alone", make_run(strategy))
    assert (spread["loss"].total.numpy(), spread["loss"].count.numpy()) == (3, 2)

    values = np.arange(9_000_000, dtype="f4").reshape(-1, 1000)
    relume.save(folder / "placed", [values, values, values, values[0], values[0]])
    with strategy.scope():
        target = [tf.Variable(tf.zeros(values.shape))]
    with tf.device("CPU:1"):
        for shape in (values.shape, values.shape[1:]):
            target += [tf.Variable(tf.zeros(shape)), tf.zeros(shape)]
    shared, *placed = relume.restore(folder / "placed", target)
    assert [part.device[-5:] for part in (*shared.values, *placed)] == ["CPU:0", *["CPU:1"] * 5]
    assert all(np.array_equal(part, values) for part in (*shared.values, *placed[:2]))
    assert all(np.array_equal(part, values[0]) for part in placed[2:])


def workers(folder):
    cluster = {"worker": ["127.0.0.1:20000", "127.0.0.1:20001"]}
    with ExitStack() as stack:
        processes = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, __file__, "worker", folder]
            processes.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}))
            stack.callback(processes[-1].kill)
        assert [process.wait(180) for process in processes] == [0, 0]


def worker(folder):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    state = resume_mid_window(strategy, folder)
    assert any(
        "accumulated" in n and "%rank1" in n for n in relume.open(folder / "within").record.leaves
    )

    with relume.Run(folder / "run", group=strategy) as run:
        for step in (5, 6):
            train(strategy, state, [step])
            run.save(step, state | {"rank": relume.PerRank(rank)})
            assert not run.stop_requested()
        step, found = run.resume(make_run(strategy) | {"rank": relume.PerRank(None)})
    assert (step, found.pop("rank").value) == (6, rank)
    assert replicas(strategy, found) == replicas(strategy, state)

    # One worker waits in a thread, and the other answers only after a collective of both.
    group, gathered = Team(None, 200, "").group, []
    waiter = threading.Thread(
        target=lambda: gathered.extend(group.all_gather("t", bytes(rank << 23)))
    )
    if rank == 0:
        waiter.start()
    train(strategy, state, [7])
    (waiter.run if rank else waiter.join)()
    assert [*map(len, gathered)] == [0, 1 << 23]

    if rank == 0:
        with pytest.raises(relume.GroupError, match=r"rank 1 did not join.*group=False"):
            relume.save(folder / "lonely", {"step": 1}, timeout=1)
        assert not (folder / "lonely").exists()
    group.all_gather("end", b"")
    if rank == 0:
        with pytest.raises(relume.GroupError, match="rank 1"):
            relume.save(folder / "within", {"step": 1}, overwrite=True, timeout=1)
        assert "model" in relume.load(folder / "within")
    # Rank 1 dies without a word, and so rank 0 cannot shut the cluster down in order.
    os._exit(0)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
