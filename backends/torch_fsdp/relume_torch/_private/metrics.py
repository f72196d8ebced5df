"""The private attributes of a metric of torchmetrics, which is never imported here."""

from typing import Any

import torch

_RESULTS = ("_computed", "_forward_cache")


def defaults_of(metric: Any) -> dict[str, Any]:
    return metric._defaults  # type: ignore[no-any-return]


def accumulated(metric: Any) -> dict[str, Any]:
    """Give the declared states, and what wrappers keep beside them: tensors and private counts."""
    beside = {
        name: value
        for name, value in vars(metric).items()
        if name not in _RESULTS
        and (isinstance(value, torch.Tensor) or (type(value) is int and name.startswith("_")))
    }
    # While it is synchronised, its states are the sums over all ranks.
    return beside | dict(metric._cache if metric._is_synced else metric.metric_state)


def forget_result(metric: Any) -> None:
    for name in _RESULTS:
        setattr(metric, name, None)
