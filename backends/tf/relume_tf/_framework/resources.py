"""What TensorFlow keeps outside numeric tensors: iterators, tables, text and composite tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from relume import ContractError, UnsupportedError, UntrustedError
from relume.plugin import Branch, Fields, Leaf, Scope, Stage
from relume_tf import _private
from relume_tf._errors import first_line

_EMBEDDED_GRAPH = b".is_dataset"


def describe_iterator(iterator: Any) -> Branch:
    elements = str(_private.element_spec(iterator))
    trusted: list[bool] = []

    def content(scope: Scope) -> dict[str, object]:
        saved = scope.saved if isinstance(scope.saved, dict) else {}
        # The state covers the pass under way. Each later one takes its order from the pipeline.
        seeds = _private.repeated_shuffle_seeds(iterator)
        if (0, 0) in seeds or saved.get("seeds", seeds) != seeds:
            scope.warn(
                "after a restore, each pass but the one under way is shuffled differently; give "
                "shuffle a fixed seed="
            )
        if scope.restoring:
            if saved.get("elements") != elements or not isinstance(saved.get("state"), Leaf):
                raise ContractError(
                    f"it gave {saved.get('elements')!a} when saved, and now gives {elements}; "
                    "make the same pipeline"
                )
            trusted[:] = [scope.trust]
            _check_trust(bool(saved.get("holds_datasets")), scope.trust)
            return {}
        try:
            state = tf.io.serialize_tensor(_private.iterator_tensors(iterator)).numpy()
        except tf.errors.OpError as error:
            raise UnsupportedError(
                f"{scope.path}: TensorFlow cannot save this iterator, as with from_generator or a "
                f"stateful map; use stateless operations ({first_line(error)})"
            ) from error
        return {
            "elements": elements,
            "seeds": seeds,
            "holds_datasets": _EMBEDDED_GRAPH in state,
            "state": np.frombuffer(state, np.uint8),
        }

    def rebuild(saved: dict[str, Any]) -> object:
        state = np.asarray(saved["state"]).tobytes()
        _check_trust(_EMBEDDED_GRAPH in state, trusted[0])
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


def describe_table(table: Any) -> Branch:
    def content(scope: Scope) -> dict[str, object]:
        return dict(zip(("keys", "values"), table.export(), strict=True))

    def rebuild(saved: dict[str, Any]) -> object:
        tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, **saved)
        return table

    return Branch(content, rebuild, Stage.STATE, replaced=True)


def describe_text(value: Any) -> Branch:
    """Describe a tensor or variable of strings, which are stored as plain bytes."""

    def content(scope: Scope) -> dict[str, object]:
        strings = np.array(value.numpy(), object)
        return {"shape": strings.shape, "strings": strings.ravel().tolist()}

    def rebuild(saved: dict[str, Any]) -> object:
        tensor = tf.constant(saved["strings"], tf.string, saved["shape"])
        if not hasattr(value, "assign"):
            return tensor
        value.assign(tensor)
        return value

    return Branch(content, rebuild)


def describe_composite(value: Any) -> Branch | None:
    """Describe a tensor made of others, whose sizes depend on its values."""
    if isinstance(value, tf.SparseTensor | tf.IndexedSlices):
        names, make = ["indices", "values", "dense_shape"], type(value)
    elif isinstance(value, tf.RaggedTensor):
        names, make = ["values", "row_splits"], tf.RaggedTensor.from_row_splits
    else:
        return None
    return Branch(
        lambda scope: Fields({name: getattr(value, name) for name in names}),
        lambda saved: make(**saved),
        replaced=True,
    )
