"""The notes through which the formats and the frameworks of this backend tell each other things."""

from typing import Any

from relume.plugin import Fields

FOREIGN_OPTIMIZER = "foreign_optimizer"
"""On an optimizer in another tool's file: what the file records beside its arrays.

Any of these may be absent:

- `name`: the optimizer's own name, which by default is that of its class;
- `parameters`: the saved path of the parameter at each position of the slot lists;
- `names`: the name of each variable in `OWN_VARIABLES`;
- `serialized`: its class and options, as Keras serialises an object;
- `frozen`: the path of each layer that was frozen, within a Sequential or functional model.
"""

ROUTES = "tf_routes"
"""On a model: each part that `tf.train` does not find under the path that relume gives it.

The value stands for the last two keys of the path, as `layer-3` does for `layers/3`. It is None if
`tf.train` does not find the part at all.
"""

OPTIMIZER_ROUTES = "tf_optimizer_routes"
"""On an optimizer: how `tf.train` finds what it holds.

- `inner`: the attribute that holds each optimizer that it wraps, or None if a list does;
- `listed`: for each slot whose own list is hidden, the places of its items in `OWN_VARIABLES`.
"""

OWN_VARIABLES, PARAMETERS = "_variables", "_trainable_variables"
"""The lists in which `tf.train` finds an optimizer's variables, and in Keras 3 its parameters."""

UNTRACKED_WEIGHTS = "untracked_weights"
"""In a model from `tf.train`: the weights that only `PARAMETERS` led to, by their places there."""


def note_of(tree: object, name: str) -> Any:
    return (tree.notes or {}).get(name) if isinstance(tree, Fields) else None
