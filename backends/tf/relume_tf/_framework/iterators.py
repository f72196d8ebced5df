"""The position of a `tf.data` iterator, which TensorFlow gives as one opaque string."""

from typing import Any

import numpy as np
import tensorflow as tf

from relume import ContractError, UnsupportedError, UntrustedError
from relume.plugin import Branch, Leaf, Scope, Stage
from relume_tf import _private
from relume_tf._errors import first_line

_EMBEDDED_GRAPH = b".is_dataset"
"""This is in the state of an iterator whose buffers hold datasets."""
_NO_SEED = (0, 0)


def iterator_state(state: bytes) -> dict[str, object]:
    """Give what a checkpoint holds of an iterator, for its serialised tensor."""
    return {"holds_datasets": _EMBEDDED_GRAPH in state, "state": np.frombuffer(state, np.uint8)}


def is_iterator(saved: dict[Any, Any]) -> bool:
    return "holds_datasets" in saved and isinstance(saved.get("state"), Leaf)


def describe_iterator(iterator: Any) -> Branch:
    elements = str(_private.element_spec(iterator))
    trusted = False

    def content(scope: Scope) -> dict[str, object]:
        nonlocal trusted
        saved = scope.saved if isinstance(scope.saved, dict) else {}
        # The state covers the pass under way. Each later one takes its order from the pipeline.
        seeds = _private.repeated_shuffle_seeds(iterator)
        if _NO_SEED in seeds or saved.get("seeds", seeds) != seeds:
            scope.warn(
                "after a restore, each pass but the one under way is shuffled differently; give "
                "shuffle a fixed seed="
            )
        if scope.restoring:
            if not is_iterator(saved):
                raise ContractError("what is saved there is not the position of a tf.data iterator")
            # TensorFlow's own checkpoints do not say what the elements were.
            if saved.get("elements", elements) != elements:
                raise ContractError(
                    f"it gave {saved['elements']!a} when saved, and now gives {elements}; "
                    "make the same pipeline"
                )
            trusted = scope.trust
            _check_trust(bool(saved.get("holds_datasets")), scope.trust)
            return {}
        try:
            state = tf.io.serialize_tensor(_private.iterator_tensors(iterator)).numpy()
        except tf.errors.OpError as error:
            raise UnsupportedError(
                f"{scope.path}: TensorFlow cannot save this iterator, as with from_generator or a "
                f"stateful map; use stateless operations ({first_line(error)})"
            ) from error
        gives_numpy = isinstance(iterator, tf.data.NumpyIterator)
        return {"elements": elements, "seeds": seeds, "numpy": gives_numpy, **iterator_state(state)}

    def rebuild(saved: dict[str, Any]) -> object:
        state = np.asarray(saved["state"]).tobytes()
        # The saved flag allowed an early refusal, but only the bytes can be believed.
        _check_trust(_EMBEDDED_GRAPH in state, trusted)
        try:
            _private.set_iterator_tensors(iterator, tf.io.parse_tensor(state, tf.variant))
        except tf.errors.OpError as error:
            raise ContractError(
                f"the saved position does not fit this tf.data iterator; make the same pipeline "
                f"({first_line(error)})"
            ) from error
        return iterator

    return Branch(content, rebuild, Stage.STATE, replaced=True, per_rank="ask")


def _check_trust(holds_datasets: bool, trust: bool) -> None:
    if holds_datasets and not trust:
        raise UntrustedError(
            "the iterator's buffers hold datasets, whose saved graphs TensorFlow would run; pass "
            "trust=True if the checkpoint is your own"
        )
