"""`tf.random.Generator`, and the global generators of TensorFlow and Keras."""

from typing import Any

import numpy as np

from relume import ContractError
from relume.plugin import Branch, Fields, Scope, Stage
from relume_tf import _private
from relume_tf._framework.variables import variable_content


def describe_generator(generator: Any) -> Branch:
    algorithm = int(generator.algorithm)

    def content(scope: Scope) -> Fields:
        saved = scope.saved if isinstance(scope.saved, dict) else {}
        if saved.get("algorithm", algorithm) != algorithm:
            raise ContractError(
                f"the generator's algorithm was number {saved['algorithm']!a}, and is now "
                f"{algorithm}; make it with the same alg="
            )
        state = variable_content(generator.state, "value", None, scope, saved.get("state"))
        # TensorFlow's own checkpoints do not say which algorithm it was.
        if saved and "algorithm" not in saved:
            return Fields(state=state)
        return Fields(algorithm=algorithm, state=state)

    return Branch(content, lambda _: generator, Stage.RANDOM)


def tensorflow_state() -> Branch:
    import tensorflow as tf

    def content(scope: Scope) -> object:
        if (generator := _private.global_generator()) is None:
            return None
        return {"algorithm": int(generator.algorithm), "state": generator.state.numpy().tolist()}

    def rebuild(saved: Any) -> None:
        generator = _private.global_generator()
        if saved is None:
            return
        if generator is not None and generator.algorithm == saved["algorithm"]:
            # Traced functions hold on to its variable.
            generator.reset(saved["state"])
        else:
            made = tf.random.Generator.from_state(saved["state"], saved["algorithm"])
            tf.random.set_global_generator(made)

    return Branch(content, rebuild, Stage.RANDOM)


def keras_state() -> Branch:
    import keras

    def content(scope: Scope) -> object:
        generator = _private.global_seed_generator()
        return None if generator is None else generator.state.numpy().tolist()

    def rebuild(saved: Any) -> None:
        generator = None
        if saved is not None:
            generator = _private.global_seed_generator() or keras.random.SeedGenerator(0)
            generator.state.assign(np.array(saved).astype(generator.state.dtype))
        # With none, Keras seeds the next from Python's generator, which is restored too.
        _private.set_global_seed_generator(generator)

    return Branch(content, rebuild, Stage.RANDOM)
