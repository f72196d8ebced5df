"""Progressive training: each stage swaps the model and its optimizer for deeper ones.

python examples/progressive_keras.py runs/grow --stop-after 6   # stops inside the second stage
python examples/progressive_keras.py runs/grow                  # builds that stage, and resumes

It also resumes in the folder of a `tf.train.CheckpointManager` that saved `step`, `model` and
`optimizer`, each time with `checkpoint_number=step`.
"""

import argparse
import hashlib

import keras
import numpy as np

import relume

STAGES, STEPS_PER_STAGE = 3, 4
STEPS = STAGES * STEPS_PER_STAGE


def stage_after(steps_done):
    """Give the stage of the last step taken, which is the one that a checkpoint holds."""
    return max(steps_done - 1, 0) // STEPS_PER_STAGE


def make_model(stage):
    blocks = [
        keras.Sequential([keras.layers.Dense(8, activation="tanh"), keras.layers.Dropout(0.1)])
        for _ in range(stage + 1)
    ]
    return keras.Sequential([keras.Input((8,)), *blocks, keras.layers.Dense(1)])


def make_optimizer(model, stage):
    model.compile(keras.optimizers.Adam(0.01 / (stage + 1)), "mse", run_eagerly=True)
    return model.optimizer


def grow(state, stage):
    """Keep the trained blocks, and add a new one with a new head."""
    deeper = make_model(stage)
    for old, new in zip(state["model"].layers[:-1], deeper.layers, strict=False):
        new.set_weights(old.get_weights())
    state |= {"model": deeper, "optimizer": make_optimizer(deeper, stage)}


def digest(model, optimizer):
    variables = model.variables + optimizer.variables
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


def train(folder, stop_after=STEPS):
    """Train from where the folder left off, and give a digest of every variable."""
    keras.utils.set_random_seed(0)
    target = {
        "step": 0,
        # Plain values are restored first, so each Build sees the saved step.
        "model": relume.Build(lambda state, saved: make_model(stage_after(state["step"]))),
        "optimizer": relume.Build(
            lambda state, saved: make_optimizer(state["model"], stage_after(state["step"]))
        ),
        # The batches, and the layers of later stages, draw from the global generators.
        "rng": relume.RNG(),
    }
    with relume.Run(folder, keep_last=2) as run:
        start, state = run.resume(target)
        for step in range(start, stop_after):
            if (stage := step // STEPS_PER_STAGE) != stage_after(step):
                grow(state, stage)
            x = np.random.normal(size=(16, 8)).astype("float32")
            state["model"].reset_metrics()
            loss = state["model"].train_on_batch(x, np.sin(x).sum(axis=1))
            state["step"] = step + 1
            run.save(step + 1, state)
            print(f"step {step + 1}, stage {stage}: loss {loss:.4f}")
    return digest(state["model"], state["optimizer"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder")
    parser.add_argument("--stop-after", type=int, default=STEPS)
    print("state", train(**vars(parser.parse_args())))
