"""Modules that accumulate a metric, as those of torchmetrics do, and keep it out of `state_dict`.

Each rank has its own share of the sums, so no rank's can stand in for another's.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from relume import ContractError
from relume.plugin import Branch, Scope
from relume_torch._framework.untaken import is_same
from relume_torch._private.metrics import accumulated, defaults_of, forget_result

METRIC_STATE = "_metric_state"


@cache
def is_metric(kind: type) -> bool:
    return hasattr(kind, "metric_state") and hasattr(kind, "add_state")


class MetricState:
    """Lists one metric's state, and holds what a restore read until `apply` sets it.

    It waits because the metric's own `load_state_dict` runs first.
    """

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self._read: list[dict[str, Any] | None] = []
        self._if_unread: dict[str, Any] | None = None
        """The target's own state, since a persistent metric would load the first rank's share."""

    def describe(self, scope: Scope, *, is_saved: bool) -> Branch | None:
        """A metric that has seen nothing is saved as None, which fits any number of ranks."""
        if not scope.restoring and self._is_unused():
            return None
        if is_saved:
            self._if_unread = accumulated(self._metric)
        return Branch(self._content, self._read.append, replaced=True, per_rank="ask")

    def names(self) -> list[str]:
        return list(defaults_of(self._metric))

    def _is_unused(self) -> bool:
        """A wrapper counts no updates, and nothing says what its own tensors started as."""
        defaults = defaults_of(self._metric)
        return all(
            is_same(value, defaults.get(name, 0))
            for name, value in accumulated(self._metric).items()
        )

    def _content(self, scope: Scope) -> dict[str, Any]:
        if scope.saved is not None:
            self._check(scope.saved)
        return accumulated(self._metric)

    def _check(self, saved: Any) -> None:
        for name, default in defaults_of(self._metric).items():
            if not isinstance(saved, dict) or name not in saved:
                problem = f"has a state {name!r} that was not saved"
            elif _is_other_size(saved[name], default):
                problem = f"has a {name!r} of shape {tuple(default.shape)}, not {saved[name].shape}"
            else:
                continue
            raise ContractError(
                f"the {type(self._metric).__name__} {problem}; build the metric as it was saved, "
                "or name it in keep="
            )

    def apply(self) -> None:
        metric = self._metric
        forget_result(metric)
        if not self._read and self._if_unread is None:
            return
        state = self._read.pop() if self._read else self._if_unread
        if state is None and not self._is_unused():
            metric.reset()
        own = accumulated(metric)
        device = "cpu" if metric.compute_on_cpu else metric.device
        for name, value in (state or {}).items():
            if name in own:
                setattr(metric, name, _items_on(device, value))


def _is_other_size(saved: Any, default: Any) -> bool:
    """A state that starts as one number may grow by broadcasting, and any may gain an axis."""
    if not isinstance(default, torch.Tensor) or default.numel() <= 1:
        return False
    shape = getattr(saved, "shape", ())
    return len(shape) == default.ndim and shape != default.shape


def _items_on(device: Any, value: object) -> object:
    """An empty list in the target does not show where its items belong."""
    if not isinstance(value, list):
        return value
    return [item.to(device) if isinstance(item, torch.Tensor) else item for item in value]
