import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import optimizers
from keras.optimizers import schedules

import relume
from keras_support import bits, sequential, train


class Warmup(schedules.LearningRateSchedule):
    def __call__(self, step):
        return keras.ops.cast(step + 1, "float32") / 100


MAKERS = {
    name: getattr(optimizers, name)
    for name in [
        "Adafactor",
        "Adagrad",
        "AdamW",
        "Lion",
        "Muon",
        "Nadam",
        "RMSprop",
        "SGD",
        "ScheduleFreeAdamW",
    ]
    if hasattr(optimizers, name)  # Older releases of Keras lack some.
} | {
    "ema": lambda: optimizers.Adam(use_ema=True, ema_overwrite_frequency=4),
    "accumulating": lambda: optimizers.Adam(gradient_accumulation_steps=2),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(), dynamic_growth_steps=2),
    "own schedule": lambda: optimizers.SGD(Warmup(), momentum=0.5),
    "multiple": lambda: optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.Adam(), {".*bias": optimizers.SGD(momentum=0.5)})
    ),
}
if not hasattr(optimizers, "MultiOptimizer"):
    del MAKERS["multiple"]


def run(optimizer, steps=(), **options):
    state = {"model": sequential(**options), "optimizer": optimizer}
    train(*state.values(), steps)
    return state


def assert_same_future(state, other):
    for each in (state, other):
        train(each["model"], each["optimizer"], [3, 4])
    assert bits(*other.values()) == bits(*state.values())


@pytest.mark.parametrize("name", MAKERS)
def test_training_goes_on_exactly(path, name):
    state = run(MAKERS[name](), [0, 1, 2])
    relume.save(path, state)
    other = relume.restore(path, run(MAKERS[name]()))
    assert_same_future(state, other)
    assert_same_future(relume.restore(path, state), relume.restore(path, other))


def test_saving_checking_and_refusing_build_nothing(tmp_path):
    fresh = run(optimizers.Adam(0.5))
    relume.save(tmp_path / "fresh", fresh)
    relume.save(tmp_path / "stepped", run(optimizers.Adam(beta_1=0.5), [0]) | {"step": 1})
    before = bits(*fresh.values())
    assert relume.check(tmp_path / "stepped", fresh).ok
    with pytest.raises(relume.ContractError) as refusal:
        relume.restore(tmp_path / "stepped", fresh | {"absent": 0})
    assert not refusal.value.modified
    assert not fresh["optimizer"].built and fresh["optimizer"].beta_1 == 0.9
    assert bits(*fresh.values()) == before
    assert_same_future(fresh, relume.restore(tmp_path / "fresh", run(optimizers.Adam())))


@pytest.mark.parametrize("name", ["Adagrad", "Nadam", "scaled"])
def test_a_rollback_to_before_the_first_step(path, name):
    relume.save(path, run(MAKERS[name]()))
    fresh = relume.restore(path, run(MAKERS[name]()))
    assert_same_future(fresh, relume.restore(path, run(MAKERS[name](), [0])))


def test_build_gets_the_saved_options_and_schedule(path):
    schedule = schedules.CosineDecay(0.1, 10)
    optimizer = optimizers.AdamW(schedule, beta_1=0.5, amsgrad=True, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    state = run(optimizer, [0, 1, 2])
    relume.save(path, state)
    target = {
        "model": relume.Build(lambda state, saved: sequential()),
        "optimizer": relume.Build(lambda state, saved: optimizers.AdamW()),
    }
    other = relume.restore(path, target)
    assert other["optimizer"].get_config() | {"name": ""} == optimizer.get_config() | {"name": ""}
    assert_same_future(state, other)


def test_slots_follow_their_parameters_in_any_order(path):
    def make(order):
        variables = {name: tf.Variable([1.0]) for name in "ab"}
        optimizer = optimizers.SGD(momentum=0.5)
        optimizer.build([variables[name] for name in order])
        return {"weights": variables, "optimizer": optimizer}

    state = make("ab")
    state["optimizer"].apply([tf.constant([1.0]), tf.constant([2.0])])
    relume.save(path, state)
    assert "optimizer/slots/momentums/weights/a" in relume.open(path).leaves
    other = relume.restore(path, make("ba"))
    assert np.array_equal(other["optimizer"].momentums[::-1], state["optimizer"].momentums)


def test_slots_follow_a_renamed_model(path):
    state = run(optimizers.Adam(), [0])
    relume.save(path, state)
    target = {"net": sequential(), "optimizer": optimizers.Adam()}
    assert bits(*relume.restore(path, target, sources={"net": "model"}).values()) == bits(
        *state.values()
    )


def test_large_slots_of_an_unbuilt_optimizer(path):
    def make():
        return {"w": tf.Variable(tf.ones((9000, 1000))), "optimizer": optimizers.SGD(momentum=0.5)}

    state = make()
    state["optimizer"].apply([tf.random.stateless_uniform((9000, 1000), (0, 0))], [state["w"]])
    relume.save(path, state)
    assert bits(relume.restore(path, make())["optimizer"]) == bits(state["optimizer"])


@pytest.mark.parametrize("steps", [[], [0]])
@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (optimizers.AdamW, {}, "saved from a 'Adam', and is now a 'AdamW'"),
        (lambda: optimizers.Adam(Warmup()), {}, "was a number and is now a 'Warmup'"),
        (optimizers.Adam, {"frozen": [1]}, "slots/momentums/model/layers/0/kernel"),
    ],
)
def test_another_optimizer_is_refused(path, steps, optimizer, options, message):
    relume.save(path, run(optimizers.Adam(), [0], frozen=[0]))
    target = run(optimizer(), steps, **options)
    before = bits(*target.values())
    with pytest.raises(relume.ContractError, match=message):
        relume.restore(path, target, check_trainable=False)
    assert bits(*target.values()) == before


def test_an_optimizer_needs_its_model(path):
    state = run(optimizers.Adam(), [0])
    with pytest.raises(relume.ContractError, match="add the model"):
        relume.save(path, {"optimizer": state["optimizer"]})
    relume.save(path, state)
    with pytest.raises(relume.ContractError, match="add the model"):
        relume.restore(path, {"optimizer": optimizers.Adam()})


def test_optimizers_inside_a_checkpoint_object(path):
    state, other = run(optimizers.Adam(), [0]), run(optimizers.Adam())
    relume.save(path, tf.train.Checkpoint(**state))
    relume.restore(path, tf.train.Checkpoint(**other))
    assert_same_future(state, other)


def test_changing_the_options_of_a_running_optimizer_warns(path):
    relume.save(path, run(optimizers.Adam(beta_1=0.5), [0]))
    target = run(optimizers.Adam(), [0])
    with pytest.warns(UserWarning, match="already traced"):
        relume.restore(path, target)
    assert target["optimizer"].beta_1 == 0.5


def test_what_cannot_be_bound_is_refused(path):
    class ByName(optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.sums = {v.path: self.add_variable_from_reference(v) for v in variables}

    with pytest.raises(relume.UnsupportedError, match="unknown which parameter"):
        relume.save(path, run(ByName(), [0]))
    with pytest.raises(relume.UnsupportedError, match="legacy"):
        relume.save(path, {"optimizer": tf_keras.optimizers.legacy.Adam()})


def test_the_nadam_of_tf_keras_is_said_to_drift(path):
    def make():
        weight, optimizer = tf.Variable([1.0]), tf_keras.optimizers.Nadam()
        optimizer.apply_gradients([(tf.ones(1), weight)])
        return {"weight": weight, "optimizer": optimizer}

    relume.save(path, make())
    with pytest.warns(relume.InexactWarning, match="Nadam counts in a Python number"):
        relume.restore(path, make())
