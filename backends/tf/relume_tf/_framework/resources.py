"""What TensorFlow keeps outside numeric tensors: tables, text and composite tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from relume.plugin import Branch, Fields, Scope, Stage


def describe_table(table: Any) -> Branch:
    def content(scope: Scope) -> dict[str, object]:
        keys, values = table.export()
        return {"keys": keys, "values": values}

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
