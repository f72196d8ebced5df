"""What a job has to know about the Trainer's other callbacks."""

import json
import os
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

_UPLOADS_IF_SET = {
    "WandbCallback": "WANDB_LOG_MODEL",
    "MLflowCallback": "HF_MLFLOW_LOG_ARTIFACTS",
}
"""The callbacks whose `on_save` does nothing without a variable in the environment."""


def states_of(callbacks: list[Any]) -> dict[str, Any]:
    """Give what `trainer_state.json` holds for them, by class."""
    stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    return dict(TrainerState(stateful_callbacks=stateful).stateful_callbacks)


def differing_from(saved: dict[str, Any], callbacks: list[Any]) -> list[str]:
    """Name the callbacks that have another state than was saved. Their arguments may differ."""

    def attributes(states: Any) -> list[Any]:
        return [each.get("attributes") for each in (states if type(states) is list else [states])]

    live = json.loads(json.dumps(states_of(callbacks)))
    shared = sorted(live.keys() & saved.keys())
    return [name for name in shared if attributes(live[name]) != attributes(saved[name])]


def has_stopped_early(callback: Any) -> bool:
    if not isinstance(callback, EarlyStoppingCallback):
        return False
    patience = max(1, callback.early_stopping_patience)
    return bool(callback.early_stopping_patience_counter >= patience)


def acts_on_save(callback: Any) -> bool:
    method = _own_method(callback, "on_save")
    if method is None:
        return False
    variable = _UPLOADS_IF_SET.get(getattr(method, "__qualname__", "").partition(".")[0])
    return variable is None or variable in os.environ


def acts_on_epoch(callback: Any) -> bool:
    is_ours = type(callback).__module__.startswith(f"{__package__}.")
    return not is_ours and _own_method(callback, "on_epoch_begin") is not None


def _own_method(callback: Any, event: str) -> Any:
    bound = getattr(callback, event)
    method = getattr(bound, "__func__", bound)
    return None if method is getattr(TrainerCallback, event) else method
