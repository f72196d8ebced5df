"""torch's live objects as arrays and branches. `framework` hands each to the module for its kind.

Tensors: `tensors` chooses among `arrays` and `sparse`, over `dtypes`, `layouts` and `mesh`.
Models: `models` and `hooks`, seen through `wrappers`. `members` names each parameter.
Optimizers: `optimizers` saves a `live_optimizer`, and `optimizer_target` restores it by `binding`.
Gradients: `gradients` and `unreduced`. `companions` places them, and the optimizers' slots.
The rest: `schedulers`, `scalers`, `loaders`, `random` and `values`.
"""
