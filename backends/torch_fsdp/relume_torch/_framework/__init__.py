"""torch's live objects as arrays and branches. `framework` hands each to the module for its kind.

Tensors: `tensors` chooses among `arrays`, which rest on `dtypes`, `layouts` and `mesh`; `sparse`.
Models: `models`, seen through `wrappers`, with each parameter as one of `members`.
Training: `optimizers`, `gradients`, `schedulers`, `scalers`, `loaders` and `random`.
"""
